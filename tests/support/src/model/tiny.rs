//! A Llama with random weights and a token for each byte, small enough to write for every test.

use std::fs;

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::{byte_letters, byte_level, llama_config, write_llama_weights};
use crate::merged;

pub const VOCAB: usize = 257;
pub const CONTEXT: usize = 60_000;
const END: usize = 256;

pub fn write() -> TempDir {
    write_with(&[])
}

/// With more tensors, of these names.
pub fn write_with(more: &[&str]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let config = merged(llama_config(VOCAB, CONTEXT), json!({"eos_token_id": END}));
    let template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}\
                    {% if add_generation_prompt %}assistant:{% endif %}";
    let files = [
        ("config.json", config),
        ("tokenizer.json", tokenizer()),
        ("tokenizer_config.json", json!({"chat_template": template, "eos_token": "<end>"})),
    ];
    for (name, json) in files {
        fs::write(folder.path().join(name), json.to_string()).unwrap();
    }
    let mut rng = fastrand::Rng::with_seed(0);
    write_llama_weights(folder.path(), VOCAB, more, || rng.f32() * 2.0 - 1.0);
    folder
}

/// A byte's id is its value.
fn tokenizer() -> Value {
    let vocab: Map<_, _> = byte_letters()
        .iter()
        .zip(0..)
        .map(|(letter, id)| (letter.to_string(), json!(id)))
        .collect();
    let bytes = byte_level();
    json!({
        "added_tokens": [{
            "id": END, "content": "<end>", "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }],
        "pre_tokenizer": bytes,
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}
