//! A Llama with random weights and a token for each byte, small enough to write for every test.

use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};
use tempfile::TempDir;

pub const VOCAB: usize = 257;
pub const CONTEXT: usize = 60_000;
const END: usize = 256;
const HIDDEN: usize = 16;

pub fn write() -> TempDir {
    write_with(&[])
}

/// With more tensors, of these names.
pub fn write_with(more: &[&str]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": CONTEXT,
        "eos_token_id": END,
    });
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
    write_weights(&folder.path().join("model.safetensors"), more);
    folder
}

/// A byte's id is its value.
fn tokenizer() -> Value {
    let mut stand_ins = '\u{100}'..;
    let vocab: Map<_, _> = (0..=u8::MAX)
        .map(|byte| match byte {
            b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => (char::from(byte).to_string(), byte.into()),
            _ => (stand_ins.next().unwrap().to_string(), byte.into()),
        })
        .collect();
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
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

fn write_weights(path: &Path, more: &[&str]) {
    let mut tensors = vec![
        ("model.embed_tokens".to_owned(), vec![VOCAB, HIDDEN]),
        ("model.norm".to_owned(), vec![HIDDEN]),
        ("lm_head".to_owned(), vec![VOCAB, HIDDEN]),
    ];
    for norm in ["input", "post_attention"] {
        tensors.push((format!("model.layers.0.{norm}_layernorm"), vec![HIDDEN]));
    }
    for name in
        "self_attn.q self_attn.k self_attn.v self_attn.o mlp.gate mlp.up mlp.down".split(' ')
    {
        tensors.push((format!("model.layers.0.{name}_proj"), vec![HIDDEN, HIDDEN]));
    }

    let mut rng = fastrand::Rng::with_seed(0);
    let (mut header, mut data) = (Map::new(), Vec::new());
    let tensors = tensors.into_iter().map(|(name, shape)| (format!("{name}.weight"), shape));
    for (name, shape) in tensors.chain(more.iter().map(|&name| (name.to_owned(), vec![HIDDEN]))) {
        let start = data.len();
        data.extend(
            (0..shape.iter().product()).flat_map(|_: usize| (rng.f32() * 2.0 - 1.0).to_le_bytes()),
        );
        let entry = json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
        header.insert(name, entry);
    }
    let header = Value::from(header).to_string().into_bytes();
    fs::write(path, [(header.len() as u64).to_le_bytes().to_vec(), header, data].concat()).unwrap();
}
