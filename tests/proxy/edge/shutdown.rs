//! SIGTERM loses no request, and SIGINT keeps nobody waiting.

use std::net::TcpStream;

use rustix::process::Signal;
use serde_json::json;

use super::rig::*;
use crate::support::*;

fn stalling() -> Running {
    let script = |call: &Call| match call.body["stream"] == true {
        true => Script::of(STORY).fails_after(3, Fault::Stall),
        false => Script::of(STORY),
    };
    StandIn::new(Vllm).decides(script).start()
}

fn stops_accepting(proxy: &Proxy) {
    wait_until("it stops accepting", || TcpStream::connect(address(&proxy.url)).is_err());
}

#[track_caller]
fn exits_with_0(proxy: &mut Proxy) {
    wait_until("it exits", || proxy.child.try_wait().unwrap().is_some());
    assert_eq!(proxy.child.wait().unwrap().code(), Some(0));
}

#[test]
fn sigterm_fails_readiness_and_keeps_serving_while_clients_are_asked_to_reconnect() {
    let a = stalling();
    let mut proxy = Proxy::before(&[&a], "shutdown.delay = '10m'");
    let [mut one, mut two] = Http::BOTH.map(|http| Caller::plain(&proxy.url, http));
    assert_eq!(one.chat(whole(json!({}))).header("connection"), None);
    let stream = two.begin(CHAT, &[], &streamed(json!({})).to_string()).unwrap();

    proxy.signal(Signal::TERM);
    wait_until("it is not ready", || proxy.admin("/readyz").status == 503);
    proxy.signal(Signal::TERM);
    assert_eq!(proxy.admin("/healthz").status, 200);
    assert_eq!(proxy.admin("/status").json()["ready"], false);
    wait_until("a kept connection is ended by a response", || {
        let reply = one.chat(whole(json!({})));
        assert_eq!(reply.whole().content(), STORY);
        reply.header("connection") == Some("close")
    });
    for http in Http::BOTH {
        assert_eq!(Caller::plain(&proxy.url, http).chat(whole(json!({}))).whole().content(), STORY);
    }
    a.go_on();
    assert_eq!(finish(stream).stream().content(), STORY);
    wait_until("HTTP/2 is told to go away", || two.is_closed());

    proxy.signal(Signal::INT);
    exits_with_0(&mut proxy);
}

#[test]
fn open_streams_finish_with_the_admin_listener_up_and_idle_connections_delay_nothing() {
    for (signal, delay) in [(Signal::TERM, "100ms"), (Signal::INT, "10m")] {
        let a = stalling();
        let mut proxy =
            Proxy::before(&[&a], &format!("[shutdown]\ndelay = '{delay}'\ntimeout = '10m'"));
        let mut kept = Raw::to(&proxy.url).sent("GET /health HTTP/1.1\r\nhost: x\r\n\r\n");
        assert_eq!(kept.reply().status, 200);
        let _silent = Raw::to(&proxy.url);
        // It speaks HTTP/2, and will never confirm the GOAWAY.
        let _deaf =
            Raw::to(&proxy.url).sent(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0");
        let streams = Http::BOTH.map(|http| {
            let mut caller = Caller::plain(&proxy.url, http);
            (caller.begin(CHAT, &[], &streamed(json!({})).to_string()).unwrap(), caller)
        });

        proxy.signal(signal);
        stops_accepting(&proxy);
        assert_eq!(["/readyz", "/metrics"].map(|path| proxy.admin(path).status), [503, 200]);
        a.go_on();
        for (stream, _caller) in streams {
            assert_eq!(finish(stream).stream().content(), STORY);
        }
        exits_with_0(&mut proxy);
    }
}

#[test]
fn a_stream_that_outlasts_the_timeout_is_seen_to_break() {
    let a = stalling();
    let mut proxy = Proxy::before(&[&a], "[shutdown]\ndelay = '0s'\ntimeout = '200ms'");
    let mut stream = proxy.begin(streamed(json!({})));
    stream.until(" climbed");
    proxy.signal(Signal::TERM);
    exits_with_0(&mut proxy);
    assert!(stream.finish().broke);
    proxy.logged("shutdown.timeout has passed");
}
