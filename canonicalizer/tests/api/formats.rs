//! Which format a checkpoint gets, what each refuses, and which other prompts count as healthy.
//! `tests/oracle` compares the prompts themselves with vLLM's.

use base64::prelude::{BASE64_STANDARD, Engine};
use plumbline_canonicalizer::FormatName::{DeepSeek, Harmony, Mistral};
use plumbline_canonicalizer::{Canonicalizer, Options, Settings};
use serde_json::{Value, json};

use crate::model::{CHATML, Model, added, ask, assert_fails, image_of, png, text, tokenizer};

fn of_type(model_type: &str) -> Model {
    Model::with_template(CHATML).with("config.json", json!({"model_type": model_type}))
}

fn gpt_oss() -> Model {
    let mut tokenizer = tokenizer();
    let first = tokenizer["model"]["vocab"].as_object().unwrap().len();
    let tokens = "<|start|> <|channel|> <|message|> <|end|> <|call|> <|return|>".split(' ');
    tokenizer["added_tokens"] = (first..).zip(tokens).map(|(id, it)| added(id, it)).collect();
    of_type("gpt_oss").with("tokenizer.json", tokenizer)
}

fn tekken(version: &str) -> Value {
    let bytes = (0..=u8::MAX).map(|byte| json!({"token_bytes": BASE64_STANDARD.encode([byte])}));
    json!({
        "config": {
            "version": version, "pattern": r"\s+|\S+",
            "default_vocab_size": 276, "default_num_special_tokens": 20,
        },
        "vocab": Vec::from_iter(bytes),
        "image": {"image_patch_size": 1, "max_image_size": 10_000},
    })
}

fn kimi(template: &str) -> Model {
    let classes = json!({"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", null]});
    Model::with_template(template).with("tokenizer_config.json", json!({"auto_map": classes}))
}

fn with_tool(mut request: Value, parameters: Value) -> Value {
    let function = json!({"name": "f", "parameters": parameters});
    request["tools"] = json!([{"type": "function", "function": function}]);
    request
}

fn with_result() -> Value {
    let call = json!({"id": "a1B2c3D4e", "function": {"name": "f", "arguments": "{}"}});
    let messages = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "a"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a1B2c3D4e", "content": "b"},
    ]);
    with_tool(json!({"messages": messages}), json!({}))
}

fn variants(model: &Canonicalizer, request: &Value, seen: &[u32]) -> Vec<String> {
    model.variants(&request.to_string(), seen).map(|prompt| prompt.text).collect()
}

#[test]
fn the_checkpoint_chooses_the_format_and_a_given_template_overrides_it() {
    let newer = json!({"model_type": "deepseek_v4", "architectures": ["DeepseekV41ForCausalLM"]});
    let with_tekken = |template| Model::with_template(template).with("tekken.json", tekken("v7"));
    for (model, format) in [
        (gpt_oss(), Some(Harmony)),
        (of_type("gpt_oss"), None),
        (of_type("deepseek_v3"), None),
        (of_type("deepseek_vl_v2"), None),
        (of_type("deepseek_v32"), Some(DeepSeek)),
        (of_type("deepseek_v4"), Some(DeepSeek)),
        (with_tekken("[INST]"), Some(Mistral)),
        (with_tekken(CHATML), None),
        (with_tekken(CHATML).with("consolidated.safetensors", ""), Some(Mistral)),
    ] {
        assert_eq!(model.load().format(), format);
        let settings = Settings { template: Some("default".into()), ..Settings::default() };
        assert_eq!(model.load_with(settings).unwrap().format(), None);
    }
    assert!(of_type("").with("config.json", newer).text(&ask("a")).contains("Effort: 75 (range"));
}

#[test]
fn an_unknown_format_is_named_and_its_template_goes_unused() {
    let own_class = json!({"auto_map": {"AutoTokenizer": ["tokenization_own.Own", null]}});
    let with_class = || of_type("llama").with("tokenizer_config.json", &own_class);
    let sentencepiece = || of_type("mistral").with("tokenizer.model.v3", "");
    for (model, naming) in [
        (of_type("kimi_k3"), "kimi_k3 has an encoder"),
        (of_type("deepseek_v5"), "deepseek_v5 has an encoder"),
        (Model::new().with("tekken.json", tekken("v16")), "version v16"),
        (sentencepiece().with("consolidated.safetensors", ""), "SentencePiece"),
        (
            with_class().with("tokenization_own.py", "def apply_chat_template("),
            "tokenization_own.py",
        ),
    ] {
        assert_fails(model.prompt(&ask("a")), naming);
        assert!(model.load().unknown_format().is_some());
    }
    for model in [sentencepiece(), with_class().with("tokenization_own.py", "def encode(")] {
        assert!(model.text(&ask("a")).starts_with("<|im_start|>user"));
    }
}

#[test]
fn a_template_is_not_rendered_without_its_variable_from_python() {
    let template = "{{ tools_ts_str or tools }}";
    let (other, request) = (Model::with_template(template), with_tool(ask("a"), json!({})));
    assert_fails(other.prompt(&request), "needs `tools_ts_str` from Python");
    assert_eq!(other.text(&ask("a")), "None");
    assert!(kimi(template).text(&request).contains("type f = (_: {}) => any;"));
}

