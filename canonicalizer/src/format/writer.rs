//! A prompt whose control tokens are written by id, so that no text in a message becomes one.

use plumbline_jinja::Buffer;

use crate::{Error, Tokenizer};

pub struct Writer<'a> {
    tokenizer: &'a Tokenizer,
    text: Buffer,
    ids: Vec<u32>,
}

impl<'a> Writer<'a> {
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, text: Buffer::default(), ids: Vec::new() }
    }

    pub fn token(&mut self, token: &str) -> Result<(), Error> {
        self.ids.push(id_of(self.tokenizer, token)?);
        Ok(self.text.push(token)?)
    }

    /// Each text is encoded alone, so tokens never merge across two.
    pub fn text(&mut self, text: &str) -> Result<(), Error> {
        self.text.push(text)?;
        self.ids.extend(self.tokenizer.encode_plain(text)?);
        Ok(())
    }

    pub fn between(&mut self, open: &str, text: &str, close: &str) -> Result<(), Error> {
        self.token(open)?;
        self.text(text)?;
        self.token(close)
    }

    pub fn finish(self) -> (String, Vec<u32>) {
        (self.text.into_string(), self.ids)
    }
}

pub fn id_of(tokenizer: &Tokenizer, token: &str) -> Result<u32, Error> {
    let lacking = || Error::Request(format!("the model's vocabulary lacks {token}"));
    tokenizer.id_of_token(token).ok_or_else(lacking)
}
