//! PEM files, and what is made of them, kept current.
//!
//! The files are read by name every second. That follows a swapped symlink, as in a mounted
//! Kubernetes Secret, where a watch on the inode would not.

use std::fs::File;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use plumbline_common::text;
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};

const INTERVAL: Duration = Duration::from_secs(1);
/// Ten times a system's bundle of every public CA.
const MAX_FILE_BYTES: u64 = 4 << 20;

static UNUSABLE: AtomicUsize = AtomicUsize::new(0);

/// How many sets of files are broken on disk now, so that their last good contents are in use.
pub fn unusable() -> usize {
    UNUSABLE.load(Ordering::Relaxed)
}

/// Counts toward [`unusable`] for as long as it lives.
struct Unusable;

impl Unusable {
    fn new() -> Self {
        UNUSABLE.fetch_add(1, Ordering::Relaxed);
        Self
    }
}

impl Drop for Unusable {
    fn drop(&mut self) {
        UNUSABLE.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Some files as they were at one moment. No error quotes them, since one holds a key.
#[derive(Clone, Default, PartialEq)]
pub struct Files(Vec<(PathBuf, Result<Vec<u8>, String>)>);

impl Files {
    fn read(paths: &[PathBuf]) -> Self {
        let read =
            |path: &Path| std::io::Result::Ok(text::read_bytes(File::open(path)?, MAX_FILE_BYTES)?);
        let entry = |path: &PathBuf| (path.clone(), read(path).map_err(|error| error.to_string()));
        Self(paths.iter().map(entry).collect())
    }

    fn pem(&self, path: &Path) -> Result<&[u8], String> {
        match self.0.iter().find(|(known, _)| known == path) {
            Some((_, Ok(bytes))) => Ok(text::without_bom(bytes)),
            Some((_, Err(why))) => Err(format!("cannot read {}: {why}", path.display())),
            None => Err(format!("{} was not read", path.display())),
        }
    }

    pub fn certificates(&self, path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
        match CertificateDer::pem_slice_iter(self.pem(path)?).collect::<Result<Vec<_>, _>>() {
            Ok(found) if !found.is_empty() => Ok(found),
            Ok(_) => Err(format!("{} holds no PEM certificate", path.display())),
            Err(_) => Err(format!("{} is cut short, or is not PEM", path.display())),
        }
    }

    pub fn roots(&self, path: &Path) -> Result<Arc<RootCertStore>, String> {
        let mut roots = RootCertStore::empty();
        match roots.add_parsable_certificates(self.certificates(path)?) {
            (0, _) => Err(format!("{} holds no valid certificate", path.display())),
            _ => Ok(Arc::new(roots)),
        }
    }

    pub fn identity(&self, cert: &Path, key: &Path) -> Result<Arc<SingleCertAndKey>, String> {
        let (chain, pem) = (self.certificates(cert)?, self.pem(key)?);
        let (cert, key) = (cert.display(), key.display());
        let secret = PrivateKeyDer::from_pem_slice(pem)
            .map_err(|_| format!("{key} holds no PEM private key, or only an encrypted one"))?;
        match CertifiedKey::from_der(chain, secret, &super::provider()) {
            Ok(identity) => Ok(Arc::new(identity.into())),
            Err(rustls::Error::InconsistentKeys(_)) => {
                Err(format!("{key} is not the key of the first certificate in {cert}"))
            }
            Err(error) => Err(format!("cannot use {cert} with {key}: {error}")),
        }
    }
}

/// What `make` makes of the files now, and again whenever they change, until it is dropped.
pub fn follow<T: Send + Sync + 'static>(
    paths: Vec<PathBuf>,
    make: impl Fn(&Files) -> Result<T, String> + Send + 'static,
) -> Result<Arc<ArcSwap<T>>, String> {
    let files = Files::read(&paths);
    let current = Arc::new(ArcSwap::from_pointee(make(&files)?));
    if !paths.is_empty() {
        tokio::spawn(keep_current(Arc::downgrade(&current), paths, files, make));
    }
    Ok(current)
}

async fn keep_current<T>(
    current: Weak<ArcSwap<T>>,
    paths: Vec<PathBuf>,
    mut last_tried: Files,
    make: impl Fn(&Files) -> Result<T, String>,
) {
    let mut seen = last_tried.clone();
    let mut _unusable = None;
    loop {
        tokio::time::sleep(INTERVAL).await;
        let to_read = paths.clone();
        let reading = tokio::task::spawn_blocking(move || Files::read(&to_read));
        let (Ok(files), Some(current)) = (reading.await, current.upgrade()) else { return };
        // A chain that is half written can look whole, so a change must first come to rest.
        let is_at_rest = std::mem::replace(&mut seen, files) == seen;
        if !is_at_rest || seen == last_tried {
            continue;
        }
        last_tried.clone_from(&seen);
        _unusable = match make(&last_tried) {
            Ok(made) => {
                current.store(Arc::new(made));
                tracing::info!(files = ?paths, "reloaded certificates");
                None
            }
            Err(error) => {
                tracing::error!(error, "cannot reload certificates; the old ones stay in use");
                Some(Unusable::new())
            }
        };
    }
}
