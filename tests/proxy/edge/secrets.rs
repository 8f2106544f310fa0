//! No key reaches the log, the metrics, `/status`, an incident or an error, however it arrives.

use std::fs::{self, File};

use rustix::process::Signal;
use serde_json::json;

use super::rig::*;
use crate::support::*;

/// Every key here has this in it.
const MARK: &str = "S3CRET";

#[test]
fn keys_appear_nowhere_even_with_every_log_on_and_requests_kept() {
    let keyed = |server: &mut StandIn| server.key = Some("backend-S3CRET");
    let a =
        StandIn::new(Vllm).with(keyed).says(Script::of(STORY).fails_after(3, Fault::Cut)).start();
    let (b, nobody) = (StandIn::new(Vllm).with(keyed).start(), StandIn::new(Vllm).down());
    let (folder, model) = (tempfile::tempdir().unwrap(), Model::chatml());
    let [file, log, state] =
        ["plumbline.toml", "log", "state"].map(|name| folder.path().join(name));
    let entry = |name, server: &Running, role| {
        format!(
            "[[backends]]\nname = '{name}'\nurl = '{}'\nrole = '{role}'\n\
             api_key = 'backend-{MARK}'\nprobe_key = 'backend-{MARK}'\n",
            server.url()
        )
    };
    let good = format!(
        "client_keys = ['client-{MARK}']\nstate_dir = {state:?}\nincidents.keep_requests = true\n\
         model.source = {:?}\nshadow.url = '{}'\nshadow.key = 'shadow-{MARK}'\n{}{}",
        model.path(),
        nobody.url(),
        entry("a", &a, "serve"),
        entry("b", &b, "fallback"),
    );
    fs::write(&file, &good).unwrap();
    let mut command = plumbline();
    command.args(["serve", "--listen=127.0.0.1:0", "--admin=127.0.0.1:0", "--config"]).arg(&file);
    command.env("PLUMBLINE_LOG", "trace").stderr(File::create(&log).unwrap());
    let process = Process(command.spawn().unwrap());
    let logged = || fs::read_to_string(&log).unwrap();
    wait_until("it listens", || logged().contains(", admin on "));
    let text = logged();
    let (url, rest) =
        text.split_once("listening on ").unwrap().1.split_once(", admin on ").unwrap();
    let admin =
        |path| send("GET", &format!("{}{path}", rest.lines().next().unwrap()), &[], "").finish();
    wait_until("it is ready", || admin("/readyz").status == 200);

    let mut shown = String::new();
    let mut ask = |http, path: &str, header: (&str, &str)| {
        let (path, body) =
            (format!("{path}?api_key=query-{MARK}"), streamed(json!({})).to_string());
        let headers = [header, ("cookie", "session=S3CRET"), ("proxy-authorization", MARK)];
        let reply = finish(Caller::plain(url, http).begin(&path, &headers, &body).unwrap());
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
        let draft = folder.path().join("draft");
        fs::write(&draft, mistake).and_then(|()| fs::rename(&draft, &file)).unwrap();
        process.signal(Signal::HUP);
        wait_until("it is refused", || {
            logged().matches("configuration is refused").count() >= refusals
        });
    }

    shown += &(logged() + &admin("/status").text() + &admin("/metrics").text());
    shown.extend(written().map(|entry| fs::read_to_string(entry.path()).unwrap()));
    let leaks: Vec<&str> = shown.lines().filter(|line| line.contains(MARK)).collect();
    assert!(leaks.is_empty(), "{leaks:#?}");
}
