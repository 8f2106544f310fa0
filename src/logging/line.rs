//! One event as one line, of bounded length, whatever its values hold.

use std::fmt::{Debug, Write};

use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Level};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

/// Room for a configuration file's mistakes, each with its lines.
const MAX_MESSAGE_BYTES: usize = 16 << 10;
/// Clients choose some values, such as the id that a server gives to their completion.
const MAX_VALUE_BYTES: usize = 2 << 10;

#[derive(Clone, Copy)]
pub enum Style {
    Plain,
    Coloured,
    Json,
}

pub struct Line {
    level: Level,
    pub message: String,
    fields: Map<String, Value>,
}

impl Line {
    pub fn new(level: Level, message: impl Into<String>) -> Self {
        Self { level, message: clip(&message.into(), MAX_MESSAGE_BYTES), fields: Map::new() }
    }

    pub fn of(event: &Event<'_>) -> Self {
        let mut line = Self::new(*event.metadata().level(), "");
        event.record(&mut line);
        line
    }

    pub fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.fields.insert(name.to_owned(), value.into());
        self
    }

    /// Ends with the only line break that it has.
    pub fn render(self, style: Style) -> String {
        let mut time = String::new();
        let _ = SystemTime.format_time(&mut Writer::new(&mut time));
        let level = self.level;
        match style {
            Style::Json => one_line(&self.into_json(time)),
            Style::Plain => format!("{time} {level:>5} {}", one_line(&self.into_text())),
            Style::Coloured => {
                let (colour, text) = (colour(level), one_line(&self.into_text()));
                format!("\x1b[2m{time}\x1b[0m \x1b[{colour}m{level:>5}\x1b[0m {text}")
            }
        }
    }

    fn into_text(self) -> String {
        let mut text = self.message;
        for (name, value) in self.fields {
            let _ = write!(text, " {name}={value}");
        }
        text
    }

    fn into_json(self, time: String) -> String {
        let level = self.level.as_str().to_lowercase();
        let head = [("time", time), ("level", level), ("message", self.message)];
        let mut object: Map<_, _> =
            head.into_iter().map(|(name, text)| (name.to_owned(), text.into())).collect();
        for (name, value) in self.fields {
            let name = if object.contains_key(&name) { format!("{name}_") } else { name };
            object.insert(name, value);
        }
        Value::Object(object).to_string()
    }

    fn set(&mut self, field: &Field, value: impl Into<Value>) {
        // A library's line comes with its place in that library's source.
        if !field.name().starts_with("log.") {
            self.fields.insert(field.name().to_owned(), value.into());
        }
    }
}

impl Visit for Line {
    fn record_str(&mut self, field: &Field, text: &str) {
        match field.name() {
            "message" => self.message = clip(text, MAX_MESSAGE_BYTES),
            _ => self.set(field, clip(text, MAX_VALUE_BYTES)),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        // JSON has no number for NaN or infinity, which are just what a broken backend yields.
        if value.is_finite() { self.set(field, value) } else { self.record_debug(field, &value) }
    }
}

fn clip(text: &str, limit: usize) -> String {
    let kept = &text[..text.floor_char_boundary(limit)];
    if kept.len() < text.len() { format!("{kept}…") } else { text.to_owned() }
}

/// Escapes, as JSON does, whatever could end a line, steer a terminal or reorder what it shows.
fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len() + 1);
    for character in text.chars() {
        match character {
            '\n' => line.push_str("\\n"),
            '\0'..='\x1f'
            | '\x7f'..='\u{9f}'
            | '\u{2028}'..='\u{202e}'
            | '\u{2066}'..='\u{2069}' => {
                let _ = write!(line, "\\u{:04x}", u32::from(character));
            }
            _ => line.push(character),
        }
    }
    line + "\n"
}

fn colour(level: Level) -> u8 {
    match level {
        Level::ERROR => 31,
        Level::WARN => 33,
        Level::INFO => 32,
        _ => 34,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORGERY: &str = "a\n2026 ERROR b\r\x1b[2K\u{85}\u{2028}\u{202e}\" level=\"c";

    #[test]
    fn no_message_or_value_breaks_out_of_its_line() {
        for style in [Style::Plain, Style::Json] {
            let text = Line::new(Level::INFO, FORGERY).with("id", FORGERY).render(style);
            let line = text.strip_suffix('\n').unwrap();
            assert!(line.chars().all(|c| c.is_ascii() && !c.is_control()), "{line:?}");
        }
    }

    #[test]
    fn json_gives_back_what_was_logged_and_keeps_its_own_keys() {
        let text = Line::new(Level::WARN, FORGERY).with("level", FORGERY).render(Style::Json);
        let json: Value = serde_json::from_str(&text).unwrap();
        assert_eq!([&json["level"], &json["message"], &json["level_"]], ["warn", FORGERY, FORGERY]);
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        assert_eq!([clip("aé", 2), clip("aé", 3)], ["a…", "aé"]);
    }
}
