//! What a file refers to outside itself: variables, other files and host names.

use std::borrow::Cow;
use std::net::SocketAddr;
use std::ops::Range;
use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::DeValue;

use super::report::Mistake;
use crate::file::read_file;
use crate::validate::Conflict;
use crate::{ClientTls, Config, Secret};

const ELSEWHERE: &str = "`config check --syntax-only` does without it";

pub(super) struct External {
    /// Where relative paths start.
    folder: PathBuf,
    /// Nothing is to be looked up.
    syntax_only: bool,
    /// The files that the configuration depends on.
    pub files: Vec<PathBuf>,
}

impl External {
    pub fn new(file: &Path, syntax_only: bool) -> Self {
        // Links aren't followed: a ConfigMap's lead to a folder that the next update deletes.
        Self {
            folder: file.parent().unwrap_or(Path::new("")).into(),
            syntax_only,
            files: Vec::new(),
        }
    }

    /// Leaves a valid key in `value`, so that the checks across values can go on after a mistake.
    pub fn fetch_secret(&mut self, value: &mut DeValue, span: Range<usize>) -> Result<(), Mistake> {
        let given = std::mem::replace(value, DeValue::String(crate::values::UNREAD.into()));
        let fail = |message, help: Option<&str>| {
            Mistake::at(span.clone(), message, help.map(str::to_owned))
        };
        let only_entry = given.as_table().filter(|table| table.len() == 1).and_then(|table| {
            table
                .iter()
                .find_map(|(key, name)| Some((key.get_ref().as_ref(), name.get_ref().as_str()?)))
        });
        let text = match (given.as_str(), only_entry) {
            (Some(text), _) => text.to_owned(),
            (_, Some(("env" | "file", _))) if self.syntax_only => return Ok(()),
            (_, Some(("env", name))) => std::env::var(name).map_err(|_| {
                // Otherwise it may be the key, put there by a template.
                let is_name = name.contains(|c: char| c.is_ascii_uppercase())
                    && name.chars().all(|c| matches!(c, 'A'..='Z' | '0'..='9' | '_'));
                let name =
                    if is_name { format!("the variable {name}") } else { "this variable".into() };
                fail(format!("{name} is not set"), Some(ELSEWHERE))
            })?,
            (_, Some(("file", path))) => {
                let path = self.folder.join(path);
                self.files.push(path.clone());
                read(&path).map_err(|why| fail(why, Some(ELSEWHERE)))?
            }
            _ => {
                let message = r#"a key must be "text", { env = "NAME" } or { file = "PATH" }"#;
                return Err(fail(message.into(), None));
            }
        };
        text.parse::<Secret>().map_err(|why| fail(why, None))?;
        *value = DeValue::String(text.into());
        Ok(())
    }

    /// The same for a table that may have a `name`, and the text itself as `key`.
    pub fn fetch_named(&mut self, value: &mut DeValue, span: Range<usize>) -> Result<(), Mistake> {
        let DeValue::Table(table) = value else { return self.fetch_secret(value, span) };
        let name = table.remove_entry("name");
        if table.len() == 1
            && let Some(text) = table.remove("key")
        {
            *value = text.into_inner();
        }
        let fetched = self.fetch_secret(value, span.clone());
        if let Some(name) = name {
            let key = (Spanned::new(span.clone(), "key".into()), Spanned::new(span, value.clone()));
            *value = DeValue::Table([name, key].into_iter().collect());
        }
        fetched
    }

    /// Puts loopback in place of a host's name, if names aren't to be looked up.
    pub fn skip_lookup(&self, address: &mut Cow<str>) {
        if self.syntax_only
            && address.trim().parse::<SocketAddr>().is_err()
            && let Some((host, port)) = address.trim().rsplit_once(':')
            && !host.is_empty()
            && port.parse::<u16>().is_ok()
        {
            *address = format!("127.0.0.1:{port}").into();
        }
    }

    /// Starts relative paths at the file's folder, and names the files that can't be read.
    pub fn resolve_paths(&mut self, config: &mut Config) -> Vec<Conflict> {
        let mut paths: Vec<(String, Option<&mut PathBuf>)> = Vec::new();
        if let Some(tls) = &mut config.tls {
            paths.push(("tls.cert".into(), Some(&mut tls.cert)));
            paths.push(("tls.key".into(), Some(&mut tls.key)));
            paths.push(("tls.client_ca".into(), tls.client_ca.as_mut()));
        }
        let mut clients = Vec::new();
        for (index, backend) in config.backends.iter_mut().enumerate() {
            paths.push((format!("backends.{index}.baseline"), backend.baseline.as_mut()));
            clients.push((format!("backends.{index}"), &mut backend.tls));
        }
        clients.push(("shadow".into(), &mut config.shadow.tls));
        for (section, tls) in clients {
            if let Some(ClientTls { ca, cert, key, .. }) = tls {
                let named = [("ca", ca), ("cert", cert), ("key", key)];
                paths
                    .extend(named.map(|(name, it)| (format!("{section}.tls.{name}"), it.as_mut())));
            }
        }
        let mut profile_file = None;
        if let Some(model) = &mut config.model {
            paths.push(("model.template".into(), model.template.as_mut()));
            // Each of these is a path or a name.
            if model.source.starts_with('.') || self.exists(&model.source) {
                model.source = self.folder.join(&model.source).display().to_string();
            }
            let is_path = |name: &&mut String| name.contains(['/', '.']) || self.exists(name);
            if let Some(profile) = model.profile.as_mut().filter(is_path) {
                profile_file = Some(PathBuf::from(&*profile));
                *profile = self.folder.join(&*profile).display().to_string();
            }
        }
        paths.push(("model.profile".into(), profile_file.as_mut()));
        config.state_dir = config.state_dir.take().map(|folder| self.folder.join(folder));

        let unreadable = paths.into_iter().filter_map(|(key, path)| {
            let path = path?;
            *path = self.folder.join(&*path);
            // The proxy watches certificates itself.
            if !key.contains("tls.") {
                self.files.push(path.clone());
            }
            let why = (!self.syntax_only).then(|| read(path).err())??;
            Some(Conflict::new(key, why).help(ELSEWHERE))
        });
        unreadable.collect()
    }

    fn exists(&self, name: &str) -> bool {
        !self.syntax_only && !name.is_empty() && self.folder.join(name).exists()
    }
}

fn read(path: &Path) -> Result<String, String> {
    read_file(path).map_err(|error| match is_key_material(&path.to_string_lossy()) {
        true => "this must be a file's path, not what the file holds".into(),
        false => error.to_string(),
    })
}

/// PEM, or PEM in base64 as a Kubernetes Secret has it.
pub(super) fn is_key_material(text: &str) -> bool {
    text.contains("-----BEGIN") || text.contains("LS0tLS1CRUdJT")
}
