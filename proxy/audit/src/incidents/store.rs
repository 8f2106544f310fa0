//! Keeps incidents within a cap, in a folder that replicas may share or else in memory. It blocks.
//!
//! Room is made by removing the oldest of the kind and reason that takes the most. So a flood of loops
//! pushes out loops, and leaves last week's conviction.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use plumbline_common::text::{read_bytes, without_bom};

use super::incident::{Incident, KINDS};
use super::listing::{Filter, Listing, Summary};

/// What a small file takes on disk.
const BLOCK_BYTES: u64 = 4096;
/// About what an incident's summary takes in memory.
const SUMMARY_BYTES: u64 = 1024;
const MAX_IN_MEMORY: u64 = 8 << 20;
const MAX_FILE_BYTES: u64 = 512 << 20;
/// How often a writer looks at what other replicas have written.
pub(super) const SCAN_INTERVAL: Duration = Duration::from_secs(2);
/// An unfinished file of this age was left by a crash.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

pub struct Store {
    /// `None` if they are kept in memory.
    folder: Option<PathBuf>,
    /// By id, and so by time.
    entries: BTreeMap<String, Entry>,
    /// For each kind and reason, the size and the ids.
    classes: HashMap<(String, String), (u64, BTreeSet<String>)>,
    scanned_at: Option<Instant>,
}

struct Entry {
    /// Without a kind if it can't be read.
    summary: Summary,
    size: u64,
    place: Place,
}

enum Place {
    /// Its length and time show whether it has changed.
    File(u64, Option<SystemTime>),
    Memory(Vec<u8>),
}

impl Store {
    pub fn new(state_dir: Option<&Path>) -> Self {
        let folder = state_dir.map(|dir| dir.join("incidents"));
        Self { folder, entries: BTreeMap::new(), classes: HashMap::new(), scanned_at: None }
    }

    pub fn list(&mut self, filter: &Filter) -> io::Result<Listing> {
        self.scan()?;
        let summaries = || self.entries.values().rev().map(|entry| &entry.summary);
        let unreadable = summaries().filter(|it| it.kind.is_empty()).count();
        Ok(Listing { unreadable, ..filter.apply(summaries().filter(|it| !it.kind.is_empty())) })
    }

    /// By its id, its file's name or that id's last part. Or else the latest of a request with this id.
    pub fn find(&mut self, name: &str) -> io::Result<Option<Incident>> {
        self.scan()?;
        let (name, newest_first) =
            (name.strip_suffix(".json").unwrap_or(name), || self.entries.iter().rev());
        let by_id =
            newest_first().find(|(id, _)| *id == name || id.rsplit('-').next() == Some(name));
        let found = by_id.or_else(|| {
            newest_first().find(|(_, it)| it.summary.request_id.as_deref() == Some(name))
        });
        found.map(|(id, _)| self.read(id)).transpose()
    }

    pub(super) fn read(&self, id: &str) -> io::Result<Incident> {
        let parsed = match &self.entries.get(id).ok_or(ErrorKind::NotFound)?.place {
            Place::Memory(json) => Incident::parse(json),
            Place::File(..) => Incident::parse(&read_file(&self.path(id))?),
        };
        Ok(Incident { id: id.to_owned(), ..parsed.map_err(io::Error::other)? })
    }

    pub(super) fn cap(&self, max_size: u64) -> u64 {
        if self.folder.is_some() { max_size } else { max_size.min(MAX_IN_MEMORY) }
    }

    /// Adds it, or replaces the one with its id.
    pub(super) fn write(&mut self, incident: &Incident, max_size: u64) -> io::Result<()> {
        let json = serde_json::to_vec_pretty(incident)?;
        let (summary, length) = (serde_json::from_slice(&json)?, json.len() as u64);
        let size = if self.folder.is_some() {
            length.next_multiple_of(BLOCK_BYTES)
        } else {
            length + SUMMARY_BYTES
        };
        let room = self.cap(max_size).checked_sub(size);
        let room = room.ok_or(io::Error::other("an incident is larger than incidents.max_size"))?;
        if self.scanned_at.is_none_or(|at| at.elapsed() >= SCAN_INTERVAL) {
            self.scan()?;
        }
        self.forget(&incident.id);
        self.trim(room);
        let place = match &self.folder {
            Some(folder) => {
                fs::create_dir_all(folder)?;
                let file =
                    write_file(&self.path(&incident.id), &json, incident.kind == "conviction")?;
                Place::File(file.len(), file.modified().ok())
            }
            None => Place::Memory(json),
        };
        self.remember(Entry { summary, size, place });
        Ok(())
    }

