//! Cutting, caching and the short way change no id: the oracle is the library on the whole text.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::model::{self, Model, added, ask, vocabulary};

/// They overlap, and begin with punctuation, letters and white space.
const ADDED: [&str; 8] = ["<a>", "<a>b", "a><", "<", "[x]", "ab1", "\n\n", "<é>"];
const FRAGMENTS: [&str; 16] = [
    "a", "b", "ab", " ", "  ", "\n", ".", "12", "²", "é", "e\u{301}", "\u{338}", "。", "'s", ">",
    "_",
];

fn sentencepiece(pre_tokenizer: Value, normalizer: Value) -> Value {
    let mut tokens: Vec<_> = (0..=255).map(|byte| format!("<0x{byte:02X}>")).collect();
    tokens.extend(["▁", "a", "b", "ab", "▁ab", "▁▁"].map(String::from));
    let space = json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "});
    json!({
        "added_tokens": [], "normalizer": normalizer, "pre_tokenizer": pre_tokenizer,
        "decoder": {"type": "Sequence", "decoders": [space, {"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {
            "type": "BPE", "byte_fallback": true, "vocab": vocabulary(&tokens),
            "merges": [["a", "b"], ["▁", "ab"], ["▁", "▁"]],
        },
    })
}

fn metaspace(scheme: &str) -> Value {
    let metaspace =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    sentencepiece(metaspace, Value::Null)
}

fn byte_level(random: &mut Rng) -> Value {
    let mut tokenizer = model::tokenizer();
    let mut last = tokenizer["pre_tokenizer"].take();
    (last["use_regex"], last["add_prefix_space"]) =
        (random.bool().into(), (random.u8(..8) == 0).into());
    let pattern = random.choice([r" ?\p{L}+|\s+(?!\S)", r"\p{N}{1,3}", "b*"]);
    let behavior = random.choice(["Isolated", "Isolated", "Isolated", "Removed"]);
    let mut steps = vec![
        json!({"type": "Digits", "individual_digits": random.u8(..4) > 0}),
        json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": random.bool()}),
    ];
    steps.retain(|_| random.bool());
    steps.push(last);
    tokenizer["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": steps});
    tokenizer["normalizer"] =
        random.choice([json!(null), json!({"type": "NFC"}), json!({"type": "NFKC"})]).unwrap();
    tokenizer
}

fn random_tokenizer(random: &mut Rng) -> Value {
    let mut tokenizer = match random.u8(..8) {
        0 => metaspace("first"),
        1 => metaspace("always"),
        2 => sentencepiece(Value::Null, json!({"type": "Prepend", "prepend": "▁"})),
        _ => byte_level(random),
    };
    let first_id = tokenizer["model"]["vocab"].as_object().unwrap().len();
    let count = random.usize(..=ADDED.len());
    let tokens =
        random.choose_multiple(ADDED, count).into_iter().enumerate().map(|(at, content)| {
            let mut token = added(first_id + at, content);
            for flag in ["single_word", "lstrip", "rstrip", "normalized"] {
                token[flag] = (random.u8(..5) == 0).into();
            }
            token
        });
    tokenizer["added_tokens"] = tokens.collect();
    tokenizer
}

#[test]
fn ids_are_the_librarys_for_any_pipeline_and_any_history() {
    let mut compared = 0;
    for seed in 0..200 {
        let mut random = Rng::with_seed(seed);
        let json = random_tokenizer(&mut random).to_string();
        let library: tokenizers::Tokenizer = json.parse().unwrap();
        let ours =
            Model::with_template("{{ messages[0].content }}").with("tokenizer.json", &json).load();
        let mut text = String::new();
        for _ in 0..40 {
            let pool = if random.u8(..3) == 0 { &ADDED[..] } else { &FRAGMENTS[..] };
            text.push_str(random.choice(pool).unwrap());
            // The library panics where `rstrip` takes the white space of a following token.
            let encode = std::panic::AssertUnwindSafe(|| library.encode(&*text, false).unwrap());
            let Ok(expected) = std::panic::catch_unwind(encode) else { break };
            let prompt = ours.canonicalize(&ask(&*text).to_string()).unwrap();
            assert_eq!(prompt.token_ids, expected.get_ids(), "seed {seed}, {text:?}");
            assert_eq!(ours.tokenizer().encode(&text).unwrap(), expected.get_ids());
            compared += 1;
        }
    }
    assert!(compared > 7000, "{compared}");
}

#[test]
fn token_bytes_add_up_to_the_text() {
    let text: String = ('\0'..='\u{1ff}').chain("ab ab  é。😀<s>".chars()).collect();
    for json in [model::tokenizer(), metaspace("never")] {
        let model = Model::new().with("tokenizer.json", json).load();
        let tokenizer = model.tokenizer();
        let ids = tokenizer.encode(&text).unwrap();
        let bytes: Vec<_> = ids.iter().map(|&id| tokenizer.token_bytes(id).unwrap()).collect();
        assert_eq!(bytes.concat(), text.as_bytes());
        assert_eq!(
            bytes.iter().flat_map(|bytes| tokenizer.id_of_bytes(bytes)).collect::<Vec<_>>(),
            ids
        );
        assert_eq!(tokenizer.decode(&ids, false).unwrap(), text);
        assert_eq!(tokenizer.token_bytes(9999), None);
    }
}

#[test]
fn truncation_left_in_the_file_is_ignored() {
    let mut json = model::tokenizer();
    json["normalizer"] = json!({"type": "Lowercase"});
    json["truncation"] =
        json!({"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0});
    assert_eq!(
        Model::new().with("tokenizer.json", json).load().tokenizer().encode("xyz").unwrap().len(),
        3
    );
}
