//! Where templates, special tokens and stop ids are found.

use plumbline_canonicalizer::{Canonicalizer, ModelFiles, Settings};
use serde_json::{Value, json};

use crate::model::{CHATML, Model, ask, assert_fails};

fn with_tools() -> Value {
    let mut request = ask("a");
    request["tools"] = json!([]);
    request
}

fn template(text: &str) -> Settings {
    Settings { template: Some(text.into()), ..Settings::default() }
}

#[test]
fn template_sources_take_precedence_in_order() {
    let named = json!([{"name": "default", "template": "config"}, {"name": "tool_use", "template": "config tools"}]);
    let mut model = Model::new();
    for (file, content, plain, tools) in [
        ("tokenizer_config.json", json!({"chat_template": "one"}).to_string(), "one", "one"),
        (
            "tokenizer_config.json",
            json!({"chat_template": named}).to_string(),
            "config",
            "config tools",
        ),
        ("chat_template.jinja", "\u{feff}file\r\n".into(), "file", "file"),
        ("chat_template.json", json!({"chat_template": "legacy"}).to_string(), "legacy", "file"),
        (
            "processor_config.json",
            json!({"chat_template": "processor"}).to_string(),
            "processor",
            "file",
        ),
        (
            "additional_chat_templates/tool_use.jinja",
            "file tools".into(),
            "processor",
            "file tools",
        ),
    ] {
        model = model.with(file, content);
        assert_eq!([model.text(&ask("a")), model.text(&with_tools())], [plain, tools], "{file}");
    }
    let text = |settings| model.load_with(settings)?.canonicalize(&ask("a").to_string());
    assert_eq!(text(template("{{ 'given' }}")).unwrap().text, "given");
    assert_eq!(text(template("tool_use")).unwrap().text, "file tools");
    assert_fails(text(template("rag")), "none named \"rag\"");
}

#[test]
fn special_tokens_and_kwargs_become_variables() {
    let model = Model::with_template(
        "{{ bos_token }} {{ eos_token }} {{ image_token }} {{ boi_token }} {{ a }}{{ b }}",
    )
    .with("special_tokens_map.json", json!({"eos_token": {"content": "map"}}));
    let mut config = json!({
        "tokenizer_class": "LlamaTokenizerFast", "eos_token": "config", "image_token": "i",
        "extra_special_tokens": {"boi_token": "o"},
    });
    let model = model.with("tokenizer_config.json", &config);
    assert_eq!(model.text(&ask("a")), "<s> map i o ");

    (config["added_tokens_decoder"], config["bos_token"]) = (json!({}), Value::Null);
    let template_kwargs = json!({"a": 1, "b": 1}).as_object().unwrap().clone();
    let settings = Settings { template_kwargs, ..Settings::default() };
    let model = model.with("tokenizer_config.json", config).load_with(settings).unwrap();
    let mut request = ask("a");
    request["chat_template_kwargs"] = json!({"b": 2});
    assert_eq!(model.canonicalize(&request.to_string()).unwrap().text, " config i o 12");
}

#[test]
fn stop_ids_come_from_every_source() {
    let stops = |model: Model| {
        let model = model.load();
        model
            .stop_ids()
            .iter()
            .map(|&id| model.tokenizer().decode(&[id], false).unwrap())
            .collect::<String>()
    };
    assert_eq!(stops(Model::with_template(CHATML)), "<|im_end|>");
    let only_openers = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}";
    assert_eq!(stops(Model::with_template(only_openers)), "<|user|>");
    let model = Model::new()
        .with("generation_config.json", json!({"eos_token_id": [0, 1]}))
        .with(
            "config.json",
            r#"{"eos_token_id": 1, "text_config": {"eos_token_id": 2}, "x": -Infinity}"#,
        )
        .with("tokenizer_config.json", json!({"eos_token": "</s>"}));
    assert_eq!(stops(model), "!\"#</s>");
}

#[test]
fn a_model_without_a_usable_template_still_tokenizes() {
    for (model, naming) in
        [(Model::new(), "no chat template"), (Model::with_template("{% if"), "line 1")]
    {
        assert_eq!(model.load().tokenizer().encode("ab!").unwrap().len(), 2);
        assert_fails(model.prompt(&ask("a")), naming);
    }
    assert_fails(Model::new().load_with(template("{% if")), "line 1");
}

#[test]
fn broken_files_are_named() {
    let load = |model: Model| model.load_with(Settings::default());
    assert_fails(load(Model::new().with("config.json", "{")), "config.json of");
    assert_fails(load(Model::new().with("tokenizer.json", "{}")), "tokenizer.json of");
    let pointer = "version https://git-lfs.github.com/spec/v1";
    assert_fails(load(Model::new().with("tokenizer.json", pointer)), "git lfs pull");
    assert_fails(load(Model(tempfile::tempdir().unwrap())), "no such file");
    assert_fails(ModelFiles::open("./no/such/folder"), "no such folder");
}

#[test]
fn a_folders_files_are_read_as_saved() {
    let model = Model::new().with("a.json", "\u{feff}{\"a\": \"NaN\", \"b\": NaN}\r\n");
    let files = model.files();
    assert_eq!(files.json("a.json").unwrap(), Some(json!({"a": "NaN", "b": null})));
    assert_eq!((files.size("a.json").unwrap(), files.size("b.json").unwrap()), (Some(27), None));
    assert_fails(files.get("../a.json"), "inside the model's folder");
}

#[test]
fn everything_can_be_shared_between_threads() {
    let model = Model::with_template(CHATML);
    let (files, canonicalizer): (ModelFiles, Canonicalizer) = (model.files(), model.load());
    let work = || (files.name().len(), canonicalizer.canonicalize(&ask("ab").to_string()).unwrap());
    std::thread::scope(|scope| assert_eq!(scope.spawn(work).join().unwrap(), work()));
}
