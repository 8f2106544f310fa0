//! What crosses the proxy, and what belongs to one connection, in each pairing of versions.

use std::io::{Read, Write};
use std::net::TcpListener;

use plumbline_test_support::*;
use serde_json::json;

#[test]
fn headers_of_one_hop_stop_at_the_proxy_both_ways() {
    let sent = [
        ("connection", "keep-alive, X-Private"),
        ("connection", "x-other,, http2-settings"),
        ("x-private", "1"),
        ("x-other", "1"),
        ("keep-alive", "timeout=5"),
        ("proxy-connection", "keep-alive"),
        ("proxy-authorization", "Basic cA=="),
        ("te", "gzip"),
        ("upgrade", "h2c"),
        ("http2-settings", "AAMAAABk"),
        ("x-reply", "connection=x-theirs"),
        ("x-reply", "x-theirs=1"),
        ("x-reply", "keep-alive=timeout=5"),
        ("x-reply", "proxy-authenticate=Basic"),
        ("x-reply", "set-cookie=a"),
        ("x-reply", "set-cookie=b"),
    ];
    for back in Http::BOTH {
        let echo = EchoBackend::speaking(back);
        let proxy = echo.proxy("");
        let mut client = Connection::plain(&proxy.url, Http::One);
        for path in ["/echo", CHAT] {
            let reply =
                Reply::read(client.begin(path, &sent, &whole(json!({})).to_string()).unwrap());
            let seen = reply.json();
            let mut names: Vec<_> = seen["headers"].as_object().unwrap().keys().collect();
            names.retain(|name| {
                !["host", "content-length", "x-request-id"].contains(&name.as_str())
            });
            assert_eq!(names, ["x-reply"], "{path} {back:?}");
            for name in ["connection", "x-theirs", "keep-alive", "proxy-authenticate"] {
                assert_eq!(reply.header(name), None, "{path} {back:?}");
            }
            assert_eq!(reply.headers.get_all("set-cookie").iter().count(), 2);
        }
    }
}

#[test]
fn the_authority_cookies_and_trailers_keep_their_meaning_across_versions() {
    for back in Http::BOTH {
        let echo = EchoBackend::speaking(back);
        let proxy = echo.proxy("");
        for front in Http::BOTH {
            let cookies: &[_] = match front {
                Http::One => &[("cookie", "a=1; b=2")],
                Http::Two => &[("cookie", "a=1"), ("cookie", "b=2")],
            };
            let mut client = Connection::plain(&proxy.url, front);
            let seen = client.get("/echo?q=%20", cookies).json();
            assert_eq!(seen["headers"]["cookie"], json!(["a=1; b=2"]));
            let (uri, host) = match back {
                Http::One => ("/echo?q=%20".to_owned(), json!([address(&echo.url)])),
                Http::Two => (format!("{}/echo?q=%20", echo.url), json!(null)),
            };
            assert_eq!((&seen["uri"], &seen["headers"]["host"]), (&json!(uri), &host));

            let reply = client.get("/echo", &[("te", "trailers")]);
            assert_eq!(reply.json()["headers"]["te"], json!(["trailers"]));
            assert_eq!(reply.header("x-sum"), Some("7"), "{front:?} to {back:?}");
        }
        // A chunked body, even a GET's, arrives with its trailers.
        let request = "GET /echo HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\
                       trailer: x-check\r\n\r\n3\r\nabc\r\n0\r\nx-check: 5\r\n\r\n";
        let seen = RawConnection::to(&proxy.url).send(request).reply().json();
        assert_eq!((&seen["length"], &seen["headers"]["x-check"]), (&json!(3), &json!(["5"])));
    }
}

#[test]
fn a_rule_sees_the_host_of_either_version() {
    let (a, b) = (healthy_backend(), healthy_backend());
    let rule =
        "[[rules]]\nname = 'r'\nwhen = 'headers[\"host\"].startsWith(\"127\")'\nbackends = ['b']";
    let proxy = Proxy::in_front_of(&[&a, &b], rule);
    for http in Http::BOTH {
        assert_eq!(Connection::plain(&proxy.url, http).chat(whole(json!({}))).status, 200);
    }
    assert_eq!((a.calls().len(), b.calls().len()), (0, 2));
}

#[test]
fn a_backends_framing_is_not_passed_on() {
    for response in [
        "HTTP/1.0 200 OK\r\n\r\nhello",
        "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 5\r\n\r\nhello",
        "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 2\r\n\
         transfer-encoding: chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n",
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for mut socket in listener.incoming().flatten() {
                let _ = socket.read(&mut [0; 4096]).and_then(|_| socket.write(response.as_bytes()));
            }
        });
        let proxy = Proxy::start("mode = 'bypass'", &["--backend", &url]);
        let mut client = Connection::plain(&proxy.url, Http::One);
        for _ in 0..2 {
            assert_eq!(client.get("/old", &[]).text(), "hello", "{response}");
        }
    }
}

#[test]
fn a_websocket_is_tunnelled_even_to_a_backend_that_prefers_http2() {
    for back in Http::BOTH {
        let echo = EchoBackend::speaking(back);
        let proxy = echo.proxy("");
        let request = "GET /v1/realtime HTTP/1.1\r\nhost: x\r\nconnection: Upgrade\r\nupgrade: websocket\r\n\r\n";
        let mut socket = RawConnection::to(&proxy.url).send(request);
        assert_eq!(socket.reply().status, 101);
        let mut echo = [0; 4];
        socket.send("ping").0.read_exact(&mut echo).unwrap();
        assert_eq!(&echo, b"ping");
    }
}
