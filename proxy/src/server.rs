//! Start-up, the two listeners, and shutdown.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use plumbline_config::Config;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tower::Service;

use crate::body::Response;
use crate::shared::{Error, Shared};
use crate::{admin, backend, canonical, court, incidents, shadow, stack};

/// Also ends an idle connection, so it is above the 60 s that load balancers keep theirs.
const HEADER_READ_TIMEOUT: Duration = Duration::from_secs(90);
/// Within the 30 s that Kubernetes allows by default.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(25);
const BACKLOG: u32 = 4096;

/// A proxy that holds its ports and is ready to run.
pub struct Proxy {
    listener: TcpListener,
    admin: TcpListener,
    shared: Arc<Shared>,
    program: PathBuf,
}

impl Proxy {
    /// Opens both listeners and loads the model's tokenizer files. No backend need be up.
    ///
    /// `program` is the `plumbline` binary, which is run for a supervised reference.
    pub async fn bind(config: Config, program: PathBuf) -> Result<Self, Error> {
        config.validate().map_err(Error::from_cause)?;
        let (listener, admin) = (listen(config.listen.0)?, listen(config.admin.0)?);
        Ok(Self { listener, admin, shared: Arc::new(Shared::new(config).await?), program })
    }

    /// Where clients connect, and where the admin routes are.
    pub fn addresses(&self) -> io::Result<(SocketAddr, SocketAddr)> {
        Ok((self.listener.local_addr()?, self.admin.local_addr()?))
    }

    /// Serves until `shutdown` completes, then gives open streams 25 s to finish.
    pub async fn run(self, shutdown: impl Future<Output = ()>) {
        let Self { listener, admin, shared, program } = self;
        let mut tasks = JoinSet::new();
        for backend in shared.fleet.all() {
            tasks.spawn(backend::monitor(Arc::clone(&shared), Arc::clone(backend)));
            tasks.spawn(court::attend(Arc::clone(&shared), Arc::clone(backend)));
        }
        tasks.spawn(canonical::verify_queued(Arc::clone(&shared)));
        tasks.spawn(shadow::run(Arc::clone(&shared), program));
        tasks.spawn(incidents::write_filed(Arc::clone(&shared)));

        let (draining, _) = watch::channel(());
        let admin_routes = admin::service(Arc::clone(&shared));
        tokio::select! {
            () = accept(listener, stack::service(shared), &draining) => {}
            () = accept(admin, admin_routes, &draining) => {}
            () = shutdown => {}
        }
        draining.send_replace(());
        if tokio::time::timeout(DRAIN_TIMEOUT, draining.closed()).await.is_err() {
            tracing::warn!(open = draining.receiver_count(), "cutting connections at shutdown");
        }
        tasks.shutdown().await;
    }
}

fn listen(address: SocketAddr) -> Result<TcpListener, Error> {
    let open = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    open().map_err(|error| Error(format!("cannot listen on {address}: {error}")))
}

/// Serves each connection on a task that holds a receiver of `draining` until it closes.
async fn accept<S>(listener: TcpListener, service: S, draining: &watch::Sender<()>)
where
    S: Service<Request<Incoming>, Response = Response, Error = Infallible> + Clone + Send + 'static,
    S::Future: Send,
{
    loop {
        let socket = match listener.accept().await {
            Ok((socket, _)) => socket,
            Err(error) => {
                // Usually out of file descriptors, which closing connections will mend.
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(250)).await;
                continue;
            }
        };
        let _ = socket.set_nodelay(true);
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_READ_TIMEOUT)
            .serve_connection(TokioIo::new(socket), TowerToHyperService::new(service.clone()))
            .with_upgrades();
        let mut draining = draining.subscribe();
        tokio::spawn(async move {
            tokio::pin!(connection);
            tokio::select! {
                _ = connection.as_mut() => return,
                _ = draining.changed() => connection.as_mut().graceful_shutdown(),
            }
            let _ = connection.await;
        });
    }
}
