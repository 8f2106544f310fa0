//! SIGTERM loses no request, and SIGINT keeps nobody waiting.

use std::net::TcpStream;

use plumbline_test_support::*;
use rustix::process::Signal;
use serde_json::json;

fn stalls_its_streams() -> RunningBackend {
    let script = |call: &Call| match call.body["stream"] == true {
        true => stalling(),
        false => Script::of(STORY),
    };
    MockBackend::new(Vllm).script_by(script).start()
}

fn stops_accepting(proxy: &Proxy) {
    wait_until("it stops accepting", || TcpStream::connect(address(&proxy.url)).is_err());
}

#[test]
fn sigterm_fails_readiness_and_keeps_serving_while_clients_are_asked_to_reconnect() {
    let a = stalls_its_streams();
    let mut proxy = Proxy::in_front_of(&[&a], "shutdown.delay = '10m'");
    let [mut one, mut two] = Http::BOTH.map(|http| Connection::plain(&proxy.url, http));
    assert_eq!(one.chat(whole(json!({}))).header("connection"), None);
    let stream = two.begin(CHAT, &[], &streamed(json!({})).to_string()).unwrap();

    proxy.signal(Signal::TERM);
    wait_until("it is not ready", || proxy.admin("/readyz").status == 503);
    proxy.signal(Signal::TERM);
    assert_eq!(proxy.admin("/healthz").status, 200);
    assert_eq!(proxy.status()["ready"], false);
    wait_until("a kept connection is ended by a response", || {
        let reply = one.chat(whole(json!({})));
        assert_eq!(reply.whole().content(), STORY);
        reply.header("connection") == Some("close")
    });
    for http in Http::BOTH {
        assert_eq!(
            Connection::plain(&proxy.url, http).chat(whole(json!({}))).whole().content(),
            STORY
        );
    }
    a.resume();
    assert_eq!(Reply::read(stream).stream().content(), STORY);
    wait_until("HTTP/2 is told to go away", || two.is_closed());

    proxy.signal(Signal::INT);
    proxy.process.assert_exits_with_0();
}

#[test]
fn open_streams_finish_with_the_admin_listener_up_and_idle_connections_delay_nothing() {
    for (signal, delay) in [(Signal::TERM, "100ms"), (Signal::INT, "10m")] {
        let a = stalls_its_streams();
        let mut proxy =
            Proxy::in_front_of(&[&a], &format!("[shutdown]\ndelay = '{delay}'\ntimeout = '10m'"));
        let mut kept =
            RawConnection::to(&proxy.url).send("GET /health HTTP/1.1\r\nhost: x\r\n\r\n");
        assert_eq!(kept.reply().status, 200);
        let _silent = RawConnection::to(&proxy.url);
        // It speaks HTTP/2, and will never confirm the GOAWAY.
        let _deaf = RawConnection::to(&proxy.url)
            .send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0");
        let streams = Http::BOTH.map(|http| {
            let mut client = Connection::plain(&proxy.url, http);
            (client.begin(CHAT, &[], &streamed(json!({})).to_string()).unwrap(), client)
        });

        proxy.signal(signal);
        stops_accepting(&proxy);
        assert_eq!(["/readyz", "/metrics"].map(|path| proxy.admin(path).status), [503, 200]);
        a.resume();
        for (stream, _client) in streams {
            assert_eq!(Reply::read(stream).stream().content(), STORY);
        }
        proxy.process.assert_exits_with_0();
    }
}
