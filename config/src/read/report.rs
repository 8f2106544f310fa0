//! Shows mistakes at their lines, as a compiler does.

use std::fmt;
use std::ops::Range;
use std::path::Path;

use annotate_snippets::{AnnotationKind, Group, Level, Origin, Renderer, Snippet};

use super::mask::Mask;
use super::syntax;
use super::tree::{self, Node};
use crate::validate::Conflict;
use crate::{Config, Error};

/// A file with more than this is some other file.
pub(super) const MAX_MISTAKES: usize = 50;
/// A longer line is named, and not quoted.
const MAX_LINE_BYTES: usize = 20 << 10;

pub(super) struct Mistake {
    /// Bytes of the file's text.
    span: Option<Range<usize>>,
    message: String,
    help: Option<String>,
}

impl Mistake {
    pub fn at(span: Range<usize>, message: String, help: Option<String>) -> Self {
        Self { span: Some(span), message, help }
    }
}

/// The file that a configuration came from. Without a name, it came from flags alone.
#[derive(Clone, Default)]
pub(crate) struct Source {
    name: String,
    text: String,
    /// Where each line but the first starts.
    breaks: Vec<usize>,
    /// The names of the file's backends, which flags may replace.
    backends: Vec<String>,
}

impl Source {
    pub(super) fn new(path: &Path, text: &str) -> Self {
        Self {
            name: path.display().to_string(),
            text: text.to_owned(),
            breaks: text.match_indices('\n').map(|(at, _)| at + 1).collect(),
            backends: Vec::new(),
        }
    }

    pub(super) fn note_backends(&mut self, config: &Config) {
        self.backends = config.backends.iter().map(|backend| backend.name().to_owned()).collect();
    }

    /// For a configuration that was read from this file, and that flags may have changed since.
    pub fn report_conflicts(&self, config: &Config, conflicts: &[Conflict]) -> Error {
        let root = tree::parse(&self.text);
        let has_own_backends = config.backends.iter().map(|it| it.name()).eq(&self.backends);
        let mistakes = conflicts.iter().map(|conflict| {
            let mistake = self.place(conflict, &root);
            let is_in_file = has_own_backends || !conflict.key.starts_with("backends");
            Mistake { span: mistake.span.filter(|_| is_in_file), ..mistake }
        });
        self.report(mistakes.collect())
    }

    pub(super) fn place(&self, conflict: &Conflict, root: &Node) -> Mistake {
        let span = tree::find(root, &conflict.key).map(|node| {
            let part = conflict.part.as_ref().and_then(|part| self.within_string(node, part));
            part.unwrap_or(node.span())
        });
        Mistake { span, message: conflict.message.clone(), help: conflict.help.clone() }
    }

    /// Where a part of a string's value is written, unless it has escapes.
    fn within_string(&self, node: &Node, part: &Range<usize>) -> Option<Range<usize>> {
        let value = node.get_ref().as_str()?;
        let start = node.span().start + self.text.get(node.span())?.find(value)?;
        value.get(part.clone()).map(|_| start + part.start..start + part.end)
    }

    /// Counted from 0.
    fn line_of(&self, mistake: &Mistake) -> Option<usize> {
        let at = mistake.span.as_ref()?.start;
        Some(self.breaks.partition_point(|&start| start <= at))
    }

    pub(super) fn report(&self, mut mistakes: Vec<Mistake>) -> Error {
        mistakes.sort_by_key(|mistake| mistake.span.as_ref().map_or(usize::MAX, |span| span.start));
        let mask = Mask::new(&self.text, &tree::parse(&syntax::blank_errors(&self.text).0));
        let shown = mistakes.iter().take(MAX_MISTAKES);
        let mut blocks = Vec::from_iter(shown.map(|mistake| self.render(mistake, &mask)));
        if mistakes.len() > MAX_MISTAKES {
            blocks.push(format!("error: there are more than these {MAX_MISTAKES} mistakes"));
        }
        // Whoever prints an error starts it.
        let text = blocks.join("\n\n");
        Error(text.strip_prefix("error: ").unwrap_or(&text).to_owned())
    }

    fn render(&self, mistake: &Mistake, mask: &Mask) -> String {
        if self.name.is_empty() {
            let help = mistake.help.as_ref().map(|help| format!(": {help}")).unwrap_or_default();
            return format!("error: {}", printable(&format!("{}{help}", mistake.message)));
        }
        let mut group = Group::with_title(Level::ERROR.primary_title(printable(&mistake.message)));
        if let Some((span, index)) = mistake.span.as_ref().zip(self.line_of(mistake)) {
            let start = index.checked_sub(1).map_or(0, |before| self.breaks[before]);
            let line = self.text[start..].lines().next().unwrap_or_default();
            group = if line.len() > MAX_LINE_BYTES {
                group.element(Origin::path(&self.name).line(index + 1))
            } else {
                let (mut shown, marked) = mask.show(start..start + line.len(), span);
                shown.truncate(shown.trim_end().len());
                let marked =
                    shown.floor_char_boundary(marked.start)..shown.ceil_char_boundary(marked.end);
                let snippet = Snippet::source(shown).path(&self.name).line_start(index + 1);
                group.element(snippet.annotation(AnnotationKind::Primary.span(marked)))
            };
        } else {
            group = group.element(Origin::path(&self.name));
        }
        let help = mistake.help.iter().map(|help| Level::HELP.message(printable(help)));
        Renderer::plain().render(&[group.elements(help)])
    }
}

/// A message can name a key of the file's, which can hold anything.
fn printable(text: &str) -> String {
    text.chars().take(500).map(|c| if c.is_control() { '\u{fffd}' } else { c }).collect()
}

/// The text holds secrets.
impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Source").field(&self.name).finish()
    }
}
