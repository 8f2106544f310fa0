//! The least that a proxy can do, on either of two HTTP clients, so that only those differ.

use std::sync::Arc;

use http::{Request, Response, Uri};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo};
use plumbline_config::BaseUrl;
use plumbline_net::body::{self, Body};
use plumbline_net::client::HttpClient;
use tokio::net::TcpSocket;
use tower::BoxError;

enum Forwarder {
    Plumbline(HttpClient),
    HyperUtil(Box<Client<HttpConnector, Body>>),
}

/// `client` is `plumbline` or `hyper-util`.
pub async fn serve(client: &str, backend: &str) -> Result<(), BoxError> {
    let forwarder = match client {
        "plumbline" => Forwarder::Plumbline(HttpClient::new(None)?),
        "hyper-util" => {
            let mut tcp = HttpConnector::new();
            tcp.set_nodelay(true);
            Forwarder::HyperUtil(Box::new(Client::builder(TokioExecutor::new()).build(tcp)))
        }
        _ => return Err("the client is `plumbline` or `hyper-util`".into()),
    };
    let shared: Arc<(Forwarder, BaseUrl)> = Arc::new((forwarder, backend.parse()?));
    let socket = TcpSocket::new_v4()?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let listener = socket.listen(4096)?;
    println!("listening on {}", listener.local_addr()?.port());
    loop {
        let ((socket, _), shared) = (listener.accept().await?, Arc::clone(&shared));
        socket.set_nodelay(true)?;
        let service = service_fn(move |request| forward(Arc::clone(&shared), request));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
    }
}

async fn forward(
    shared: Arc<(Forwarder, BaseUrl)>,
    request: Request<Incoming>,
) -> Result<Response<Body>, BoxError> {
    let ((forwarder, backend), (head, content)) = (&*shared, request.into_parts());
    let mut request = Request::from_parts(head, body::full(content.collect().await?.to_bytes()));
    Ok(match forwarder {
        Forwarder::Plumbline(client) => client.send(backend, request).await?.map(body::boxed),
        Forwarder::HyperUtil(client) => {
            let uri: Uri = backend.join(request.uri().path())?;
            *request.uri_mut() = uri;
            client.request(request).await?.map(body::boxed)
        }
    })
}
