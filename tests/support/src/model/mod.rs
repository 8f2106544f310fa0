//! Model folders that are small enough to write for every test.

pub mod chatml;
pub mod tiny;

use std::path::Path;

use serde_json::{Map, Value, json};

const HIDDEN: usize = 16;

/// The letter that a byte-level tokenizer spells each byte with.
fn byte_letters() -> Vec<char> {
    let mut substitutes = '\u{100}'..;
    (0..=u8::MAX)
        .map(|byte| match byte {
            b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => char::from(byte),
            _ => substitutes.next().unwrap(),
        })
        .collect()
}

fn byte_level() -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false})
}

/// The `config.json` of a Llama with one layer.
fn llama_config(vocab: usize, context: usize) -> Value {
    json!({
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": HIDDEN,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": context,
    })
}

/// Its weights, and tensors of the names in `more`. `weight` gives each value in turn.
fn write_llama_weights(
    folder: &Path,
    vocab: usize,
    more: &[&str],
    mut weight: impl FnMut() -> f32,
) {
    let mut tensors = vec![
        ("model.embed_tokens".to_owned(), vec![vocab, HIDDEN]),
        ("model.norm".to_owned(), vec![HIDDEN]),
        ("lm_head".to_owned(), vec![vocab, HIDDEN]),
    ];
    for norm in ["input", "post_attention"] {
        tensors.push((format!("model.layers.0.{norm}_layernorm"), vec![HIDDEN]));
    }
    for name in
        "self_attn.q self_attn.k self_attn.v self_attn.o mlp.gate mlp.up mlp.down".split(' ')
    {
        tensors.push((format!("model.layers.0.{name}_proj"), vec![HIDDEN, HIDDEN]));
    }

    let (mut header, mut data) = (Map::new(), Vec::new());
    let tensors = tensors.into_iter().map(|(name, shape)| (format!("{name}.weight"), shape));
    for (name, shape) in tensors.chain(more.iter().map(|&name| (name.to_owned(), vec![HIDDEN]))) {
        let start = data.len();
        data.extend((0..shape.iter().product()).flat_map(|_: usize| weight().to_le_bytes()));
        let entry = json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
        header.insert(name, entry);
    }
    let header = Value::from(header).to_string().into_bytes();
    let file = [(header.len() as u64).to_le_bytes().to_vec(), header, data].concat();
    std::fs::write(folder.join("model.safetensors"), file).unwrap();
}
