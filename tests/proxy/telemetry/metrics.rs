//! Which series there are: all from the start, none by a client's doing, none of a removed backend.

use std::collections::BTreeSet;

use serde_json::json;

use super::rig::{moody, troubles};
use crate::support::*;

fn series(proxy: &Proxy) -> BTreeSet<String> {
    let page = proxy.admin("/metrics").text();
    let samples = page.lines().filter(|line| !line.starts_with('#'));
    samples.map(|line| line.rsplit_once(' ').unwrap().0.to_owned()).collect()
}

#[test]
fn every_series_is_there_from_the_start_and_no_client_adds_one() {
    let (model, a, b) = (Model::chatml(), moody().start(), StandIn::new(Llamacpp).start());
    for mode in ["guard", "observe", "bypass"] {
        let proxy = Proxy::before(&[&a, &b], &format!("mode = '{mode}'\n{}", model.config()));
        let at_start = series(&proxy);
        let headers =
            [("x-request-id", "mine"), ("user-agent", "mine"), ("x-plumbline-rescue", "mine")];
        // The other modes pass a cut on, and then a client may get no response at all.
        for request in
            troubles("mine").into_iter().filter(|it| mode == "guard" || it["user"] != "cut")
        {
            proxy.chat_with(&headers[..2], request);
        }
        for method in ["GET", "POST", "PATCH"] {
            for path in [
                "/mine",
                "/v1/mine",
                "/v1/models/mine",
                "/v1/chat/completions?mine",
                "/v1/messages",
            ] {
                proxy.send(
                    method,
                    path,
                    &headers[..2],
                    if method == "GET" { "" } else { "{\"mine\":" },
                );
                proxy.send(method, path, &headers, "");
            }
        }
        proxy.admin("/mine");

        let at_end = series(&proxy);
        let (failovers, others): (Vec<_>, Vec<_>) =
            at_end.difference(&at_start).partition(|series| series.contains("failovers_total"));
        assert!(others.is_empty(), "{others:?}");
        assert!(failovers.iter().all(|series| !series.contains("mine")), "{failovers:?}");
        assert_eq!(failovers.is_empty(), mode != "guard");
    }
}

#[test]
fn a_reload_adds_and_removes_a_backends_series_and_keeps_the_others_counts() {
    let stalling = StandIn::new(Vllm).says(Script::of(STORY).fails_after(3, Fault::Stall)).start();
    let other = StandIn::new(Vllm).start();
    let entry = |name: &str, server: &Running, role: &str| {
        format!("[[backends]]\nname = '{name}'\nurl = '{}'\nrole = '{role}'\n", server.url())
    };
    let of = |proxy: &Proxy, name: &str| -> Vec<String> {
        let label = format!("\"{name}\"");
        let own = series(proxy).into_iter().filter(|series| series.contains(&label));
        own.map(|series| series.replace(&label, "")).collect()
    };
    let (old, new) = (entry("old", &stalling, "serve"), entry("new", &other, "serve"));
    let proxy = Proxy::start(&old, &[]);
    wait_until("it is probed", || proxy.states() == ["healthy"]);
    let (olds, mut open) = (of(&proxy, "old"), proxy.begin(streamed(json!({}))));
    open.until("keeper");

    proxy.reload(&new);
    wait_until("it is probed", || proxy.states() == ["healthy"]);
    assert_eq!((of(&proxy, "new"), of(&proxy, "old")), (olds, vec![]));
    stalling.go_on();
    assert_eq!(open.finish().stream().content(), STORY);
    assert!(of(&proxy, "old").is_empty());

    proxy.chat(whole(json!({})));
    proxy.reload(&(old + &entry("new", &other, "fallback")));
    wait_until("they are probed", || proxy.states() == ["healthy"; 2]);
    proxy.chat(whole(json!({})));
    for name in ["backend=old", "backend=new"] {
        proxy.expect("answers_total", &[name], 1);
        proxy.expect("backend_info", &[name], 1);
    }
}

#[test]
fn a_backend_that_is_wrong_from_the_start_shows_as_wrong_even_when_only_observed() {
    let garbage = Script::looping("", "!");
    let a = StandIn::new(Vllm).with(|a| a.directs_all = true).says(garbage).start();
    let b = StandIn::new(Vllm).start();
    for (mode, state) in [("guard", "state=ejected"), ("observe", "state=healthy")] {
        let proxy = Proxy::before(&[&a, &b], &format!("mode = '{mode}'"));
        proxy.expect("backend_verdict", &["backend=a", "verdict=wrong"], 1);
        proxy.expect("backend_verdict", &["backend=b", "verdict=unverified"], 1);
        proxy.expect("backend_state", &["backend=a", state], 1);
        proxy.expect("config_info", &[&format!("mode={mode}")], 1);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn the_processes_figures_are_the_kernels() {
    let a = StandIn::new(Vllm).says(Script::of(STORY).fails_after(3, Fault::Stall)).start();
    let proxy = Proxy::before(&[&a], "");
    let mut open: Vec<Live> = (0..20).map(|_| proxy.begin(streamed(json!({})))).collect();
    open.iter_mut().for_each(|stream| drop(stream.until("keeper")));
    proxy.expect("backend_in_flight", &[], 20);
    assert!((40..100).contains(&proxy.metric("process_open_fds", &[])));
    assert!((1 << 20..1 << 30).contains(&proxy.metric("process_resident_memory_bytes", &[])));
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap();
    assert!(proxy.metric("process_max_fds", &[]) >= limit);
}
