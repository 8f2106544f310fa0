//! Holds content to the JSON that the request asks for.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::expected::Format;
use super::schema;

/// A server without a reasoning parser leaves the thoughts in the content, before the JSON.
const THINK: &str = "<think>";

impl Format {
    pub(super) fn may_open(content: &str) -> bool {
        let text = content.trim_start();
        text.starts_with(['{', '[', '"']) || text.starts_with(THINK)
    }

    /// What is wrong with `content`.
    pub(super) fn fault_in(&self, content: &str) -> Option<&'static str> {
        let thought = content.trim_start().strip_prefix(THINK);
        let text = thought.and_then(|it| it.split_once("</think>")).map_or(content, |it| it.1);
        match (serde_json::from_str::<Value>(text), &self.schema) {
            (Ok(value), Some(schema)) if schema::is_broken_by(schema.as_bytes(), &value) => {
                Some("the JSON breaks the schema")
            }
            (Err(_), _) if serde_json::from_str::<IgnoredAny>(text).is_err() => {
                Some("the text is not JSON")
            }
            _ => None,
        }
    }
}
