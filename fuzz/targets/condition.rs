//! A rule's condition, against the `cel` crate working on it as it was written.
#![no_main]

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use cel::{Context, Env, ExecutionError, Value};
use http::{HeaderMap, HeaderName, HeaderValue};
use plumbline_config::{Config, RequestFacts};

const HEADERS: [(&str, &str); 2] = [("x-team", "ocr"), ("priority", "7")];

static CEL: LazyLock<Arc<Env>> = LazyLock::new(|| Arc::new(Env::stdlib()));

fn plain_cel(source: &str) -> Result<Value, ExecutionError> {
    let mut context = Context::with_env(Arc::clone(&CEL));
    context.add_variable_from_value("model", "org/m");
    context.add_variable_from_value("route", "/v1");
    context.add_variable_from_value("headers", HashMap::from(HEADERS));
    context.add_variable_from_value("stream", true);
    context.add_variable_from_value("images", 2);
    context.add_variable_from_value("tools", 0);
    context.add_variable_from_value("temperature", 0.5);
    context.add_variable_from_value("prompt_bytes", 100);
    CEL.compile(source).expect("we accepted what isn't CEL").execute(&context)
}

libfuzzer_sys::fuzz_target!(|source: &str| {
    let when = serde_json::Value::from(source);
    let text = format!("[[backends]]\nurl = 'http://h'\n[[rules]]\nwhen = {when}");
    let Ok(config) = Config::parse(&text, Path::new("f.toml"), true) else { return };
    if config.validate().is_err() {
        return;
    }
    let headers = HEADERS
        .map(|(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value)));
    let request = RequestFacts {
        model: "org/m",
        route: "/v1",
        headers: Some(&HeaderMap::from_iter(headers)),
        client: "",
        stream: true,
        images: 2,
        tools: 0,
        temperature: 0.5,
        prompt_bytes: 100,
    };
    let is_met = config.plan(&request).rules == [0];
    match plain_cel(source) {
        Ok(value) => assert_eq!(value, Value::Bool(is_met)),
        Err(ExecutionError::NoSuchKey(_)) if !source.contains("temperature") => assert!(!is_met),
        Err(ExecutionError::UndeclaredReference(name)) => panic!("we accepted `{name}`"),
        // Plain CEL can't add an integer to a decimal.
        Err(_) => {}
    }
});
