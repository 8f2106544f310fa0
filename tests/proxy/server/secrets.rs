//! No key reaches the log, the metrics, `/status`, an incident or an error, however it arrives.

use std::fs;

use plumbline_test_support::*;
use serde_json::json;

/// Every key here has this in it.
const MARK: &str = "S3CRET";

#[test]
fn keys_appear_nowhere_even_with_every_log_on_and_requests_kept() {
    let keyed = |server: &mut MockBackend| server.key = Some("backend-S3CRET");
    let a = MockBackend::new(Vllm).with(keyed).script(cut_after(3)).start();
    let (b, nobody) = (MockBackend::new(Vllm).with(keyed).start(), MockBackend::new(Vllm).down());
    let (folder, model) = (tempfile::tempdir().unwrap(), Model::chatml());
    let state = folder.path().join("state");
    let keys = format!("api_key = 'backend-{MARK}'\nprobe_key = 'backend-{MARK}'\n");
    let good = format!(
        "client_keys = ['client-{MARK}']\nstate_dir = {state:?}\nincidents.keep_requests = true\n\
         model.source = {:?}\nshadow.url = '{}'\nshadow.key = 'shadow-{MARK}'\n{}{}",
        model.path(),
        nobody.url(),
        backend_entry("a", &a, &keys),
        backend_entry("b", &b, &(keys.clone() + FALLBACK)),
    );
    let mut proxy = Proxy::launch(&good, Launch { log_filter: "trace", ..Launch::default() });
    wait_until("it is ready", || proxy.admin("/readyz").status == 200);

    let mut shown = String::new();
    let mut ask = |http, path: &str, header: (&str, &str)| {
        let (path, body) =
            (format!("{path}?api_key=query-{MARK}"), streamed(json!({})).to_string());
        let headers = [header, ("cookie", "session=S3CRET"), ("proxy-authorization", MARK)];
        let reply =
            Reply::read(Connection::plain(&proxy.url, http).begin(&path, &headers, &body).unwrap());
        shown += &format!("{:?}{}", reply.headers, reply.text());
        reply.status
    };
    for http in Http::BOTH {
        assert_eq!(ask(http, CHAT, ("authorization", "Bearer client-S3CRET")), 200);
        assert_eq!(ask(http, CHAT, ("x-api-key", "wrong-S3CRET")), 401);
    }
    let incidents = || fs::read_dir(state.join("incidents")).into_iter().flatten().flatten();
    let written =
        || incidents().filter(|entry| entry.path().extension().is_some_and(|end| end == "json"));
    wait_until("the rescues are filed", || written().count() >= 2);
    a.crash();
    b.crash();
    for path in [CHAT, "/v1/other"] {
        assert_eq!(ask(Http::Two, path, ("x-api-key", "client-S3CRET")), 502);
    }

    for (mistake, refusals) in [
        format!("client_keys = '{MARK}'"),
        format!("client_keys = [\n  '{MARK} with a space',\n]"),
        format!("client_keys = [\n  '{MARK}'\n  '{MARK}',\n]"),
        format!("admin_token = {MARK}"),
        format!("[[backends]]\nurl = 'http://user:{MARK}@127.0.0.1:1'"),
        format!("[[backends]]\nurl = 'http://127.0.0.1:1/?token={MARK}'"),
        format!("[[backends]]\nurl = 'http://127.0.0.1:1'\napikey = '{MARK}'"),
    ]
    .into_iter()
    .zip(1..)
    {
        proxy.reload(&mistake);
        wait_until("it is refused", || {
            proxy.log().matches("configuration is refused").count() >= refusals
        });
    }

    shown += &(proxy.admin("/status").text() + &proxy.admin("/metrics").text());
    shown += &proxy.stop();
    shown.extend(written().map(|entry| fs::read_to_string(entry.path()).unwrap()));
    let leaks: Vec<&str> = shown.lines().filter(|line| line.contains(MARK)).collect();
    assert!(leaks.is_empty(), "{leaks:#?}");
}
