//! Results recorded from transformers, in the folder that PLUMBLINE_TEST_DATA names.

use std::fs;
use std::path::PathBuf;

use plumbline_canonicalizer::{Canonicalizer, ModelFiles, Settings};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::images::template;
use crate::model::{Model, as_is_at, ask, image_of, png};

const NOW: &str = "2026-01-15T12:00:00Z";

/// The request is kept as it is spelled.
#[derive(Deserialize)]
struct Case {
    id: String,
    request: Box<RawValue>,
}

fn path(file: &str) -> PathBuf {
    let folder = std::env::var_os("PLUMBLINE_TEST_DATA").expect("PLUMBLINE_TEST_DATA is not set");
    PathBuf::from(folder).join("corpus").join(file)
}

fn rows<T: serde::de::DeserializeOwned>(file: &str) -> Vec<T> {
    fs::read_to_string(path(file))
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
#[ignore = "needs PLUMBLINE_TEST_DATA"]
fn every_template_renders_or_refuses_as_transformers_does() {
    let cases: Vec<Case> = rows("templates/requests.jsonl");
    let expected: Vec<Value> = rows("templates/expected.jsonl");
    assert!(expected.len() >= 1050);
    for rows in expected.chunk_by(|a, b| a["template"] == b["template"]) {
        let name = rows[0]["template"].as_str().unwrap();
        let source = fs::read_to_string(path(&format!("templates/{name}.jinja"))).unwrap();
        let tokens = json!({"bos_token": "<s>", "eos_token": "</s>"});
        let model = Model::with_template(&source).with("tokenizer_config.json", tokens).load();
        for row in rows {
            let Case { id, request } = cases.iter().find(|case| row["request"] == case.id).unwrap();
            let text =
                model.canonicalize_with(request.get(), as_is_at(NOW)).map(|prompt| prompt.text);
            assert_eq!(text.as_deref().ok(), row["text"].as_str(), "{name}, {id}: {text:?}");

            let reshaped = model.canonicalize(request.get()).map(|prompt| prompt.text);
            let shows_parts = |text: &String| text.replace('"', "'").contains("'type': 'text'");
            assert!(!reshaped.as_ref().is_ok_and(shows_parts), "{name}, {id}");
            assert!(reshaped.is_ok() || text.is_err() || id.contains("image"), "{name}, {id}");
        }
    }
}

#[test]
#[ignore = "needs PLUMBLINE_TEST_DATA"]
fn every_size_expands_as_its_processor_does() {
    let all: Vec<Value> = rows("placeholders/sizes.jsonl");
    assert!(all.len() >= 497);
    for rows in all.chunk_by(|a, b| a["config"] == b["config"]) {
        let (placeholder, pad) = match rows[0]["family"].as_str().unwrap() {
            "qwen-vl" => ("<|image_pad|>", "<|image_pad|>"),
            "gemma3" => ("<start_of_image>", "<image_soft_token>"),
            "internvl" => ("<IMG_CONTEXT>", "<IMG_CONTEXT>"),
            _ => ("<image>", "<image>"),
        };
        let mut model = Model::with_template(&template(placeholder));
        for file in
            fs::read_dir(path("placeholders/configs").join(rows[0]["config"].as_str().unwrap()))
                .unwrap()
        {
            let file = file.unwrap();
            model = model
                .with(file.file_name().to_str().unwrap(), fs::read_to_string(file.path()).unwrap());
        }
        let model = model.load();
        for row in rows {
            let side = |name: &str| row[name].as_u64().unwrap() as u32;
            let mut request = ask(json!([image_of(&png(side("width"), side("height")))]));
            request["mm_processor_kwargs"] = row["kwargs"].clone();
            let Ok(prompt) = model.canonicalize(&request.to_string()) else {
                assert!(row["error"].is_string(), "{row}");
                continue;
            };
            let place = prompt.placeholders[0];
            let text = model
                .tokenizer()
                .decode(&prompt.token_ids[place.offset..][..place.length], false)
                .unwrap();
            assert_eq!(row["tokens"], text.matches(pad).count(), "{row}");
            if let [grid] = prompt.grids[..] {
                assert_eq!(row["grid"], json!(grid.patches), "{row}");
            } else if row["grid"].is_array() {
                let count = |label| text.matches(label).count();
                // The first tile's label comes before the first pad.
                let grid = ["_col_1>", "<row_1_"].map(|label| count(label) + count("<row_").min(1));
                assert_eq!(row["grid"], json!(grid), "{row}");
            }
        }
    }
}

#[test]
#[ignore = "needs PLUMBLINE_TEST_DATA and huggingface.co"]
fn real_models_give_the_recorded_ids() {
    for file in ["placeholders/smollm2.jsonl", "placeholders/smolvlm.jsonl"] {
        let rows: Vec<Value> = rows(file);
        let files = ModelFiles::open(rows[0]["request"]["model"].as_str().unwrap()).unwrap();
        assert!(files.size("model.safetensors").unwrap() > Some(200 << 20));
        let model = Canonicalizer::load(&files, Settings::default()).unwrap();
        for row in rows {
            let prompt = model.canonicalize_with(&row["request"].to_string(), as_is_at(NOW)).ok();
            let ids = row.get("input_ids_tokenizer_json").unwrap_or(&row["input_ids"]);
            assert_eq!(
                &json!(prompt.as_ref().map(|prompt| &prompt.token_ids)),
                ids,
                "{}",
                row["id"]
            );
            assert_eq!(
                json!(prompt.and_then(|prompt| prompt.exif_alternative)),
                row["input_ids_pil"]
            );
        }
    }
}
