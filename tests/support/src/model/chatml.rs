//! Model folders for the proxy, and the same tokenizer and template for the mock backends.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Map, Value, json};
use tempfile::TempDir;
use tokenizers::Tokenizer;

use super::{byte_letters, byte_level, llama_config, write_llama_weights};
use crate::{STORY, THOUGHT};

pub const IMAGE: &str = "<|vision_start|><|image_pad|><|vision_end|>";
pub const END_OF_TURN: &str = "<|im_end|>";

/// ChatML with tools, reasoning and images. `backend::prompt` writes the same by hand.
const TEMPLATE: &str = "\
    {% if tools %}<|im_start|>tools\n{{ tools | tojson(separators=[',', ':']) }}<|im_end|>\n{% endif %}\
    {% for m in messages %}<|im_start|>{{ m.role }}{{ '\n' }}\
    {% if m.reasoning_content %}<think>\n{{ m.reasoning_content | trim }}\n</think>\n\n{% endif %}\
    {% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}\
    {% if part.type == 'text' %}{{ part.text }}\
    {% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}\
    {% endfor %}{% endif %}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

#[derive(Clone)]
pub struct Model {
    folder: Arc<TempDir>,
    tokenizer: Arc<Tokenizer>,
    /// The bytes of each id.
    tokens: Arc<[Vec<u8>]>,
}

impl Model {
    /// A Qwen-like vision model without weights. Each word of the scripts is one token.
    pub fn chatml() -> Self {
        Self::chatml_with(&word_tokenizer().to_string())
    }

    pub fn chatml_with(tokenizer_json: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("tokenizer.json"), tokenizer_json).unwrap();
        let tokenizer: Tokenizer = tokenizer_json.parse().unwrap();
        let tokens = token_bytes(&tokenizer).into();
        let model = Self { folder: Arc::new(folder), tokenizer: Arc::new(tokenizer), tokens };
        let end = model.encode(END_OF_TURN);
        model.write("config.json", json!({"model_type": "qwen2_vl"}));
        model.write("preprocessor_config.json", json!({"processor_class": "Qwen2VLProcessor"}));
        model.write("generation_config.json", json!({"eos_token_id": end}));
        let config = json!({"chat_template": TEMPLATE, "eos_token": END_OF_TURN});
        model.write("tokenizer_config.json", config);
        model
    }

    /// The same tokenizer and template on a Llama whose weights are 0, which finds every answer as
    /// likely as any other.
    pub fn with_zero_weights() -> Self {
        const VOCAB: usize = 512;
        let model = Self::chatml();
        fs::remove_file(model.path().join("preprocessor_config.json")).unwrap();
        model.write("config.json", llama_config(VOCAB, 4096));
        write_llama_weights(model.path(), VOCAB, &[], || 0.0);
        model
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn write(&self, file: &str, text: impl ToString) {
        fs::write(self.path().join(file), text.to_string()).unwrap();
    }

    /// The lines that give a proxy this model, with no shadow.
    pub fn config(&self) -> String {
        format!("model.source = {:?}\nshadow.sample = 0\n", self.path())
    }

    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.tokenizer.encode_fast(text, false).unwrap().get_ids().to_vec()
    }

    pub fn bytes(&self, id: u32) -> &[u8] {
        &self.tokens[id as usize]
    }

    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes: Vec<u8> = ids.iter().flat_map(|&id| self.bytes(id)).copied().collect();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

/// The `tokenizer.json` of Qwen2 to Qwen3-VL.
pub fn qwen_tokenizer() -> String {
    let path = std::env::var("PLUMBLINE_QWEN_TOKENIZER").expect("set PLUMBLINE_QWEN_TOKENIZER");
    fs::read_to_string(path).unwrap()
}

fn token_bytes(tokenizer: &Tokenizer) -> Vec<Vec<u8>> {
    let byte_of: HashMap<char, u8> = byte_letters().into_iter().zip(0..=u8::MAX).collect();
    let bytes = |id| {
        let token = tokenizer.id_to_token(id).unwrap();
        let spelt: Option<Vec<u8>> = token.chars().map(|c| byte_of.get(&c).copied()).collect();
        spelt.unwrap_or_else(|| token.into_bytes())
    };
    (0..tokenizer.get_vocab_size(true) as u32).map(bytes).collect()
}

/// Qwen's splitting rule, with a token for each byte and for each known word.
fn word_tokenizer() -> Value {
    let letters = byte_letters();
    let mut vocab: Map<_, _> =
        letters.iter().zip(0..).map(|(letter, id)| (letter.to_string(), json!(id))).collect();
    let known = format!("{STORY} {THOUGHT}");
    let words = known.split(|c: char| !c.is_alphabetic()).filter(|word| word.is_ascii());
    let words = words.flat_map(|word| [word.to_owned(), format!(" {word}")]);
    for word in words.chain(["\n\n", ".\n", ".\n\n", "。", "。\n\n"].map(String::from)) {
        let (spelt, id) = (word.bytes().map(|byte| letters[usize::from(byte)]), vocab.len());
        if !word.is_empty() {
            vocab.entry(spelt.collect::<String>()).or_insert(json!(id));
        }
    }
    let added = "<|im_start|> <|im_end|> <|vision_start|> <|image_pad|> <|vision_end|> \
                 <|startoftext|> <think> </think> <tool_call> </tool_call> <img> <answer> <recaption>";
    let added = added.split(' ').zip(vocab.len()..).map(|(text, id)| {
        json!({"id": id, "content": text, "special": text.starts_with("<|"),
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let rule = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
    let split = json!({"type": "Split", "pattern": {"Regex": rule}, "behavior": "Isolated", "invert": false});
    let bytes = byte_level();
    json!({
        "added_tokens": added.collect::<Vec<_>>(),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "ignore_merges": true},
    })
}

/// A content part with the header of a PNG, which is all that anyone here reads.
pub fn png(width: u32, height: u32) -> Value {
    let size = [width.to_be_bytes(), height.to_be_bytes()].concat();
    let header = [b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", &size[..], b"\x08\x02\0\0\0\0\0\0\0"].concat();
    let url = format!("data:image/png;base64,{}", BASE64_STANDARD.encode(header));
    json!({"type": "image_url", "image_url": {"url": url}})
}

/// One token for each 28 by 28 pixels. `None` for what a server would refuse to decode.
pub fn image_tokens(url: &str) -> Option<usize> {
    let Some(digits) = url.strip_prefix("data:image/png;base64,") else { return Some(4) };
    let header = BASE64_STANDARD.decode(digits.as_bytes().get(..32)?).ok()?;
    let side = |at: usize| u64::from(u32::from_be_bytes(*header[at..].first_chunk().unwrap()));
    let [columns, rows] = [side(16), side(20)].map(|side| (side + 14) / 28);
    (columns * rows <= 1280).then_some((columns * rows) as usize)
}
