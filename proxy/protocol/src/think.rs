//! The tags around reasoning, which a server's parser takes out of the text.

pub const OPEN: &str = "<think>";
pub const CLOSE: &str = "</think>";

/// Whether the template has written the opening tag already.
pub fn is_open(prompt: &str) -> bool {
    prompt.trim_end().ends_with(OPEN)
}

/// The text that the model wrote after `prompt`, from the two parts that a parser made of it.
pub fn with_tags(prompt: &str, reasoning: &str, content: &str) -> String {
    if reasoning.is_empty() {
        return content.to_owned();
    }
    // Some parsers also take out the line breaks around the tags.
    let gap = |text: &str, gap| if text.starts_with(char::is_whitespace) { "" } else { gap };
    let mut text = match is_open(prompt) {
        true if prompt.ends_with('\n') => reasoning.to_owned(),
        true => [gap(reasoning, "\n"), reasoning].concat(),
        false => [OPEN, gap(reasoning, "\n"), reasoning].concat(),
    };
    if !content.is_empty() {
        let line_end = if reasoning.ends_with('\n') { "" } else { "\n" };
        text.extend([line_end, CLOSE, gap(content, "\n\n"), content]);
    }
    text
}
