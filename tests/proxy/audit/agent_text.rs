//! Scoring what agents write: tool arguments, and the free strings of JSON.
//!
//! The tiny model writes only letters, so here its "parser" takes the first for a tool's name, the
//! second for a key and the rest for the value, and its template writes them so.

use std::fs;

use plumbline_test_support::*;
use serde_json::{Map, Value, json};

const CALLS: &str = "{% for call in m.tool_calls or [] %}{{ call.function.name }}\
    {% for key, value in call.function.arguments.items() %}{{ key }}{{ value }}{% endfor %}{% endfor %}";
const WRONG: &str = "somethingelseentirely";

fn model(calls: &str) -> Reference {
    Reference::start(1.0, |folder| {
        let path = folder.path().join("tokenizer_config.json");
        let config = fs::read_to_string(&path).unwrap();
        fs::write(
            path,
            config.replace("{{ m.content }}", &format!("{{{{ m.content or '' }}}}{calls}")),
        )
        .unwrap();
    })
}

fn schema(value: &Value) -> Value {
    let letters = ('A'..='z').map(|letter| (letter.to_string(), value.clone()));
    json!({"type": "object", "properties": letters.collect::<Map<_, _>>()})
}

fn calling(server: &Reference, is_wrong: bool) -> Interceptor {
    Interceptor::editing(server, move |request, choice| {
        let text = choice["message"]["content"].as_str().unwrap().to_owned();
        if is_numbered(request) && text.len() > 2 {
            let arguments = json!({&text[1..2]: if is_wrong { WRONG } else { &text[2..] }});
            let call = json!({"name": &text[..1], "arguments": arguments.to_string()});
            choice["message"] = json!({"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": call}]});
        }
        200
    })
}

/// Gives how many of three answers match, and how many don't.
fn scored(model: &Reference, backend: &Interceptor, entry: &str, fields: &Value) -> [u64; 2] {
    let settings = "admission.enabled = false\nmode = 'observe'";
    let proxy = model.shadowing(&[&backend.url], &format!("tolerance = 0.5\n{entry}"), settings);
    (1..=3).for_each(|number| {
        assert_eq!(proxy.chat(numbered_request(number, fields.clone())).status, 200)
    });
    let count = |result| proxy.metric("shadow_checks_total", &["check=answer", result]);
    let skipped =
        || ["check=answer", "check=all"].map(|it| proxy.metric("shadow_skipped_total", &[it]));
    wait_until("all are scored", || {
        count("result=match") + count("result=mismatch") + skipped().iter().sum::<u64>() == 3
    });
    ["result=match", "result=mismatch"].map(count)
}

fn tools(value: &Value) -> Value {
    json!({"tools": [{"type": "function", "function": {"name": "any", "parameters": schema(value)}}]})
}

#[test]
fn arguments_are_scored_as_the_template_writes_them() {
    let (model, fields) = (model(CALLS), tools(&json!({"type": "string"})));
    let scored =
        |is_wrong, fields| scored(&model, &calling(&model, is_wrong), "dialect = 'openai'", fields);
    assert_eq!(scored(false, &fields), [3, 0]);
    assert_eq!(scored(true, &fields), [0, 3]);
    // A grammar may have chosen such a value.
    assert_eq!(scored(true, &tools(&json!({"type": "string", "enum": [WRONG]}))), [0, 0]);
}

#[test]
fn markup_that_the_model_would_not_have_written_accuses_nobody() {
    let model = model(&CALLS.replace("{{ key }}", "zzz{{ key }}"));
    let fields = tools(&json!({"type": "string"}));
    assert_eq!(scored(&model, &calling(&model, false), "dialect = 'openai'", &fields)[1], 0);
}

#[test]
fn where_the_template_shows_no_calls_the_backend_is_asked_for_its_tokens() {
    let (model, fields) = (model(""), tools(&json!({"type": "string"})));
    assert_eq!(scored(&model, &calling(&model, false), "", &fields), [3, 0]);
    let divergent = Reference::divergent();
    assert_eq!(scored(&model, &calling(&divergent, false), "", &fields), [0, 3]);
}

#[test]
fn under_a_grammar_only_free_strings_are_scored() {
    const OPENING: &str = "{\"n\": 12345, \"a\": \"";
    let model = model("");
    let answering = |is_wrong| {
        let url = format!("{}{CHAT}", model.url);
        Interceptor::ignoring_and_editing(&model, &["response_format"], move |request, choice| {
            if let Some(question) =
                request["messages"][0]["content"].as_str().filter(|_| is_numbered(request))
            {
                let ids = |text: String| text.into_bytes().into_iter().map(u32::from);
                let ids: Vec<_> = ids(format!("user:{question}"))
                    .chain([256])
                    .chain(ids(format!("assistant:{OPENING}")))
                    .collect();
                let rest = send(
                    "POST",
                    &url,
                    &[],
                    numbered_request(0, json!({"prompt_token_ids": ids})).to_string(),
                )
                .finish()
                .json();
                let text = if is_wrong {
                    WRONG
                } else {
                    rest["choices"][0]["message"]["content"].as_str().unwrap()
                };
                choice["message"]["content"] = json!(format!("{OPENING}{text}\"}}"));
            }
            200
        })
    };
    let format = |value| json!({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema(&value)}}});
    let free = format(json!({"type": "string"}));
    assert_eq!(scored(&model, &answering(false), "", &free), [3, 0]);
    assert_eq!(scored(&model, &answering(true), "", &free), [0, 3]);
    assert_eq!(
        scored(&model, &answering(true), "", &format(json!({"type": "string", "pattern": "s.*"}))),
        [0, 0]
    );
}
