//! Shared strings, and the bounded buffer in which new ones are built.

use std::fmt::Display;
use std::ops::Deref;
use std::sync::Arc;

use super::meter::{self, TrackedMemory};
use super::{Result, Value, exception};

/// The longest prompt, and the longest string that a template may build: some 4 million tokens.
pub const MAX_TEXT_BYTES: usize = 16 << 20;

/// A string that clones share.
#[derive(Clone)]
pub struct Text(Arc<(String, TrackedMemory)>);

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0.0
    }
}

impl From<String> for Text {
    fn from(string: String) -> Self {
        let memory = TrackedMemory::new(string.capacity());
        Self(Arc::new((string, memory)))
    }
}

impl From<&str> for Text {
    fn from(string: &str) -> Self {
        string.to_owned().into()
    }
}

/// A string that refuses to grow past [`MAX_TEXT_BYTES`].
#[derive(Default)]
pub struct Buffer {
    string: String,
    memory: TrackedMemory,
}

impl Buffer {
    /// Appends `text`.
    pub fn push(&mut self, text: &str) -> Result<()> {
        self.reserve(text.len())?;
        self.string.push_str(text);
        Ok(())
    }

    /// Appends each of `texts`.
    pub fn push_all(&mut self, texts: &[&str]) -> Result<()> {
        texts.iter().try_for_each(|text| self.push(text))
    }

    pub(crate) fn push_char(&mut self, c: char) -> Result<()> {
        self.push(c.encode_utf8(&mut [0; 4]))
    }

    pub(crate) fn push_display(&mut self, short: impl Display) -> Result<()> {
        self.push(&short.to_string())
    }

    /// Appends `text` so many times.
    pub fn repeat(&mut self, text: &str, count: usize) -> Result<()> {
        self.reserve(text.len().saturating_mul(count))?;
        self.string.push_str(&text.repeat(count));
        Ok(())
    }

    pub(crate) fn reserve(&mut self, bytes: usize) -> Result<()> {
        if bytes > MAX_TEXT_BYTES - self.string.len() {
            return Err(exception!("stopped: a text grows past {} MiB", MAX_TEXT_BYTES >> 20));
        }
        self.string.reserve(bytes);
        self.memory.set(self.string.capacity());
        meter::copy(bytes)
    }

    /// Runs `write` on a new buffer, and gives the result as a Python string.
    pub(crate) fn build(write: impl FnOnce(&mut Self) -> Result<()>) -> Result<Value> {
        let mut buffer = Self::default();
        write(&mut buffer)?;
        Ok(buffer.into_string().into())
    }

    /// What has been written so far.
    pub fn as_str(&self) -> &str {
        &self.string
    }

    /// What has been written.
    pub fn into_string(self) -> String {
        self.string
    }
}
