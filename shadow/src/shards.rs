//! The files that hold a model's weights, and whether to fetch them.

use std::collections::{BTreeMap, BTreeSet};

use bytesize::ByteSize;
use plumbline_canonicalizer::ModelFiles;
use plumbline_common::progress::ProgressLog;

use crate::checkpoint::Checkpoint;

use crate::{Error, Result};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

pub struct Shards {
    /// With their sizes.
    files: BTreeMap<String, u64>,
}

impl Shards {
    /// Downloads only the index.
    pub fn list(files: &ModelFiles) -> Result<Self> {
        if let Some(bytes) = files.size(SINGLE)? {
            return Ok(Self { files: [(SINGLE.to_owned(), bytes)].into() });
        }
        let model = files.name();
        let index = files.json(INDEX)?.ok_or_else(|| {
            Error::Checkpoint(format!("{model} has no weights: neither {SINGLE} nor {INDEX}"))
        })?;
        let names: BTreeSet<&str> = (index["weight_map"].as_object())
            .and_then(|map| map.values().map(|name| name.as_str()).collect())
            .ok_or_else(|| {
                Error::Checkpoint(format!("{INDEX} of {model} has no valid weight_map"))
            })?;
        let sized = names.into_iter().map(|name| {
            Ok((name.to_owned(), files.size(name)?.ok_or_else(|| missing(files, name))?))
        });
        Ok(Self { files: sized.collect::<Result<_>>()? })
    }

    pub fn bytes(&self) -> u64 {
        self.files.values().fold(0, |sum, &bytes| sum.saturating_add(bytes))
    }

    /// How much is not on disk yet.
    pub fn bytes_to_fetch(&self, files: &ModelFiles) -> u64 {
        let lacking = self.files.iter().filter(|(name, _)| !files.is_on_disk(name));
        lacking.fold(0, |sum, (_, &bytes)| sum.saturating_add(bytes))
    }

    /// Downloads what isn't here yet, if the disk has room for all of it, and maps it all.
    pub fn open(&self, files: &ModelFiles) -> Result<Checkpoint> {
        let needed = self.bytes_to_fetch(files);
        if let Some((folder, free)) = files.free_disk().filter(|&(_, free)| free < needed) {
            let (model, needed, free) = (files.name().to_owned(), ByteSize(needed), ByteSize(free));
            return Err(Error::DiskFull { model, needed, folder, free });
        }
        if needed > 0 {
            tracing::info!("downloading {} of weights for {}", ByteSize(needed), files.name());
        }
        let (mut checkpoint, mut done) = (Checkpoint::Mapped(BTreeMap::new()), 0.0);
        let progress = ProgressLog::new(format!("loading the weights of {}", files.name()));
        for (name, &bytes) in &self.files {
            progress.report((done / self.bytes() as f64) as f32);
            checkpoint.map(&files.get(name)?.ok_or_else(|| missing(files, name))?)?;
            done += bytes as f64;
        }
        Ok(checkpoint)
    }
}

fn missing(files: &ModelFiles, shard: &str) -> Error {
    Error::Checkpoint(format!("{} has no {shard}, which holds some of its weights", files.name()))
}
