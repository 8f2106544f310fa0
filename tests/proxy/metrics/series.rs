//! Which series there are: all from the start, none by a client's doing, none of a removed backend.

use std::collections::BTreeSet;

use plumbline_test_support::*;
use serde_json::json;

fn series(proxy: &Proxy) -> BTreeSet<String> {
    let page = proxy.admin("/metrics").text();
    let samples = page.lines().filter(|line| !line.starts_with('#'));
    samples.map(|line| line.rsplit_once(' ').unwrap().0.to_owned()).collect()
}

#[test]
fn every_series_is_there_from_the_start_and_no_client_adds_one() {
    let (model, a, b) =
        (Model::chatml(), fails_on_request().start(), MockBackend::new(Llamacpp).start());
    for mode in ["guard", "observe", "bypass"] {
        let proxy = Proxy::in_front_of(&[&a, &b], &format!("mode = '{mode}'\n{}", model.config()));
        let at_start = series(&proxy);
        let headers =
            [("x-request-id", "mine"), ("user-agent", "mine"), ("x-plumbline-rescue", "mine")];
        // The other modes pass a cut on, and then a client may get no response at all.
        for request in
            failing_requests("mine").into_iter().filter(|it| mode == "guard" || it["user"] != "cut")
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
    let stalling = scripted_backend(stalling());
    let other = healthy_backend();
    let of = |proxy: &Proxy, name: &str| -> Vec<String> {
        let label = format!("\"{name}\"");
        let own = series(proxy).into_iter().filter(|series| series.contains(&label));
        own.map(|series| series.replace(&label, "")).collect()
    };
    let (old, new) = (backend_entry("old", &stalling, ""), backend_entry("new", &other, ""));
    let proxy = Proxy::start(&old, &[]);
    proxy.wait_for_states(&["healthy"]);
    let (olds, mut open) = (of(&proxy, "old"), proxy.begin(streamed(json!({}))));
    open.until("keeper");

    proxy.reload(&new);
    proxy.wait_for_states(&["healthy"]);
    assert_eq!((of(&proxy, "new"), of(&proxy, "old")), (olds, vec![]));
    stalling.resume();
    assert_eq!(open.finish().stream().content(), STORY);
    assert!(of(&proxy, "old").is_empty());

    proxy.chat(whole(json!({})));
    proxy.reload(&(old + &backend_entry("new", &other, FALLBACK)));
    proxy.wait_for_states(&["healthy"; 2]);
    proxy.chat(whole(json!({})));
    for name in ["backend=old", "backend=new"] {
        proxy.expect_metric("answers_total", &[name], 1);
        proxy.expect_metric("backend_info", &[name], 1);
    }
}

#[test]
fn a_backend_that_is_wrong_from_the_start_shows_as_wrong_even_when_only_observed() {
    let garbage = Script::looping("", "!");
    let a = MockBackend::new(Vllm).with(|a| a.scripts_all_prompts = true).script(garbage).start();
    let b = healthy_backend();
    for (mode, state) in [("guard", "state=ejected"), ("observe", "state=healthy")] {
        let proxy = Proxy::in_front_of(&[&a, &b], &format!("mode = '{mode}'"));
        proxy.expect_metric("backend_verdict", &["backend=a", "verdict=wrong"], 1);
        proxy.expect_metric("backend_verdict", &["backend=b", "verdict=unverified"], 1);
        proxy.expect_metric("backend_state", &["backend=a", state], 1);
        proxy.expect_metric("config_info", &[&format!("mode={mode}")], 1);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn the_processes_figures_are_the_kernels() {
    let a = scripted_backend(stalling());
    let proxy = Proxy::in_front_of(&[&a], "");
    let mut open: Vec<OpenReply> = (0..20).map(|_| proxy.begin(streamed(json!({})))).collect();
    open.iter_mut().for_each(|stream| drop(stream.until("keeper")));
    proxy.expect_metric("backend_in_flight", &[], 20);
    assert!((40..100).contains(&proxy.metric("process_open_fds", &[])));
    assert!((1 << 20..1 << 30).contains(&proxy.metric("process_resident_memory_bytes", &[])));
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current.unwrap();
    assert!(proxy.metric("process_max_fds", &[]) >= limit);
}
