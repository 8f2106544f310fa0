//! Where a request may go when its body can't be read.

use http::{HeaderMap, HeaderName};
use plumbline_config::{Config, Plan, RequestFacts};

use crate::{BACKEND, load};

const ROUTE: &str = "/v1/embeddings";

/// Backends `a`, `b` and `c`, and for each rule a condition and the backends that it allows.
fn config(rules: &[(&str, &str)]) -> Config {
    let mut text = ["a", "b", "c"].map(|name| format!("{BACKEND}name = '{name}'\n")).concat();
    for (when, backends) in rules {
        let backends = Vec::from_iter(backends.chars().map(String::from));
        text += &format!("[[rules]]\nwhen = '''{when} '''\nbackends = {backends:?}\n");
    }
    load(&text).unwrap_or_else(|report| panic!("{report}"))
}

fn headers(tenant: Option<&str>) -> HeaderMap {
    let header = |tenant: &str| (HeaderName::from_static("tenant"), tenant.parse().unwrap());
    tenant.map(header).into_iter().collect()
}

fn allowed(plan: &Plan) -> String {
    ["a", "b", "c"].into_iter().filter(|name| plan.allows(name)).collect()
}

/// Each with whether it applies to the tenant `x`, to the tenant `y`, and without the header.
const CONDITIONS: &[(&str, [bool; 3])] = &[
    ("model == 'm'", [true; 3]),
    ("model != 'm'", [true; 3]),
    ("stream", [true; 3]),
    ("images > 0 && tools > 0 && temperature < 0.5 && prompt_bytes > 9", [true; 3]),
    ("model.matches('^m') && model in ['m']", [true; 3]),
    ("headers.tenant == 'x'", [true, false, false]),
    ("route == '/v1/embeddings' && model == 'm'", [true; 3]),
    ("route == '/v1/messages' && model == 'm'", [false; 3]),
    ("headers['tenant'] == 'x' && model == 'm'", [true, false, false]),
    ("model == 'm' && headers['tenant'] == 'x'", [true, false, false]),
    ("headers.tenant != 'x' && stream", [false, true, false]),
    ("headers.tenant == 'x' || model == 'm'", [true; 3]),
    ("!(headers.tenant == 'x' || model == 'm')", [false, true, false]),
    ("!(headers.tenant == 'x' && model == 'm')", [true; 3]),
    ("!has(headers.tenant) && stream", [false, false, true]),
    ("model == headers.tenant", [true, true, false]),
    ("model.startsWith(headers.tenant + '/')", [true, true, false]),
    ("model in [model + 'a', headers.tenant]", [true, true, false]),
    ("images > int(headers.tenant)", [false; 3]),
    ("headers[model] == 'x'", [true; 3]),
    ("headers.tenant == 'x' ? stream : false", [true, false, false]),
    ("stream ? headers.tenant == 'x' : false", [true, false, false]),
    ("(headers.tenant == 'x' ? images : 0) > 0", [true, false, false]),
    ("['x', 'z'].exists(t, headers.tenant == t && model == 'm')", [true, false, false]),
    ("['x', 'z'].exists(t, model == 'm' && headers.tenant == t)", [true, false, false]),
    ("['x', 'z'].exists_one(t, stream && headers.tenant == t)", [true, false, false]),
    ("['y', 'z'].all(t, stream && headers.tenant != t)", [true, false, false]),
    ("headers.exists(name, stream && headers[name] == 'x')", [true, false, false]),
    ("[model].exists(name, name == 'm')", [true; 3]),
    ("['x'].exists(model, headers.tenant == model)", [true, false, false]),
];
const TENANTS: [Option<&str>; 3] = [Some("x"), Some("y"), None];

