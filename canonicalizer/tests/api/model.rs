//! A model folder with one token per byte, a few merges and some special tokens.

use std::fs;

use base64::Engine;
use plumbline_canonicalizer::{Canonicalizer, Error, ModelFiles, Options, Prompt, Settings};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

pub const CHATML: &str = "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content }}\
    <|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
const SPECIAL: &str = "<s> </s> <|im_start|> <|im_end|> <|user|> <|image_pad|> <image> \
    <fake_token_around_image> <start_of_image> <image_soft_token> <IMG_CONTEXT> <img> \
    <|startoftext|> <think> <answer>";

pub struct Model(pub TempDir);

/// `tokenizer.json`, with a merge of `.` and a newline for segments to keep apart.
pub fn tokenizer() -> Value {
    let mut tokens: Vec<String> = ByteLevel::alphabet().iter().map(char::to_string).collect();
    tokens.sort();
    let merges = [["Ċ", "Ċ"], [".", "ĊĊ"], ["a", "b"], ["Ġ", "ab"], ["1", "2"], ["Ã", "©"]];
    tokens.extend(merges.map(|pair| pair.concat()));
    let added = SPECIAL.split(' ').enumerate().map(|(at, text)| added(tokens.len() + at, text));
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    json!({
        "added_tokens": added.collect::<Vec<_>>(),
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary(&tokens), "merges": merges},
    })
}

pub fn vocabulary(tokens: &[String]) -> Value {
    tokens.iter().enumerate().map(|(id, token)| (token.clone(), id)).collect()
}

pub fn added(id: usize, content: &str) -> Value {
    json!({
        "id": id, "content": content, "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    })
}

impl Model {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap()).with("tokenizer.json", tokenizer())
    }

    pub fn with_template(template: &str) -> Self {
        Self::new().with("chat_template.jinja", template)
    }

    pub fn with(self, file: &str, content: impl ToString) -> Self {
        let path = self.0.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content.to_string()).unwrap();
        self
    }

    pub fn files(&self) -> ModelFiles {
        ModelFiles::open(self.0.path().to_str().unwrap()).unwrap()
    }

    pub fn load_with(&self, settings: Settings) -> Result<Canonicalizer, Error> {
        Canonicalizer::load(&self.files(), settings)
    }

    pub fn load(&self) -> Canonicalizer {
        self.load_with(Settings::default()).unwrap()
    }

    pub fn prompt(&self, request: &Value) -> Result<Prompt, Error> {
        self.load().canonicalize(&request.to_string())
    }

    pub fn text(&self, request: &Value) -> String {
        self.prompt(request).unwrap().text
    }
}

pub fn as_is_at(now: &str) -> Options {
    Options { as_is: true, now: Some(now.parse().unwrap()) }
}

pub fn ask(content: impl Into<Value>) -> Value {
    json!({"messages": [{"role": "user", "content": content.into()}]})
}

pub fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

pub fn image_at(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

pub fn image_of(file: &[u8]) -> Value {
    image_at(&format!("data:image/png;base64,{}", base64::prelude::BASE64_STANDARD.encode(file)))
}

/// A PNG that ends after its header.
pub fn png(width: u32, height: u32) -> Vec<u8> {
    let size = [width.to_be_bytes(), height.to_be_bytes()].concat();
    [b"\x89PNG\r\n\x1a\n\0\0\0\x0dIHDR", &size[..], b"\x08\x02\0\0\0\0\0\0\0"].concat()
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T, Error>, naming: &str) {
    let message = result.err().map(|error| error.to_string()).unwrap_or_default();
    assert!(message.contains(naming), "expected an error naming {naming:?}, got {message:?}");
}