    /// Counts in what other replicas have written.
    pub(super) fn tidy(&mut self, max_size: u64) -> io::Result<()> {
        self.scan()?;
        self.trim(self.cap(max_size));
        Ok(())
    }

    fn trim(&mut self, room: u64) {
        while self.classes.values().map(|(size, _)| size).sum::<u64>() > room {
            let largest = self
                .classes
                .values()
                .max_by_key(|(size, ids)| (*size, std::cmp::Reverse(ids.first())));
            let Some(oldest) = largest.and_then(|(_, ids)| ids.first().cloned()) else { return };
            if self.folder.is_some() {
                // Someone may have tidied up already.
                let _ = fs::remove_file(self.path(&oldest));
            }
            self.forget(&oldest);
        }
    }

    /// Only files named as ours are counted, and so ever removed.
    fn scan(&mut self) -> io::Result<()> {
        self.scanned_at = Some(Instant::now());
        let Some(folder) = &self.folder else { return Ok(()) };
        let files = match fs::read_dir(folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            files => Some(files?),
        };
        let mut gone: BTreeSet<String> = self.entries.keys().cloned().collect();
        for file in files.into_iter().flatten() {
            let file = file?;
            let name = file.file_name().to_string_lossy().into_owned();
            let is_ours = KINDS.iter().any(|kind| name.contains(&format!("Z-{kind}-")));
            let Some(metadata) = is_ours.then(|| file.metadata().ok()).flatten() else { continue };
            let (length, modified) = (metadata.len(), metadata.modified().ok());
            let Some(id) = name.strip_suffix(".json") else {
                if name.ends_with(".tmp")
                    && modified.and_then(|it| it.elapsed().ok()) > Some(ABANDONED_AFTER)
                {
                    let _ = fs::remove_file(file.path());
                }
                continue;
            };
            gone.remove(id);
            if !self.entries.get(id).is_some_and(
                |it| matches!(it.place, Place::File(a, b) if (a, b) == (length, modified)),
            ) {
                let summary = read_file(&file.path())
                    .ok()
                    .and_then(|json| serde_json::from_slice(without_bom(&json)).ok());
                let summary = Summary { id: id.to_owned(), ..summary.unwrap_or_default() };
                self.forget(id);
                self.remember(Entry {
                    summary,
                    size: length.next_multiple_of(BLOCK_BYTES),
                    place: Place::File(length, modified),
                });
            }
        }
        gone.iter().for_each(|id| self.forget(id));
        Ok(())
    }

    fn remember(&mut self, entry: Entry) {
        let (size, ids) = self.classes.entry(entry.class()).or_default();
        *size += entry.size;
        ids.insert(entry.summary.id.clone());
        self.entries.insert(entry.summary.id.clone(), entry);
    }

    fn forget(&mut self, id: &str) {
        if let Some(entry) = self.entries.remove(id)
            && let Some((size, ids)) = self.classes.get_mut(&entry.class())
        {
            *size -= entry.size;
            ids.remove(id);
        }
    }

    fn path(&self, id: &str) -> PathBuf {
        self.folder.clone().unwrap_or_default().join(format!("{id}.json"))
    }
}

impl Entry {
    fn class(&self) -> (String, String) {
        (self.summary.kind.clone(), self.summary.reason.clone())
    }
}

fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    Ok(read_bytes(File::open(path)?, MAX_FILE_BYTES)?)
}

/// Waiting for the disk each time would lose a burst of loops to a full queue.
fn write_file(path: &Path, json: &[u8], waits_for_disk: bool) -> io::Result<Metadata> {
    let unfinished = path.with_extension("tmp");
    let write = || {
        let mut file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(&unfinished)?;
        file.write_all(json)?;
        if waits_for_disk {
            file.sync_all()?;
        }
        fs::rename(&unfinished, path)?;
        file.metadata()
    };
    write().inspect_err(|_| drop(fs::remove_file(&unfinished)))
}
