//! What conditions mean, and what rules set.

use http::{HeaderMap, HeaderName};
use plumbline_config::{Config, RequestFacts};
use serde_json::json;

use crate::{BACKEND, load, mistakes};

fn file(condition: &str) -> String {
    format!("{BACKEND}[[rules]]\nwhen = '''{condition} '''")
}

fn holds(condition: &str, headers: &[(&'static str, &[u8])]) -> bool {
    let headers = headers
        .iter()
        .map(|(name, value)| (HeaderName::from_static(name), (*value).try_into().unwrap()));
    let headers = HeaderMap::from_iter(headers);
    let request = RequestFacts {
        client: "",
        model: "org/model-8b",
        route: "/v1/chat/completions",
        headers: Some(&headers),
        stream: true,
        images: 2,
        tools: 0,
        temperature: 0.0,
        prompt_bytes: 1000,
    };
    let config = load(&file(condition)).unwrap_or_else(|report| panic!("{report}"));
    config.plan(&request).rules == [0]
}

#[test]
fn conditions_see_the_request() {
    let headers: [(_, &[u8]); 2] = [("x-team", b"ocr"), ("priority", b"7")];
    for condition in [
        "model.startsWith('org/') && model.endsWith('8b') && route.contains('chat')",
        "model.matches('^org/.*-[0-9]+b$') && !matches(model, '^model')",
        "stream && images == 2 && tools < 1 && prompt_bytes / 4 >= 250 && images % 2 == 0",
        "temperature == 0 && temperature < 1 && temperature in [0, 0.5] && 0 in [temperature]",
        "temperature * 2 + 1 == 1 && images * 0.25 == 0.5 && images > 1.5 && images in [2.0]",
        "(stream ? 1 : 0.5) + temperature == 1 && -images < 0",
        "headers['x-team'] in ['ocr', 'asr'] && headers.priority == '7' && has(headers.priority)",
        "int(headers['priority']) > 3 && double(headers.priority) == 7 && string(images) == '2'",
        "size(headers) == 2 && headers['x-' + 'team'].size() == 3 && !(model in headers)",
        "headers.exists(name, name.startsWith('x-') && headers[name].matches('oc'))",
        "['a', 'org'].exists_one(p, model.startsWith(p)) && [1, 2].all(n, images >= n)",
        "!(model in []) && ['a', model][1] == model",
    ] {
        assert!(holds(condition, &headers), "{condition}");
        assert!(!holds(&format!("!({condition})"), &headers), "{condition}");
    }
}

#[test]
fn a_missing_header_meets_no_comparison() {
    for (condition, expected) in [
        ("headers['x-team'] == 'ocr'", false),
        ("headers['x-team'] != 'ocr'", false),
        ("!(headers['x-team'] == 'ocr')", false),
        ("!(headers['x-team'] in ['ocr'])", false),
        ("!headers.team.matches('ocr')", false),
        ("headers[model] != 'ocr'", false),
        ("headers['x-team'] == 'ocr' || stream", true),
        ("stream || headers['x-team'] == 'ocr'", true),
        ("!(headers['x-team'] == 'ocr' && !stream)", true),
        ("!('x-team' in headers) || headers['x-team'] != 'ocr'", true),
        ("!has(headers.team)", true),
        ("images / tools > 0", false),
    ] {
        assert_eq!(holds(condition, &[]), expected, "{condition}");
    }
    assert!(!holds("int(headers.priority) > 0", &[("priority", b"high")]));
}

#[test]
fn headers_may_repeat_and_hold_any_bytes() {
    let twice: [(_, &[u8]); 2] = [("team", b"a"), ("team", b"b")];
    assert!(holds("headers.team == 'a, b' && headers.all(h, headers[h] == 'a, b')", &twice));
    assert!(holds("headers.team.startsWith('caf')", &[("team", b"caf\xE9")]));
    let long = [b'a'; 5000];
    assert!(holds("size(headers.team) == 8192", &[("team", &long[..]); 3]));
}

#[test]
fn a_condition_that_could_never_work_is_refused() {
    let nested = format!("{}true{}", "(".repeat(5000), ")".repeat(5000));
    for (condition, words) in [
        ("images >", "it ends too soon"),
        ("images = 1", "compare with `==`"),
        ("stream and images > 0", "write `&&`"),
        ("not stream", "write `!(...)`"),
        ("images", "must be true or false"),
        ("images && stream", "compare it"),
        ("stream == True", "did you mean `true`?"),
        ("max_tokens > 9", "unknown variable `max_tokens`"),
        ("model == llama", "text needs quotes"),
        ("false && header['x'] == 'y'", "did you mean `headers`?"),
        ("headers['x'] == 'y' && model.startswith('a')", "did you mean `startsWith`?"),
        ("startsWith(model, 'a')", "write `text.startsWith("),
        ("headers['X-Team'] == 'ocr'", "write `x-team`"),
        ("'X-Team' in headers", "write `x-team`"),
        ("has(headers.Team)", "write `team`"),
        ("headers.x-team == 'ocr'", "goes in brackets"),
        ("headers['x-priority'] > 3", "`>` can't take text and a whole number"),
        ("headers['x'] == null", "in headers`"),
        ("stream == 'true'", "has no quotes"),
        ("'llama' in model", "contains"),
        ("size(images) > 0", "counts already"),
        ("model.name == 'a'", "text has no `name`"),
        ("model in ['a', 1]", "only text"),
        ("model.matches('(')", "unclosed group"),
        ("model.matches('(a{999}){999}')", "size limit"),
        ("model.matches(headers.p)", "written out"),
        ("size([model].map(m, m + m)) > 0", "can't use `map`"),
        ("headers.all(a, headers.all(b, a == b))", "10000 steps"),
        (&nested, "24 levels"),
        (&format!("1{} > 0", "+1".repeat(8000)), "24 levels"),
        (&format!("model{} == 1", ".a".repeat(8000)), "24 levels"),
        (&"stream || ".repeat(2000), "16 KiB"),
    ] {
        let found = mistakes(&file(condition));
        assert!(matches!(&found[..], [(4, block)] if block.contains(words)), "{words}: {found:?}");
    }
    assert_eq!(mistakes(&file("imags > 0 && headers['A'] == '' && modl == ''")).len(), 3);
}

#[test]
fn a_condition_has_room_for_hundreds_of_tenants() {
    let names = Vec::from_iter((0..500).map(|number| format!("'tenant-{number}'")));
    assert!(holds(&format!("headers.t in [{}]", names.join(", ")), &[("t", b"tenant-499")]));
    let each = Vec::from_iter(names.iter().map(|name| format!("headers.t == {name}")));
    assert!(holds(&each.join(" || "), &[("t", b"tenant-499")]));
}

#[test]
fn a_rule_sets_each_of_its_keys_and_later_ones_win() {
    let text = format!(
        "{BACKEND}name = 'a'\n{BACKEND}name = 'b'
        [[rules]]
        when = 'images > 0'
        backends = ['a']
        guard = {{ on_loop = 'stop', max_hold = '1s', nudge = false, stream_upstream = true }}
        canonicalize = {{ mode = 'off', log_text = true }}
        shadow = {{ sample = 0.5, max_answer_tokens = 7 }}
        [[rules]]
        when = 'images > 1'
        guard = {{ first_token_timeout = '3s', stall_timeout = '4s', max_call_hold = '5s', checks.empty = 'off' }}
        incidents.keep_requests = true
        shadow.sample = 1"
    );
    let config = load(&text).unwrap();
    let plan = |images| config.plan(&RequestFacts { images, ..Default::default() });
    assert_eq!([0, 1, 2].map(|images| plan(images).sample), [0.01, 0.5, 1.0]);
    assert_eq!([0, 1, 2].map(|images| plan(images).allows("b")), [true, false, false]);
    let expected = json!({
        "backends": ["a"],
        "mode": "guard",
        "incidents": { "keep_requests": true },
        "guard": {
            "on_loop": "stop", "max_hold": "1s", "nudge": false, "max_call_hold": "5s",
            "checks": {
                "tool_call": "retry", "lost_call": "retry", "repeated_calls": "retry", "markup": "retry",
                "format": "retry", "empty": "off", "gibberish": "retry",
            },
            "stream_upstream": true,
            "first_token_timeout": "3s", "stall_timeout": "4s",
        },
        "canonicalize": { "mode": "off", "log_text": true },
        "shadow": { "sample": 1.0, "max_answer_tokens": 7 },
    });
    assert_eq!(json!(plan(2)), expected);

    // A key that is added to rules has to be added above.
    let rule = &Config::json_schema()["properties"]["rules"]["items"]["properties"];
    for section in ["guard", "canonicalize", "shadow", "incidents"] {
        let names =
            |table: &serde_json::Value| Vec::from_iter(table.as_object().unwrap().keys().cloned());
        assert_eq!(names(&rule[section]["properties"]), names(&expected[section]));
    }
}
