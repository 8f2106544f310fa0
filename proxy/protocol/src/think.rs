//! The tags around reasoning, which a server's parser takes out of the text.

pub const OPEN: &str = "<think>";
pub const CLOSE: &str = "</think>";

/// Whether the template has written the opening tag already.
pub fn is_open(prompt: &str) -> bool {
    prompt.trim_end().ends_with(OPEN)
}

/// A stretch of what the model wrote.
pub enum Stretch {
    Text(String),
    /// [`OPEN`] or [`CLOSE`], which we have put back.
    Tag(&'static str),
}

impl Stretch {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Text(text) => text,
            Self::Tag(tag) => tag,
        }
    }
}

/// The text that the model wrote after `prompt`, from the two parts that a parser made of it.
pub fn with_tags(prompt: &str, reasoning: &str, content: &str) -> String {
    joined(&stretches(prompt, reasoning, content, !content.is_empty()))
}

pub fn joined(stretches: &[Stretch]) -> String {
    stretches.iter().map(Stretch::as_str).collect()
}

/// The same, with the tags apart from the text. `is_closed` says that the reasoning has ended.
pub fn stretches(prompt: &str, reasoning: &str, content: &str, is_closed: bool) -> Vec<Stretch> {
    let text = |parts: &[&str]| Stretch::Text(parts.concat());
    if reasoning.is_empty() {
        return vec![text(&[content])];
    }
    // Some parsers also take out the line breaks around the tags.
    let gap = |text: &str, gap| if text.starts_with(char::is_whitespace) { "" } else { gap };
    let start = if is_open(prompt) && prompt.ends_with('\n') { "" } else { gap(reasoning, "\n") };
    let end = if is_closed && !reasoning.ends_with('\n') { "\n" } else { "" };
    let mut stretches = Vec::from_iter((!is_open(prompt)).then_some(Stretch::Tag(OPEN)));
    stretches.push(text(&[start, reasoning, end]));
    stretches.extend(is_closed.then_some(Stretch::Tag(CLOSE)));
    stretches.extend((!content.is_empty()).then(|| text(&[gap(content, "\n\n"), content])));
    stretches
}
