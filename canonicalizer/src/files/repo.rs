//! A Hugging Face repository pinned to one commit: the cache first, then the Hub.

use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};

use super::cache::{Cache, is_commit};
use super::client::{Client, Failure, Metadata, retry};
use super::environment::Environment;
use super::{file_size, stays_inside};
use crate::Error;

/// Everything but the characters that a URL leaves unreserved.
const URL_ESCAPED: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

/// Every model has one of these. Asking for a file works on mirrors that lack the Hub's API.
const LANDMARKS: [&str; 3] = ["config.json", "tokenizer_config.json", "tokenizer.json"];

pub struct Repo {
    id: String,
    commit: String,
    cache: Cache,
    /// `None` when offline, by choice or not: what the cache lacks then counts as absent.
    client: Option<Client>,
}

impl Repo {
    /// Resolves `revision`, or says why the model can't be had.
    pub fn open(environment: Environment, id: &str, revision: &str) -> Result<Self, String> {
        if !stays_inside(revision) {
            return Err(format!("{revision:?} is not a revision"));
        }
        let cache = Cache::new(&environment.cache, id);
        let cached = cache.commit(revision);
        let (commit, client) = if environment.offline {
            let reason = "no such folder, not in the cache, and HF_HUB_OFFLINE is set";
            (cached.ok_or(reason)?, None)
        } else {
            let client = Client::new(environment);
            let ask = || resolve(&client, id, revision);
            // With a cached copy to fall back on, start-up should not wait for retries.
            match (if cached.is_some() { ask() } else { retry(ask) }, cached) {
                (Ok(commit), _) => {
                    cache.remember_commit(revision, &commit);
                    (commit, Some(client))
                }
                (Err(failure), Some(commit)) => {
                    tracing::warn!(
                        "using the cached copy of {id}: {}: {failure}",
                        client.endpoint()
                    );
                    (commit, None)
                }
                (Err(failure), None) => return Err(explain(&failure, client.endpoint(), revision)),
            }
        };
        Ok(Self { id: id.to_owned(), commit, cache, client })
    }

    pub fn is_offline(&self) -> bool {
        self.client.is_none()
    }

    pub fn folder(&self) -> &Path {
        self.cache.folder()
    }

    pub fn is_cached(&self, file: &str) -> bool {
        self.cache.snapshot(&self.commit, file).is_file()
    }

    pub fn get(&self, file: &str) -> Result<Option<PathBuf>, Error> {
        let path = self.cache.snapshot(&self.commit, file);
        if path.is_file() {
            return Ok(Some(path));
        }
        let Some((client, url, metadata)) = self.look_up(file)? else { return Ok(None) };
        let failed = |reason: String| Error::Download { url: url.clone(), reason };
        let is_file_name = |etag: &String| {
            !etag.is_empty() && etag.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        };
        let etag = metadata.etag.filter(is_file_name);
        let etag = etag.ok_or_else(|| failed("the answer has no usable ETag".into()))?;
        let stored = self.cache.store(&self.commit, file, &etag, |partial| {
            let outcome = client.download(&url, file, metadata.size, partial);
            outcome.map_err(|failure| failed(failure.to_string()))
        });
        stored.map(Some)
    }

    pub fn size(&self, file: &str) -> Result<Option<u64>, Error> {
        if let Some(size) = file_size(&self.cache.snapshot(&self.commit, file)) {
            return Ok(Some(size));
        }
        let Some((_, url, metadata)) = self.look_up(file)? else { return Ok(None) };
        let unknown = || Error::Download { url, reason: "the answer gives no size".into() };
        metadata.size.map(Some).ok_or_else(unknown)
    }

    fn look_up(&self, file: &str) -> Result<Option<(&Client, String, Metadata)>, Error> {
        let Some(client) = &self.client else { return Ok(None) };
        if self.cache.is_absent(&self.commit, file) {
            return Ok(None);
        }
        let url = file_url(client, &self.id, &self.commit, file);
        match retry(|| client.metadata(&url)) {
            Ok(metadata) => Ok(Some((client, url, metadata))),
            Err(Failure::NotFound { commit }) => {
                // A bare 404 may be a mirror's gap, and Python would believe the note for ever.
                if commit.is_some() {
                    self.cache.remember_absent(&self.commit, file);
                }
                Ok(None)
            }
            Err(failure) => Err(Error::Download { url, reason: failure.to_string() }),
        }
    }
}

fn resolve(client: &Client, id: &str, revision: &str) -> Result<String, Failure> {
    for file in LANDMARKS {
        let commit = match client.metadata(&file_url(client, id, revision, file)) {
            Err(Failure::NotFound { commit: None }) => continue,
            Ok(Metadata { commit, .. }) | Err(Failure::NotFound { commit }) => commit,
            Err(failure) => return Err(failure),
        };
        let no_commit = || Failure::Unreachable("the answer names no commit".into());
        return commit.filter(|commit| is_commit(commit)).ok_or_else(no_commit);
    }
    Err(Failure::NotFound { commit: None })
}

fn explain(failure: &Failure, endpoint: &str, revision: &str) -> String {
    let at = if revision == "main" { String::new() } else { format!(" at revision {revision}") };
    match failure {
        // The Hub does not tell a model that is missing from one that is hidden.
        Failure::NotFound { .. } | Failure::Denied(_) => format!(
            "no such folder, and {endpoint} shows no such model{at} \
             (a private or gated one needs HF_TOKEN)"
        ),
        _ => format!("no such folder, not in the cache, and {endpoint} is unreachable: {failure}"),
    }
}

fn file_url(client: &Client, id: &str, revision: &str, file: &str) -> String {
    let file: Vec<_> = file.split('/').map(escape).collect();
    format!("{}/{id}/resolve/{}/{}", client.endpoint(), escape(revision), file.join("/"))
}

fn escape(segment: &str) -> String {
    percent_encoding::utf8_percent_encode(segment, URL_ESCAPED).to_string()
}