#[test]
fn a_confining_rule_applies_if_some_body_could_meet_it() {
    for (when, applies) in CONDITIONS {
        let config = config(&[(when, "a")]);
        for (tenant, &applies) in TENANTS.into_iter().zip(applies) {
            let headers = headers(tenant);
            let plan = config.plan_unread(ROUTE, &headers);
            assert_eq!(allowed(&plan), if applies { "a" } else { "abc" }, "{when} for {tenant:?}");
            assert_eq!(config.plan_unread(ROUTE, &headers).rules == [0], applies);
        }
    }
}

#[test]
fn only_a_rule_that_is_certain_replaces_the_backends_of_another() {
    let (certain, uncertain) = ("headers.tenant == 'x'", "model == 'm'");
    for (rules, expected) in [
        ([(certain, "ab"), (uncertain, "bc")], "b"),
        ([(certain, "a"), (uncertain, "b")], ""),
        ([(uncertain, "ab"), ("stream", "bc")], "b"),
        ([(uncertain, "a"), (certain, "bc")], "bc"),
        ([(certain, "a"), ("stream || headers.tenant == 'x'", "b")], "b"),
        ([(certain, "a"), ("stream || headers.absent == 'x'", "b")], ""),
        ([(certain, "a"), ("stream && headers.tenant == 'y'", "b")], "a"),
    ] {
        let plan = config(&rules).plan_unread(ROUTE, &headers(Some("x")));
        assert_eq!(allowed(&plan), expected, "{rules:?}");
    }
}

#[test]
fn hiding_a_body_never_opens_a_backend() {
    let busy = RequestFacts { images: 2, tools: 1, prompt_bytes: 10, ..Default::default() };
    let bodies = ["", "m", "x", "x/m", "tenant"].into_iter().flat_map(|model| {
        [false, true].into_iter().flat_map(move |stream| {
            [RequestFacts::default(), busy].map(|it| RequestFacts { model, stream, ..it })
        })
    });
    let bodies = Vec::from_iter(bodies);
    let negated = CONDITIONS.iter().map(|(when, _)| format!("!({when})"));
    for when in CONDITIONS.iter().map(|(when, _)| (*when).to_owned()).chain(negated) {
        let config = config(&[("true", "ab"), (&when, "bc")]);
        for headers in TENANTS.map(headers) {
            let unread = allowed(&config.plan_unread(ROUTE, &headers));
            for body in &bodies {
                let plan =
                    config.plan(&RequestFacts { route: ROUTE, headers: Some(&headers), ..*body });
                assert!(allowed(&plan).contains(&unread), "{when}: {headers:?} {body:?}");
            }
        }
    }
}

#[test]
fn other_rules_apply_only_if_they_are_certain() {
    let text = format!(
        "{BACKEND}name = 'a'
        [[rules]]
        when = 'stream'
        canonicalize.log_text = true
        [[rules]]
        when = 'has(headers.tenant)'
        shadow.max_answer_tokens = 7
        [[rules]]
        when = 'stream && has(headers.tenant)'
        backends = ['a']
        shadow.sample = 0"
    );
    let (config, headers) = (load(&text).unwrap(), headers(Some("x")));
    let plan = config.plan_unread(ROUTE, &headers);
    assert_eq!((plan.log_text, plan.max_answer_tokens, plan.sample), (false, 7, 0.0));
    assert_eq!(config.plan_unread(ROUTE, &headers).rules, [1, 2]);
}

#[test]
fn the_body_is_needed_only_if_a_confining_rule_names_it() {
    assert!(!config(&[]).confines_by_body());
    assert!(!config(&[("route == '/' && headers.all(h, h == 'model')", "a")]).confines_by_body());
    for when in
        ["model == ''", "stream", "images > 0", "tools > 0", "temperature > 0"].into_iter().chain([
            "prompt_bytes > 0",
            "['a'].exists(p, model.matches('a') && p == route)",
            "[model].all(m, m == '')",
        ])
    {
        assert!(config(&[("true", "a"), (when, "a")]).confines_by_body(), "{when}");
    }
    let sampling = format!("{BACKEND}[[rules]]\nwhen = 'stream'\nshadow.sample = 1");
    assert!(!load(&sampling).unwrap().confines_by_body());
}
