//! Reads a file's text into a [`Config`], and finds every mistake on the way.
//!
//! serde stops at the first mistake. So whatever is wrong is noted and cut out of the parsed
//! document, and the rest is tried again. The types stay the only judge of a value.

mod advice;
mod external;
mod mask;
mod report;
mod syntax;
mod tree;

use std::collections::HashSet;
use std::ops::Range;
use std::path::Path;

use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

use crate::shape::Shape;
use crate::{Config, Error, values};
use external::External;
pub(crate) use report::Source;
use report::{MAX_MISTAKES, Mistake};
use tree::Node;

const FORMAT_VERSION: u32 = 1;

/// With `syntax_only`, no variable, other file or host name is looked up.
pub(crate) fn read(text: &str, path: &Path, syntax_only: bool) -> Result<Config, Error> {
    let mut source = Source::new(path, text);
    let (blanked, mistakes) = syntax::blank_errors(text);
    let mut root = tree::parse(&blanked);
    if let Some(mistake) = other_version(&root) {
        return Err(source.report(vec![mistake]));
    }
    let external = External::new(path, syntax_only);
    let mut reader = Reader {
        text,
        external,
        lost_lines: !mistakes.is_empty(),
        mistakes,
        removed: HashSet::new(),
    };
    reader.walk(&mut root, Shape::root(), &mut Vec::new());
    let config = reader.deserialize(&mut root).map(|mut config| {
        let unreadable = reader.external.resolve_paths(&mut config);
        reader.mistakes.extend(unreadable.iter().map(|conflict| source.place(conflict, &root)));
        config
    });

    let Reader { mut mistakes, removed, external, lost_lines, .. } = reader;
    match config {
        Some(mut config) if mistakes.is_empty() => {
            config.files = external.files;
            source.note_backends(&config);
            config.source = source;
            Ok(config)
        }
        _ => {
            // Flags may yet give the backends.
            let lacks_backends = config.as_ref().is_some_and(|config| config.backends.is_empty());
            let is_lost = |needed: &&str| {
                lost_lines
                    || (lacks_backends && needed.starts_with("backends"))
                    || removed.iter().any(|key| is_within(key, needed) || is_within(needed, key))
            };
            let conflicts = config.iter().flat_map(Config::conflicts);
            let sure = conflicts.filter(|conflict| !conflict.needs.iter().any(is_lost));
            mistakes.extend(sure.map(|conflict| source.place(&conflict, &root)));
            Err(source.report(mistakes))
        }
    }
}

fn is_within(key: &str, section: &str) -> bool {
    key.strip_prefix(section).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

/// A later format's keys would all look like mistakes.
fn other_version(root: &Node) -> Option<Mistake> {
    let node = root.get_ref().get("version")?;
    let version = u32::deserialize(ValueDeserializer::from(node.clone())).ok()?;
    let message = format!(
        "this file has format version {version}, and this Plumbline reads version {FORMAT_VERSION}"
    );
    (version != FORMAT_VERSION).then(|| Mistake::at(node.span(), message, None))
}

struct Reader<'t> {
    text: &'t str,
    external: External,
    mistakes: Vec<Mistake>,
    /// Some lines weren't TOML, so any key may be there after all.
    lost_lines: bool,
    /// The dotted keys, without list positions, whose values were cut out or misspelt.
    removed: HashSet<String>,
}

impl<'t> Reader<'t> {
    /// Cuts out unknown keys and misshapen sections, and fetches secrets. False if `node` must go.
    fn walk(&mut self, node: &mut Node<'t>, shape: Shape, path: &mut Vec<&'static str>) -> bool {
        if self.mistakes.len() > MAX_MISTAKES {
            return false;
        }
        let span = node.span();
        match (node.get_mut(), shape.item()) {
            (DeValue::Table(table), _) if shape.is_section() => self.section(table, shape, path),
            (DeValue::Array(items), Some(item)) => {
                let all = std::mem::replace(items, toml::de::DeArray::new()).into_iter();
                *items =
                    all.filter_map(|mut it| self.walk(&mut it, item, path).then_some(it)).collect();
            }
            (value, None) if shape.is_secret() => {
                let fetched = match value {
                    DeValue::Table(_) if shape.takes_name() => {
                        self.external.fetch_named(value, span)
                    }
                    _ => self.external.fetch_secret(value, span),
                };
                self.mistakes.extend(fetched.err());
            }
            (DeValue::String(address), None) if shape.title() == Some(values::ADDRESS) => {
                self.external.skip_lookup(address);
            }
            (_, None) if !shape.is_section() => {}
            _ => {
                self.mistakes.push(advice::of_type(self.text, node, shape, path));
                self.removed.insert(path.join("."));
                return false;
            }
        }
        true
    }

    fn section(&mut self, table: &mut DeTable<'t>, shape: Shape, path: &mut Vec<&'static str>) {
        for (key, mut value) in std::mem::take(table) {
            let Some((name, inner)) = shape.keys().find(|(name, _)| name == key.get_ref()) else {
                self.unknown(&key, shape, path);
                continue;
            };
            path.push(name);
            if self.walk(&mut value, inner, path) {
                table.insert(key, value);
            }
            path.pop();
        }
    }

    fn unknown(&mut self, key: &Spanned<impl AsRef<str>>, shape: Shape, path: &[&'static str]) {
        if self.mistakes.len() <= MAX_MISTAKES {
            let (mistake, meant) = advice::of_key(key.get_ref().as_ref(), key.span(), shape, path);
            self.mistakes.push(mistake);
            self.removed.extend(meant);
        }
    }

    fn deserialize(&mut self, root: &mut Node<'t>) -> Option<Config> {
        // Each round cuts something out. Some only follow from a mistake that is noted already.
        for _ in 0..4 * MAX_MISTAKES {
            if self.mistakes.len() > MAX_MISTAKES {
                break;
            }
            let error = match Config::deserialize(ValueDeserializer::from(root.clone())) {
                Ok(config) => return Some(config),
                Err(error) => error,
            };
            let span: Range<usize> = error.span().unwrap_or_default();
            let Some(tree::Removed { node, shape, path }) =
                tree::remove_at(root, Shape::root(), &span)
            else {
                self.mistakes.push(Mistake::at(span, error.message().to_owned(), None));
                break;
            };
            let key = path.join(".");
            let missing = shape.required_keys().filter(|name| node.get_ref().get(*name).is_none());
            let missing = Vec::from_iter(missing);
            if missing.is_empty() {
                self.mistakes.push(advice::of_value(
                    self.text,
                    &node,
                    shape,
                    &path,
                    error.message(),
                ));
            }
            let is_unreported =
                |name: &&&str| !self.lost_lines && !self.removed.contains(&format!("{key}.{name}"));
            for name in missing.iter().filter(is_unreported) {
                let message = format!("{} needs `{name}`", advice::header(&path));
                self.mistakes.push(Mistake::at(node.span(), message, None));
            }
            self.removed.insert(key);
        }
        None
    }
}
