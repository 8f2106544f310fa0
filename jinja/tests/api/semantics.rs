//! Rendering as Jinja2 and CPython do it.

use crate::{cases, render};

/// tests/oracle/test_render_semantics.py checks that the expected texts are transformers' own.
#[test]
fn python_and_jinja_semantics() {
    let mut wrong = Vec::new();
    for case in cases() {
        let text = render(case["template"].as_str().unwrap());
        if text.as_deref().ok() != case["text"].as_str() {
            wrong.push(format!("{case}\n  gave {text:?}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
