//! Reading a file, and the checks that span several of its values.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::{Config, Model, Role};

/// Far above any configuration, key or chat template.
const MAX_FILE_BYTES: u64 = 4 << 20;
const FORMAT_VERSION: u32 = 1;

/// What is wrong with a configuration, in words for the person who wrote it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Config {
    /// Reads a file. A relative `model.template` is taken from the file's folder.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let text = read_text(path)?;
        let mut config: Self = toml::from_str(&text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let number = before.matches('\n').count() + 1;
            let line = text.lines().nth(number - 1).unwrap_or_default();
            // A line that may hold a credential is not repeated.
            let quoted = if line.contains("key") || line.contains('@') { "" } else { line };
            let message = format!("{}:{number}: {}\n  {quoted}", path.display(), error.message());
            Error(message.trim_end().to_owned())
        })?;
        if config.version != FORMAT_VERSION {
            return Err(Error(format!(
                "{} has format version {}, and this Plumbline reads version {FORMAT_VERSION}",
                path.display(),
                config.version
            )));
        }
        if let Some(template) = config.model.as_mut().and_then(|model| model.template.as_mut()) {
            *template = path.parent().unwrap_or(Path::new("")).join(&*template);
            config.files.push(template.clone());
        }
        Ok(config)
    }

    /// The other files that it was read from. A change in one calls for a reload.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Checks that the whole can be served.
    pub fn validate(&self) -> Result<(), Error> {
        let fail = |message: String| Err(Error(message));
        if !self.backends.iter().any(|backend| backend.role == Role::Serve) {
            return fail(
                "no backend serves: give --backend URL, or a [[backends]] entry with role = \"serve\""
                    .into(),
            );
        }
        let mut names = HashSet::new();
        for backend in &self.backends {
            let name = backend.name();
            if name.is_empty() || name.chars().any(char::is_control) {
                return fail(format!("the backend at {} needs a printable name", backend.url));
            }
            if !names.insert(name) {
                return fail(format!("two backends are named `{name}`: give each its own name"));
            }
            if backend.tolerance.is_some_and(|nats| !(nats > 0.0 && nats.is_finite())) {
                return fail(format!("the tolerance of backend `{name}` must be a number above 0"));
            }
            if let Some(tls) = &backend.tls {
                tls.validate("backends.tls", Some(&backend.url)).map_err(Error)?;
            }
            if backend.api_key.is_some() && self.client_keys.is_empty() {
                return fail(format!(
                    "backend `{name}` has an api_key, which would let anyone in: \
                     list the clients' keys in client_keys"
                ));
            }
        }
        if let Some(tls) = &self.shadow.tls {
            tls.validate("shadow.tls", self.shadow.url.as_ref()).map_err(Error)?;
        }
        self.limits.validate().map_err(Error)?;
        if self.listen == self.admin && self.listen.0.port() != 0 {
            return fail(format!("listen and admin are both {}", self.listen.0));
        }
        if self.shadow.gpu_share.get() == 0.0 {
            return fail(
                "shadow.gpu_share must be above 0; sample = 0 turns the shadow off".into(),
            );
        }
        self.model.as_ref().map(Model::template_text).transpose().map(drop)
    }

    /// Settings that are accepted but do nothing, each as a sentence.
    pub fn warnings(&self) -> Vec<&'static str> {
        [
            (
                self.incidents.keep_requests && self.state_dir.is_none(),
                "incidents.keep_requests has no effect without a state_dir",
            ),
            (
                self.shadow.url.is_some() && self.model.is_none(),
                "shadow.url has no effect without a model",
            ),
        ]
        .into_iter()
        .filter_map(|(applies, warning)| applies.then_some(warning))
        .collect()
    }
}

impl Model {
    /// The text of the operator's chat template, if one is named.
    pub fn template_text(&self) -> Result<Option<String>, Error> {
        self.template.as_deref().map(read_text).transpose()
    }
}

/// Reads UTF-8 text without its byte order mark.
pub(crate) fn read_text(path: &Path) -> Result<String, Error> {
    let fail = |why: &str| Error(format!("cannot read {}: {why}", path.display()));
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| fail(&error.to_string()))?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(fail("it is larger than 4 MiB"));
    }
    let text = String::from_utf8(bytes).map_err(|_| fail("it is not saved as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
