//! Rules on clients' names, their modes, their counters, and backends that none can widen.

use plumbline_test_support::*;
use serde_json::json;

#[test]
fn no_rule_widens_a_confinement_and_a_request_left_nowhere_is_refused_by_name() {
    let (a, b) = (healthy_backend(), healthy_backend());
    let settings = "client_keys = [{ name = 'bank', key = 'k1' }, 'k2']\nrules = [\n\
        { name = 'eu', when = 'client == \"bank\"', confine_to = ['b'] },\n\
        { when = 'true', backends = ['a', 'b'] },\n\
        { name = 'big', when = 'tools > 0', backends = ['a'] }]";
    let proxy = Proxy::in_front_of(&[&a, &b], settings);
    let ask = |key, changes| proxy.chat_with(&[("x-api-key", key)], whole(changes));
    assert_eq!((ask("k1", json!({})).status, a.call_count(), b.call_count()), (200, 0, 1));
    assert_eq!((ask("k2", json!({"tools": tools(CHAT)})).status, a.call_count()), (200, 1));
    let refusal = ask("k1", json!({"tools": tools(CHAT)}));
    assert_eq!(
        (refusal.status, &refusal.json()["error"]["code"]),
        (403, &json!("no_allowed_backend"))
    );
    assert!(refusal.text().contains("`eu`, `2`, `big`"), "{}", refusal.text());

    b.set_script(cut_after(5));
    proxy.chat_with(&[("x-api-key", "k1")], streamed(json!({})));
    proxy.send("GET", "/v1/files", &[("x-api-key", "k1")], "");
    assert_eq!((a.call_count(), a.requests_to("/v1/files").len()), (1, 0));
    assert_eq!(
        ["eu", "2", "big"].map(|rule| proxy.metric("rule_hits_total", &[&format!("rule={rule}")])),
        [4, 5, 2]
    );
    assert_eq!(proxy.status()["rules"][0], json!({"number": 1, "name": "eu", "hits": 4}));
}

#[test]
fn a_rule_guards_observes_or_bypasses_some_traffic() {
    let (a, b) = (scripted_backend(looping()), healthy_backend());
    let rules = ["guard", "observe", "bypass"]
        .map(|mode| format!("{{ when = 'headers[\"x-mode\"] == \"{mode}\"', mode = '{mode}' }}"));
    for own in ["guard", "observe"] {
        let proxy = Proxy::in_front_of(
            &[&a, &b],
            &format!("{NO_ADMISSION}mode = '{own}'\nrules = [{}]", rules.join(", ")),
        );
        for (mode, is_rescued, incidents) in [
            ("guard", true, 1),
            ("bypass", false, 1),
            ("observe", false, 2),
            ("", own == "guard", 3),
        ] {
            let answer = proxy.chat_with(&[("x-mode", mode)], whole(json!({}))).whole();
            assert_eq!(answer.content() == STORY, is_rescued, "{own} {mode}");
            proxy.incidents(incidents);
        }
        assert_eq!(proxy.metric("rule_hits_total", &[]), 3);
    }
}
