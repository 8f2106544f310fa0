//! Messages are fitted to what a template takes, and otherwise left alone.

use serde_json::{Value, json};

use crate::model::{Model, as_is_at, ask, assert_fails, image_at, text};

const STRINGS: &str = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}";
const PARTS: &str =
    "{% for m in messages %}{% for p in m.content %}{{ p.text }}|{% endfor %};{% endfor %}";

fn chat(messages: Value) -> Value {
    json!({"messages": messages})
}

fn two_parts() -> Value {
    json!([text("a"), text(""), "b"])
}

#[test]
fn parts_are_joined_only_for_the_roles_that_need_it() {
    let model = Model::with_template(
        "{% for m in messages %}{% if m.role == 'user' and m.content is not string %}\
         {{ m.content|join('|', 'text') }}{% else %}{{ m.content }}{% endif %};{% endfor %}",
    );
    let messages =
        ["system", "user", "tool"].map(|role| json!({"role": role, "content": two_parts()}));
    assert_eq!(model.text(&chat(json!(messages))), "a\nb;a||b;a\nb;");
}

#[test]
fn as_is_prints_what_transformers_would() {
    let model = Model::with_template(STRINGS).load();
    let request = chat(
        json!([{"role": "developer", "content": [text("a")]}, {"role": "user", "content": null}]),
    );
    assert_eq!(
        model
            .canonicalize_with(&request.to_string(), as_is_at("2026-01-01T00:00:00Z"))
            .unwrap()
            .text,
        "developer=[{'type': 'text', 'text': 'a'}];user=None;"
    );
    assert_eq!(model.canonicalize(&request.to_string()).unwrap().text, "system=a;user=;");
}

#[test]
fn a_string_becomes_a_part_for_a_template_that_would_lose_it() {
    let messages = json!([{"role": "user", "content": "ab"}, {"role": "assistant"}]);
    assert_eq!(Model::with_template(PARTS).text(&chat(messages)), "ab|;;");
}

#[test]
fn a_list_is_never_printed_even_where_probing_saw_no_sign_of_it() {
    let model = Model::with_template(
        "{% for m in messages %}{% if m.content is string or late %}{{ m.content }}\
         {% else %}{{ m.content[0].text }}{% endif %}{% endfor %}",
    );
    let mut request = ask(two_parts());
    request["chat_template_kwargs"] = json!({"late": true});
    assert_eq!(model.text(&request), "a\nb");
    request["messages"][0]["content"][0] = image_at("https://example.com/a.png");
    assert_fails(model.prompt(&request), "as a Python list");
}

#[test]
fn an_image_is_never_dropped() {
    let request = ask(json!([text("a"), image_at("https://example.com/a.png")]));
    assert_fails(Model::with_template(STRINGS).prompt(&request), "takes only text");
    let vision = json!({"processor_class": "Qwen2VLProcessor"});
    assert_eq!(
        Model::with_template(STRINGS).with("preprocessor_config.json", vision).text(&request),
        "user=<|vision_start|><|image_pad|><|vision_end|>\na;"
    );
}

#[test]
fn developer_merges_into_system_unless_the_template_knows_it() {
    let request = chat(json!([
        {"role": "system", "content": "a"},
        {"role": "user", "content": "u"},
        {"role": "developer", "content": two_parts()},
    ]));
    assert_eq!(Model::with_template(STRINGS).text(&request), "system=a\n\na\nb;user=u;");
    let knowing = Model::with_template(&format!("{{% set role = 'developer' %}}{STRINGS}"));
    assert_eq!(knowing.text(&request), "system=a;user=u;developer=a\nb;");
}

#[test]
fn an_echoed_answer_is_tidied() {
    let calls =
        ["", "{broken", "[1]", r#"{"a":1}"#].map(|json| json!({"function": {"arguments": json}}));
    let model = Model::with_template(
        "{% for m in messages %}{{ m|sort|join(',') }}\
         {{ m.tool_calls|map(attribute='function.arguments')|list }};{% endfor %}",
    );
    let request = chat(json!([
        {"role": "assistant", "content": "a", "tool_calls": [], "refusal": null, "reasoning": "r"},
        {"role": "assistant", "content": null, "tool_calls": calls},
    ]));
    assert_eq!(
        model.text(&request),
        "content,reasoning,reasoning_content,role[];content,role,tool_calls[{}, {}, {}, {'a': 1}];"
    );
}

#[test]
fn null_stays_where_only_null_shows_the_tool_calls() {
    let model = Model::with_template(
        "{% for m in messages %}{% if m.content is none %}{{ m.tool_calls[0].function.name }}\
         {% else %}{{ m.content }}{% endif %}{% endfor %}",
    );
    let call = json!({"function": {"name": "f", "arguments": "{}"}});
    assert_eq!(model.text(&chat(json!([{"role": "assistant", "tool_calls": [call]}]))), "f");
}

#[test]
fn reasoning_effort_reaches_the_template() {
    let model = Model::with_template("{{ reasoning_effort }} {{ enable_thinking }}");
    let mut request = ask("a");
    request["reasoning_effort"] = "none".into();
    assert_eq!(model.text(&request), "none False");
    request["chat_template_kwargs"] = json!({"enable_thinking": true});
    assert_eq!(model.text(&request), "none True");
}
