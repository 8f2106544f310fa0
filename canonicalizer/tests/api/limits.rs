//! Hostile templates and requests end in an error, on a small stack too.

use serde_json::json;

use crate::model::{CHATML, Model, ask, assert_fails};

fn on_a_small_stack(test: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().stack_size(128 << 10).spawn(test).unwrap().join().unwrap();
}

#[test]
fn an_endless_template_is_stopped() {
    // Only the real request sets the template off, which spares the probes at loading.
    let template = "{% if go %}{% for a in range(99999) %}{% for b in range(99999) %}\
                    {% endfor %}{% endfor %}{% endif %}";
    let mut request = ask("a");
    request["chat_template_kwargs"] = json!({"go": true});
    let model = Model::with_template(template).load();
    on_a_small_stack(move || {
        assert_fails(model.canonicalize(&request.to_string()), "too many steps");
    });
}

#[test]
fn a_hostile_request_is_refused_and_harms_no_other() {
    let model = Model::with_template(CHATML).load();
    on_a_small_stack(move || {
        assert_fails(model.canonicalize(&"[".repeat(999_999)), "nests more than 128");
        assert_fails(model.canonicalize(&format!("[{}0]", "[],".repeat(1 << 20))), "JSON values");
        assert_fails(model.canonicalize(&ask("a".repeat(5 << 20)).to_string()), "without a break");
        assert!(model.canonicalize(&ask("a").to_string()).is_ok());
    });
}

#[test]
fn a_long_chat_fits_even_if_the_template_copies_it_at_each_message() {
    let template = "{% set ns = namespace(v='') %}{% for i in range(2000) %}\
                    {% set ns.v = ns.v + messages[i].content %}{% endfor %}{{ ns.v|length }}";
    let messages = vec![json!({"role": "user", "content": "a".repeat(400)}); 2000];
    assert_eq!(Model::with_template(template).text(&json!({"messages": messages})), "800000");
}
