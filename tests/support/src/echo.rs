//! A backend that says what reached it, over what, and that can flood.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use rustls::ServerConfig;
use rustls::server::WebPkiClientVerifier;
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio_rustls::TlsAcceptor;

use crate::client::Duplex;
use crate::runtime::RUNTIME;
use crate::{Backend, CertificateAuthority, Http, Identity, NO_ADMISSION, PROSE, Proxy, tls};

/// About what each event of a flood has.
pub const FLOOD_EVENT_BYTES: usize = 32 << 10;
const MAX_STREAMS: u32 = 4;

type Body = UnsyncBoxBody<Bytes, Infallible>;

pub struct EchoBackend {
    pub url: String,
    /// The lines that a backend's entry needs to trust it.
    pub entry: String,
    pub counts: Arc<Counts>,
    accepting: JoinHandle<()>,
    _authority: Option<CertificateAuthority>,
}

#[derive(Default)]
pub struct Counts {
    /// Events that floods have been asked for.
    pub flooded: AtomicUsize,
    pub open_floods: AtomicUsize,
    pub open_connections: AtomicUsize,
}

struct Flood(Arc<Counts>);

impl Drop for Flood {
    fn drop(&mut self) {
        self.0.open_floods.fetch_sub(1, SeqCst);
    }
}

impl EchoBackend {
    /// HTTP/1.1 in plain text, or HTTP/2 over TLS.
    pub fn speaking(http: Http) -> Self {
        if http == Http::One {
            return Self::start(None);
        }
        let authority = CertificateAuthority::generate();
        let mut backend = Self::tls(http, &authority.issue("127.0.0.1"), None);
        backend.entry = format!("tls.ca = {:?}", authority.path());
        backend._authority = Some(authority);
        backend
    }

    pub fn tls(http: Http, identity: &Identity, clients: Option<&CertificateAuthority>) -> Self {
        let clients = clients.map_or_else(WebPkiClientVerifier::no_client_auth, |ca| {
            WebPkiClientVerifier::builder_with_provider(ca.roots(), tls::provider())
                .build()
                .unwrap()
        });
        let (chain, key) = identity.pair();
        let mut config = (ServerConfig::builder_with_provider(tls::provider()))
            .with_safe_default_protocol_versions()
            .and_then(|config| {
                config.with_client_cert_verifier(clients).with_single_cert(chain, key)
            })
            .unwrap();
        if http == Http::Two {
            config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        }
        Self::start(Some(Arc::new(config).into()))
    }

    /// A file that has it as the one backend, with `entry` in place of its own.
    pub fn config(&self, settings: &str, entry: &str) -> String {
        format!("{NO_ADMISSION}{settings}\n[[backends]]\nurl = '{}'\n{entry}", self.url)
    }

    /// A proxy that has it as the one backend, and has found it up.
    pub fn proxy(&self, settings: &str) -> Proxy {
        let proxy = Proxy::start(&self.config(settings, &self.entry), &[]);
        proxy.wait_for_states(&["healthy"]);
        proxy
    }

    fn start(tls: Option<TlsAcceptor>) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", listener.local_addr().unwrap());
        let counts = Arc::new(Counts::default());
        let own = Arc::clone(&counts);
        let accepting = RUNTIME.spawn(async move {
            let listener = TcpListener::from_std(listener).unwrap();
            for number in 0.. {
                let (socket, _) = listener.accept().await.unwrap();
                tokio::spawn(serve(socket, tls.clone(), number, Arc::clone(&own)));
            }
        });
        Self { url, entry: String::new(), counts, accepting, _authority: None }
    }
}

impl Backend for EchoBackend {
    fn url(&self) -> String {
        self.url.clone()
    }

    fn entry(&self) -> &str {
        &self.entry
    }
}

impl Drop for EchoBackend {
    fn drop(&mut self) {
        self.accepting.abort();
    }
}

async fn serve(socket: TcpStream, tls: Option<TlsAcceptor>, number: usize, counts: Arc<Counts>) {
    socket.set_nodelay(true).unwrap();
    let socket: Box<dyn Duplex> = match tls {
        Some(tls) => match tls.accept(socket).await {
            Ok(stream) => Box::new(stream),
            Err(_) => return,
        },
        None => Box::new(socket),
    };
    let service =
        hyper::service::service_fn(|request| answer(request, number, Arc::clone(&counts)));
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http2().max_concurrent_streams(MAX_STREAMS);
    counts.open_connections.fetch_add(1, SeqCst);
    let _ = builder.serve_connection_with_upgrades(TokioIo::new(socket), service).await;
    counts.open_connections.fetch_sub(1, SeqCst);
}

/// `x-flood: N` gets a stream of N events. Each `x-reply: NAME=VALUE` becomes a header.
async fn answer(
    mut request: Request<Incoming>,
    connection: usize,
    counts: Arc<Counts>,
) -> hyper::Result<Response<Body>> {
    let upgrade = hyper::upgrade::on(&mut request);
    let (head, body) = request.into_parts();
    let body = body.collect().await?;
    let mut headers: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (name, value) in head.headers.iter().chain(body.trailers().into_iter().flatten()) {
        headers.entry(name.as_str()).or_default().push(value.to_str().unwrap());
    }
    let mut response = Response::builder();
    for header in headers.get("x-reply").into_iter().flatten() {
        let (name, value) = header.split_once('=').unwrap();
        response = response.header(name, value);
    }
    if headers.contains_key("upgrade") {
        tokio::spawn(async {
            let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await.unwrap()));
            tokio::io::copy(&mut from, &mut to).await
        });
        let switch = response.status(101).header("upgrade", "websocket");
        return Ok(switch.header("connection", "upgrade").body(Body::default()).unwrap());
    }
    if let Some(events) = headers.get("x-flood") {
        let flood = flood(events[0].parse().unwrap(), counts);
        return Ok(response.header("content-type", "text/event-stream").body(flood).unwrap());
    }
    let gives_trailers = headers.contains_key("te");
    let mut seen = json!({
        "version": format!("{:?}", head.version),
        "uri": head.uri.to_string(),
        "connection": connection,
        "headers": headers,
    });
    seen["length"] = body.to_bytes().len().into();
    let body = Full::from(seen.to_string());
    if !gives_trailers {
        return Ok(response.body(body.boxed_unsync()).unwrap());
    }
    let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), 7.into())]);
    let frames = body.into_stream().chain(stream::iter([Ok(Frame::trailers(trailers))]));
    Ok(response.header("trailer", "x-sum").body(StreamBody::new(frames).boxed_unsync()).unwrap())
}

fn flood(events: usize, counts: Arc<Counts>) -> Body {
    counts.open_floods.fetch_add(1, SeqCst);
    let (flood, padding) = (Flood(counts), "p".repeat(FLOOD_EVENT_BYTES));
    // Prose, so that the guard holds none of it back.
    let words = PROSE.split_whitespace();
    let mut letters = words.flat_map(|word| word.chars().chain([' '])).cycle();
    let text = (0..events).map(move |_| {
        flood.0.flooded.fetch_add(1, SeqCst);
        let choices = json!([{"index": 0, "delta": {"content": letters.next()}}]);
        format!("data: {{\"choices\":{choices},\"padding\":\"{padding}\"}}\n\n")
    });
    let end = r#"data: {"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}"#;
    let events = text.chain([format!("{end}\n\ndata: [DONE]\n\n")]);
    StreamBody::new(stream::iter(events.map(|event| Ok(Frame::data(event.into()))))).boxed_unsync()
}
