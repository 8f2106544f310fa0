//! Rendering as transformers does it.

use serde_json::{Value, json};

use crate::model::{CHATML, Model, ask, assert_fails, text};

#[test]
fn numbers_keep_their_python_spelling() {
    let model =
        Model::with_template("{{ messages[0].tool_calls[0].function.arguments|tojson }}").load();
    let arguments = r#"{"z":1.0,"a":1E5,"b":-0,"c":1e999,"d":NaN,"e":1234567890123456789012345678901234567890123,"z":0.10}"#;
    let call = json!({"function": {"name": "f", "arguments": arguments}});
    let request = json!({"messages": [{"role": "assistant", "tool_calls": [call]}]});
    assert_eq!(
        model.canonicalize(&request.to_string()).unwrap().text,
        r#"{"z": 0.1, "a": 100000.0, "b": 0, "c": Infinity, "d": NaN, "e": 1234567890123456789012345678901234567890123}"#
    );
}

#[test]
fn continuing_cuts_the_prompt_after_the_last_text() {
    let request = |content: Value| json!({"messages": [{"role": "assistant", "content": content}], "continue_final_message": true});
    let chatml = Model::with_template(CHATML);
    assert_eq!(chatml.text(&request("It is ".into())), "<|im_start|>assistant\nIt is ");
    assert_eq!(chatml.text(&request(json!([text("a"), text("b")]))), "<|im_start|>assistant\na\nb");
    let trimming = Model::with_template("[{{ messages[0].content|trim }}]");
    assert_eq!(trimming.text(&request("It is ".into())), "[It is");
    assert_fails(Model::with_template("content").prompt(&request("a".into())), "to continue");
}

#[test]
fn a_refusal_has_the_templates_message_and_line() {
    let model =
        Model::with_template("a\n{% if true %}\n{{ raise_exception('No thanks') }}{% endif %}");
    assert_fails(model.prompt(&ask("a")), "chat template: No thanks (line 3)");
}

#[test]
fn a_malformed_request_names_its_fault() {
    let model = Model::with_template(CHATML).load();
    let with =
        |field: &str| format!(r#"{{"messages": [{{"role": "user", "content": "a"}}], {field}}}"#);
    for (request, naming) in [
        (String::new(), "not valid JSON at byte 0"),
        (r#"{"messages": [1,]}"#.into(), "not valid JSON at byte 16"),
        (with(r#""n": 01"#), "not valid JSON"),
        (with(r#""user": "\ud800""#), "not a valid JSON string"),
        ("[]".into(), "not a JSON object"),
        (r#"{"messages": []}"#.into(), "`messages`"),
        (r#"{"messages": ["a"]}"#.into(), "a message must be an object"),
        (ask(json!([{"type": "file"}])).to_string(), "unknown type"),
        (with(r#""tools": {}"#), "`tools`"),
        (with(r#""add_generation_prompt": "no""#), "true or false"),
        (with(r#""add_generation_prompt": true, "continue_final_message": true"#), "excludes"),
        (with(r#""chat_template": "x""#), "`chat_template`"),
        (with(r#""truncate_prompt_tokens": 9"#), "`truncate_prompt_tokens`"),
    ] {
        assert_fails(model.canonicalize(&request), naming);
    }
}
