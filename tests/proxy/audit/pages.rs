//! The pages at `/ui`, and who sees users' text on them.

use base64::prelude::{BASE64_STANDARD, Engine};
use plumbline_test_support::*;
use serde_json::json;

const MARKUP: &str = "</pre></textarea><script>document.title='run'</script><img src=x> ```";

/// With one rescued loop, and markup wherever a client or a backend can put it. Gives that page's path.
fn with_an_incident(settings: &str) -> (Proxy, String, [RunningBackend; 2]) {
    let (a, b) =
        (scripted_backend(looping()), scripted_backend(Script::of(format!("{STORY} {MARKUP}"))));
    let proxy = Proxy::in_front_of(
        &[&a, &b],
        &format!("{NO_ADMISSION}incidents.keep_requests = true\n{settings}"),
    );
    proxy.chat_with(&[("x-request-id", MARKUP)], streamed(json!({"user": MARKUP})));
    let path = format!("/ui/incidents/{}", proxy.incidents(1)[0]["id"].as_str().unwrap());
    (proxy, path, [a, b])
}

fn get(proxy: &Proxy, path: &str, headers: &[(&str, &str)]) -> Reply {
    send("GET", &format!("{}{path}", proxy.admin), headers, "").finish()
}

fn bug_report(page: &str) -> &str {
    page.split_once("<textarea").unwrap().1
}

#[test]
fn an_incident_shows_its_marks_and_its_report_quotes_text_only_if_asked() {
    let (proxy, path, _servers) = with_an_incident("");
    let page = proxy.admin(&path).text();
    let (onset, held, seam) =
        (page.find(">onset</span>"), page.find(">held</span>"), page.find(">seam</span>"));
    assert!(onset.is_some() && held.is_some() && onset.max(held) < seam, "{page}");
    assert!(bug_report(&page).contains("Engine: vllm") && !bug_report(&page).contains("keeper"));
    assert!(!bug_report(&page).contains("script"));
    let quoting = proxy.admin(&format!("{path}?quote")).text();
    assert!(bug_report(&quoting).contains(QUESTION) && bug_report(&quoting).contains("````\n{"));
}

#[test]
fn every_page_only_reads_and_keeps_markup_as_text() {
    let (proxy, path, _servers) = with_an_incident("");
    let reflected = "/ui/incidents?backend=%22%3E%3Cscript%3E&since=%3Cimg%3E";
    let quoting = format!("{path}?quote");
    for (path, status) in [
        ("/ui", 200),
        ("/ui/", 200),
        ("/ui/incidents", 200),
        (&quoting, 200),
        (reflected, 400),
        ("/ui/incidents/%3Cimg%3E", 404),
    ] {
        let reply = proxy.admin(path);
        assert_eq!(reply.status, status, "{path}");
        assert!(!reply.text().contains("<script") && !reply.text().contains("<img"), "{path}");
        assert!(reply.header("content-security-policy").unwrap().starts_with("default-src 'none'"));
        assert_eq!(send("POST", &format!("{}{path}", proxy.admin), &[], "").finish().status, 405);
    }
}

#[test]
fn text_is_shown_only_to_whoever_may_give_orders() {
    let basic = |pair: &str| format!("Basic {}", BASE64_STANDARD.encode(pair));
    let (right, wrong) = (basic("any:t:1"), basic("t:1"));
    let open: &[(&[_], _)] = &[
        (&[], true),
        (&[("sec-fetch-site", "none")], true),
        (&[("sec-fetch-site", "cross-site")], false),
        (&[("origin", "http://elsewhere.example")], false),
        (&[("host", "rebound.example")], false),
    ];
    let guarded: &[(&[_], _)] = &[
        (&[], false),
        (&[("authorization", "Bearer t:1")], true),
        (&[("authorization", &*right)], true),
        (&[("authorization", &*wrong)], false),
        (&[("authorization", &*right), ("sec-fetch-site", "same-site")], false),
    ];
    for (settings, table) in [("", open), ("admin_token = 't:1'", guarded)] {
        let (proxy, page, _servers) = with_an_incident(settings);
        for (headers, is_shown) in table {
            for path in [&format!("{page}?quote"), page.trim_start_matches("/ui")] {
                let reply = get(&proxy, path, headers);
                assert_eq!(
                    (reply.status, reply.text().contains("keeper")),
                    (200, *is_shown),
                    "{path} {headers:?}"
                );
            }
        }
        let challenge = proxy.admin(&format!("{page}?sign_in"));
        assert_eq!(challenge.header("www-authenticate").is_some(), !settings.is_empty());
        let order = send(
            "POST",
            &format!("{}/backends/a/drain", proxy.admin),
            &[("authorization", &right)],
            "",
        );
        assert_eq!(order.status() == 401, !settings.is_empty());
    }
}

#[test]
fn the_fleet_shows_verdicts_rates_the_rollout_and_a_refused_reload() {
    let (a, b, c) = (scripted_backend(looping()), healthy_backend(), healthy_backend());
    let settings = format!("{NO_ADMISSION}admin_token = 't'\nrollout.steps = [0.000001]");
    let proxy = Proxy::with_entries(&[(&a, ""), (&b, FALLBACK), (&c, CANARY)], &settings);
    proxy.chat(streamed(json!({})));
    proxy.incidents(1);
    let good = proxy.config();
    proxy.reload(&format!("misspelt = 1\n{good}"));
    let page = proxy.admin("/ui").text();
    for part in [
        ">unverified<",
        "What protects it",
        "100.0% <small>1 of 1",
        "The rollout of c",
        "A reload was refused",
    ] {
        assert!(page.contains(part), "{part} in {page}");
    }
    assert!(
        !page.contains("misspelt")
            && get(&proxy, "/ui", &[("authorization", "Bearer t")]).text().contains("misspelt")
    );
    proxy.reload(&good);
    assert!(!proxy.admin("/ui").text().contains("A reload was refused"));
}

#[test]
#[ignore = "needs Chromium"]
fn browser_signs_in_shows_an_incident_and_makes_no_element_of_users_text() {
    let (proxy, path, _servers) = with_an_incident("admin_token = 't'");
    assert!(!dom_in_browser(&format!("{}{path}", proxy.admin)).contains("keeper"));
    let signed_in = proxy.admin.replace("://", "://operator:t@");
    for (path, part) in [
        ("/ui", "What protects it"),
        ("/ui/incidents", "1 move"),
        (&format!("{path}?sign_in&quote"), "lamp burned"),
    ] {
        let dom = dom_in_browser(&format!("{signed_in}{path}"));
        assert!(dom.contains(part) && dom.contains("· Plumbline</title>"), "{dom}");
        assert!(!dom.contains("<script") && !dom.contains("<img"), "{dom}");
    }
}
