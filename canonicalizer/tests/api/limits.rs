//! Hostile templates and requests end in an error, on a small stack too.

use serde_json::json;

use crate::model::{CHATML, Model, ask, assert_fails};

fn on_a_small_stack(test: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().stack_size(128 << 10).spawn(test).unwrap().join().unwrap();
}

/// A template that sets `ns.v` to `first`, and then again and again to `next`.
fn growing(first: &str, next: &str, rounds: usize, end: &str) -> String {
    format!(
        "{{% set ns = namespace(v={first}) %}}{{% for i in range({rounds}) %}}\
         {{% set ns.v = {next} %}}{{% endfor %}}{end}"
    )
}

fn assert_stopped(cases: Vec<(String, &'static str)>) {
    on_a_small_stack(move || {
        for (template, naming) in cases {
            // Only the real request sets the template off, which spares the probes at loading.
            let model = Model::with_template(&format!("{{% if go %}}{template}{{% endif %}}"));
            let mut request = ask("a");
            request["chat_template_kwargs"] = json!({"go": true});
            let message = model.prompt(&request).map(|_| ()).unwrap_err().to_string();
            assert!(message.contains(naming), "{template:.200}: {message}");
        }
    });
}

#[test]
fn endless_work_is_stopped() {
    let forever = |body: &str| {
        format!(
            "{{% set big = 'a' * 9999999 %}}{{% for a in range(99999) %}}{{% for b in range(99999) %}}{body}{{% endfor %}}{{% endfor %}}"
        )
    };
    assert_stopped(vec![
        (forever(""), "too many steps"),
        (forever("{{ 'b' in big }}"), "too many steps"),
        (forever("{{ 'b'.split(big) }}"), "too many steps"),
        (growing("[]", "[ns.v, ns.v]", 90, "{{ ns.v == ns.v[:] }}"), "too many steps"),
    ]);
}

#[test]
fn huge_values_are_refused() {
    let long = [
        "{{ 'a' * 2 ** 100 }}",
        "{{ 'a'|center(2 ** 62) }}",
        "{{ '%999999999999s' % 1 }}",
        "{{ '{:999999999999}'.format(1) }}",
        "{{ [1]|tojson(indent=2 ** 40) }}",
        "{{ ('a' * 99999)|replace('a', 'b' * 99999) }}",
        "{{ range(99999)|join('a' * 99999) }}",
        "{{ ('\\n' * 99999)|indent(99999, blank=true) }}",
        "{% for i in range(99999) %}{{ 'a' * 99999 }}{% endfor %}",
    ];
    let mut cases: Vec<_> = long.map(|template| (template.to_owned(), "past 16 MiB")).into();
    cases.extend([
        (growing("'a'", "ns.v ~ ns.v", 99, ""), "past 16 MiB"),
        (growing("['a' * 9999]", "[ns.v, ns.v]", 90, "{{ ns.v|tojson }}"), "past 16 MiB"),
        (growing("[]", "ns.v + ['a' * 9999999]", 999, ""), "256 MiB of memory"),
        ("{{ [0] * 2 ** 60 }}".into(), "a list grows past"),
        ("{{ 9 ** 9999999999 }}".into(), "127 bits"),
    ]);
    assert_stopped(cases);
}

#[test]
fn deep_recursion_and_nesting_are_refused() {
    let repeated =
        |open: &str, close: &str| format!("{{{{ {}1{} }}}}", open.repeat(9999), close.repeat(9999));
    assert_stopped(vec![
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}".into(), "recurses too deeply"),
        ("{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}".into(), "recurses too deeply"),
        ("{% set ns = namespace() %}{% set ns.ns = ns %}{{ ns }}".into(), "recurses too deeply"),
        (growing("[]", "[ns.v]", 9999, ""), "nests more than"),
        (growing("{}", "{'k': ns.v.items}", 9999, ""), "nests more than"),
        (growing("0", "namespace(v=ns.v)", 99999, "{{ raise_exception('end') }}"), "end"),
        (repeated("(", ")"), "nests too deeply"),
        (repeated("not ", ""), "nests too deeply"),
        (repeated("-", ""), "nests too deeply"),
        (repeated("", "|abs"), "more than 500"),
        (repeated("", " if 1"), "more than 500"),
        ("{% if 1 %}".repeat(9999), "nests too deeply"),
        (" ".repeat(2 << 20), "longer than 1 MiB"),
    ]);
}

#[test]
fn a_hostile_request_is_refused_and_harms_no_other() {
    on_a_small_stack(|| {
        let model = Model::with_template(CHATML).load();
        assert_fails(model.canonicalize(&"[".repeat(999_999)), "nests more than 128");
        assert_fails(model.canonicalize(&format!("[{}0]", "[],".repeat(1 << 20))), "JSON values");
        assert_fails(model.canonicalize(&ask("a".repeat(5 << 20)).to_string()), "without a break");
        assert!(model.canonicalize(&ask("a").to_string()).is_ok());
    });
}

#[test]
fn a_long_chat_fits_even_if_the_template_copies_it_at_each_message() {
    let template = growing("''", "ns.v + messages[i].content", 2000, "{{ ns.v|length }}");
    let messages = vec![json!({"role": "user", "content": "a".repeat(400)}); 2000];
    assert_eq!(Model::with_template(&template).text(&json!({"messages": messages})), "800000");
}

#[test]
fn mangled_templates_never_panic() {
    let cases = include_str!("../semantics.jsonl").lines();
    let cases = cases.map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    let templates: Vec<Vec<char>> =
        cases.map(|case| case["template"].as_str().unwrap().chars().collect()).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut rendered = 0;
    for _ in 0..400 {
        let mut chars = random.choice(&templates).unwrap().clone();
        let at = random.usize(..chars.len());
        chars[at] = *random.choice(random.clone().choice(&templates).unwrap()).unwrap();
        rendered +=
            usize::from(Model::with_template(&String::from_iter(chars)).prompt(&ask("a")).is_ok());
    }
    assert!((40..360).contains(&rendered), "{rendered}");
}
