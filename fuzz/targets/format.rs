//! A request, in each maker's format.
#![no_main]

use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use plumbline_canonicalizer::{Canonicalizer, ModelFiles, Settings};
use serde_json::{Value, json};

const HARMONY: &str = "<|start|> <|channel|> <|message|> <|end|> <|call|> <|return|>";

static MODELS: LazyLock<Vec<Canonicalizer>> = LazyLock::new(|| {
    let added = (1..).zip(HARMONY.split(' ')).map(|(id, content)| {
        json!({
            "id": id, "content": content, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let model = json!({"type": "BPE", "vocab": {"a": 0}, "merges": []});
    let tokenizer = json!({"added_tokens": Vec::from_iter(added), "model": model});
    let of_type = |name| {
        load(&[("tokenizer.json", &tokenizer), ("config.json", &json!({"model_type": name}))])
    };
    let of_version = |version| {
        let bytes = (0..=u8::MAX).map(|it| json!({"token_bytes": BASE64_STANDARD.encode([it])}));
        let config = json!({
            "version": version, "pattern": r"\s+|\S+",
            "default_vocab_size": 276, "default_num_special_tokens": 20,
        });
        load(&[("tekken.json", &json!({"config": config, "vocab": Vec::from_iter(bytes)}))])
    };
    let kimi =
        json!({"tokenizer_class": "TikTokenTokenizer", "chat_template": "{{ tools_ts_str }}"});
    let kimi = load(&[("tokenizer.json", &tokenizer), ("tokenizer_config.json", &kimi)]);
    let by_type = ["gpt_oss", "deepseek_v32", "deepseek_v4", "deepseek_v41"].map(of_type);
    by_type.into_iter().chain(["v3", "v7"].map(of_version)).chain([kimi]).collect()
});

fn load(files: &[(&str, &Value)]) -> Canonicalizer {
    let folder = tempfile::tempdir().unwrap();
    for (name, json) in files {
        std::fs::write(folder.path().join(name), json.to_string()).unwrap();
    }
    let files = ModelFiles::open(folder.path().to_str().unwrap()).unwrap();
    Canonicalizer::load(&files, Settings::default()).unwrap()
}

libfuzzer_sys::fuzz_target!(|request: &str| {
    for model in MODELS.iter() {
        // The second time, the ids come from the cache.
        let [first, second] =
            [(); 2].map(|()| model.canonicalize(request).ok().map(|it| it.token_ids));
        assert_eq!(first, second);
    }
});
