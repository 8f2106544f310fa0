//! A client that keeps one connection, of the kind that a test asks for.

use std::error::Error;
use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::ClientConfig;
use rustls::pki_types::CertificateDer;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::{Reply, address};
use crate::runtime::block_on;
use crate::{CHAT, CertificateAuthority, Identity, TIMEOUT, tls};

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

type Fallible<T> = Result<T, Box<dyn Error>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Http {
    One,
    Two,
}

impl Http {
    pub const BOTH: [Self; 2] = [Self::One, Self::Two];
}

enum Sender {
    One(http1::SendRequest<Full<Bytes>>),
    Two(http2::SendRequest<Full<Bytes>>),
}

pub struct Connection {
    url: String,
    sender: Sender,
    /// The certificate that the server showed.
    pub shown: Option<CertificateDer<'static>>,
}

impl Connection {
    pub fn plain(url: &str, http: Http) -> Self {
        let connecting = async {
            let socket = TcpStream::connect(address(url)).await?;
            Self::over(Box::new(socket), url, http).await
        };
        block_on(connecting).unwrap()
    }

    pub fn tls(
        url: &str,
        http: Http,
        trusts: &CertificateAuthority,
        is: Option<&Identity>,
    ) -> Fallible<Self> {
        let builder = (ClientConfig::builder_with_provider(tls::provider()))
            .with_safe_default_protocol_versions()?
            .with_root_certificates(trusts.roots());
        let mut config = match is.map(Identity::pair) {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key)?,
            None => builder.with_no_client_auth(),
        };
        let protocol: &[u8] = if http == Http::Two { b"h2" } else { b"http/1.1" };
        config.alpn_protocols = vec![protocol.into()];
        block_on(async {
            let socket = TcpStream::connect(address(url)).await?;
            let connector = TlsConnector::from(Arc::new(config));
            let stream = connector.connect("127.0.0.1".try_into()?, socket).await?;
            let session = stream.get_ref().1;
            assert_eq!(session.alpn_protocol(), Some(protocol));
            let shown = session.peer_certificates().map(|chain| chain[0].clone());
            Ok(Self { shown, ..Self::over(Box::new(stream), url, http).await? })
        })
    }

    async fn over(socket: Box<dyn Duplex>, url: &str, http: Http) -> Fallible<Self> {
        let sender = if http == Http::One {
            let (sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
            tokio::spawn(connection);
            Sender::One(sender)
        } else {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder.initial_stream_window_size(1 << 16).initial_connection_window_size(1 << 28);
            let (sender, connection) = builder.handshake(TokioIo::new(socket)).await?;
            tokio::spawn(connection);
            Sender::Two(sender)
        };
        Ok(Self { url: url.to_owned(), sender, shown: None })
    }

    /// A `POST` if there is a body, else a `GET`. It returns at the response's head.
    pub fn begin(
        &mut self,
        path: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> Fallible<Response<Incoming>> {
        let mut request = Request::builder().method(if body.is_empty() { "GET" } else { "POST" });
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let body = Full::from(body.to_owned());
        let exchange = async {
            Ok(match &mut self.sender {
                Sender::One(sender) => {
                    let request = request.uri(path).header("host", address(&self.url));
                    sender.ready().await?;
                    sender.send_request(request.body(body)?).await?
                }
                Sender::Two(sender) => {
                    sender
                        .send_request(request.uri(format!("{}{path}", self.url)).body(body)?)
                        .await?
                }
            })
        };
        block_on(async { timeout(TIMEOUT, exchange).await.unwrap() })
    }

    #[track_caller]
    pub fn get(&mut self, path: &str, headers: &[(&str, &str)]) -> Reply {
        Reply::read(self.begin(path, headers, "").unwrap())
    }

    #[track_caller]
    pub fn chat(&mut self, request: Value) -> Reply {
        Reply::read(self.begin(CHAT, &[], &request.to_string()).unwrap())
    }

    pub fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::One(sender) => sender.is_closed(),
            Sender::Two(sender) => sender.is_closed(),
        }
    }
}

impl Reply {
    /// Reads the rest of a [`Connection`]'s response. Its trailers join its headers.
    pub fn read(response: Response<Incoming>) -> Self {
        let (head, mut body) = response.into_parts();
        let status = head.status.as_u16();
        let mut reply = Reply { status, headers: head.headers, body: Vec::new(), broke: false };
        block_on(async {
            while let Some(frame) = timeout(TIMEOUT, body.frame()).await.unwrap() {
                match frame.map(|frame| frame.into_data()) {
                    Ok(Ok(data)) => reply.body.extend_from_slice(&data),
                    Ok(Err(trailers)) => reply.headers.extend(trailers.into_trailers().unwrap()),
                    Err(_) => return reply.broke = true,
                }
            }
        });
        reply
    }
}