#[test]
fn kimis_own_code_says_whether_tools_are_sorted_and_what_its_switches_default_to() {
    let template = "{{ tools[0] | first }} {{ thinking }}";
    let request = with_tool(ask("a"), json!({}));
    let newer = "def apply_chat_template(self, thinking: bool = True): deep_sort_dict(tools)";
    assert_eq!(kimi(template).with("tokenization_kimi.py", newer).text(&request), "function True");
    assert_eq!(kimi(template).with("tokenization_kimi.py", "").text(&request), "type ");
}

#[test]
fn harmony_ends_a_turn_at_an_answer_or_a_call_and_not_at_a_thought() {
    let model = gpt_oss().load();
    let stops = model.tokenizer().decode(model.stop_ids(), false).unwrap();
    assert_eq!(stops, "<|call|><|return|>");
}

#[test]
fn the_variants_are_the_servers_date_the_makers_first_form_and_the_template() {
    let (model, request) = (gpt_oss().load(), with_result());
    let then = Options { now: Some("2020-02-29T00:00:00Z".parse().unwrap()), ..Options::default() };
    let theirs = model.canonicalize_with(&request.to_string(), then).unwrap();
    assert_ne!(model.canonicalize(&request.to_string()).unwrap(), theirs);
    let [redated, original, in_system, template] =
        &variants(&model, &request, &theirs.token_ids)[..]
    else {
        panic!()
    };
    assert_eq!(*redated, theirs.text);
    let moved = "<|channel|>commentary to=assistant";
    assert_eq!(*original, theirs.text.replace(moved, " to=assistant<|channel|>commentary"));
    assert!(in_system.contains("OpenAI.\nBe brief.\nKnowledge") && !in_system.contains("# Ins"));
    assert!(template.starts_with("<|im_start|>system"));

    let [v32, v4] =
        ["deepseek_v32", "deepseek_v4"].map(|it| variants(&of_type(it).load(), &request, &[]));
    assert!(v32[0].contains("## Tools\n\nYou") && !v4[0].contains("Reasoning Effort"));
}

#[test]
fn kimis_variant_has_joined_parts_and_null_keys() {
    let template = "{% set c = messages[0].content %}\
        {{ c if c is string else c | join('', 'text') }} {{ tools[0].function | tojson }}";
    let request = with_tool(ask(json!([text("a"), text("b")])), json!({}));
    assert_eq!(kimi(template).text(&request), r#"ab {"name": "f", "parameters": {}}"#);
    assert_eq!(
        variants(&kimi(template).load(), &request, &[]),
        ["a\nb {\"description\": null, \"name\": \"f\", \"parameters\": {}}"]
    );
    assert!(variants(&Model::with_template(template).load(), &request, &[]).is_empty());
}

#[test]
fn what_servers_disagree_on_is_refused() {
    let answer = json!({"role": "assistant", "content": "b"});
    let open =
        json!({"messages": [ask("a")["messages"][0], answer], "continue_final_message": true});
    let tasked = json!({"messages": [{"role": "user", "content": "a", "task": "title"}]});
    for model in [gpt_oss(), of_type("deepseek_v32"), of_type("deepseek_v4")] {
        assert_fails(model.prompt(&open), "continues no message");
        assert_fails(model.prompt(&tasked), "servers disagree on `task`");
        assert_fails(model.prompt(&ask(json!([image_of(&png(9, 9))]))), "only its text parts");
    }
}

#[test]
fn deep_schemas_and_large_images_end_in_a_prompt_or_an_error() {
    let wide: Value = (0..80_000).map(|key| (key.to_string(), json!({"type": "string"}))).collect();
    let nest = |inner| json!({"type": "object", "properties": {"a": inner}});
    let deep = |inner| (0..59).fold(inner, |inner, _| nest(inner));
    let (small, large) = (deep(json!({})), deep(json!({"type": "object", "properties": wide})));
    assert!(
        kimi("{{ tools_ts_str }}").text(&with_tool(ask("a"), small.clone())).contains("a?: any")
    );
    assert!(gpt_oss().text(&with_tool(ask("a"), small)).contains("a?: any"));
    assert_fails(gpt_oss().prompt(&with_tool(ask("a"), large)), "past 16 MiB");

    let mistral = Model::new().with("tekken.json", tekken("v7"));
    assert_fails(mistral.prompt(&ask(json!([image_of(&png(9000, 9000))]))), "prompt exceeds");
}

#[test]
fn a_bad_vocabulary_is_refused_by_name() {
    let load = |files: &[(&str, &str)]| {
        let model = files.iter().fold(Model::new(), |model, (file, text)| model.with(file, text));
        std::fs::remove_file(model.0.path().join("tokenizer.json")).unwrap();
        model.load_with(Settings::default())
    };
    let class = |name| format!(r#"{{"tokenizer_class": "{name}"}}"#);
    let (kimi, clip, gpt2) = (class("TikTokenTokenizer"), class("CLIP"), class("GPT2Tokenizer"));
    let (config, vocab) = ("tokenizer_config.json", ("vocab.json", r#"{"a": 0}"#));
    assert_fails(load(&[(config, &kimi), ("tiktoken.model", "!! 0")]), "not base64");
    assert_fails(load(&[(config, &kimi), ("tiktoken.model", "YQ== 0")]), "some byte has no token");
    assert_fails(load(&[(config, &clip), vocab, ("merges.txt", "")]), "class CLIP needs");
    assert_fails(load(&[(config, &gpt2), vocab]), "merges.txt of");
    assert_fails(load(&[(config, &gpt2), vocab, ("merges.txt", "a b")]), "vocab.json of");
    assert_fails(load(&[("tekken.json", "{}")]), "missing field `config`");
}
