//! Hostile templates end in an error, on a small stack too.

use crate::{cases, render};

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
            let message = render(&template).map(drop).unwrap_err().to_string();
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
fn mangled_templates_never_panic() {
    let templates: Vec<Vec<char>> =
        cases().map(|case| case["template"].as_str().unwrap().chars().collect()).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut rendered = 0;
    for _ in 0..400 {
        let mut chars = random.choice(&templates).unwrap().clone();
        let at = random.usize(..chars.len());
        chars[at] = *random.choice(random.clone().choice(&templates).unwrap()).unwrap();
        rendered += usize::from(render(&String::from_iter(chars)).is_ok());
    }
    assert!((40..360).contains(&rendered), "{rendered}");
}
