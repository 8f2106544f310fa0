//! The two listeners, and how they stop.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use plumbline_config::Config;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::watch;
use tower::Service;

use crate::body::Response;
use crate::shared::{Current, Error};
use crate::{admin, stack};

/// Also ends an idle connection, so it is above the 60 s that load balancers keep theirs.
const HEADER_READ_TIMEOUT: Duration = Duration::from_secs(90);
const BACKLOG: u32 = 4096;

/// How a proxy is asked to stop. Either way, open requests get time to finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// Accept nothing more, as for a person at a terminal.
    Now,
    /// Fail readiness first, and go on accepting until the load balancers have noticed.
    AfterNotice,
}

/// The listeners' state, which outlives reloads.
#[derive(Default)]
pub struct Lifecycle {
    is_stopping: AtomicBool,
}

impl Lifecycle {
    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::Relaxed)
    }
}

pub struct Listeners {
    clients: TcpListener,
    admin: TcpListener,
}

impl Listeners {
    pub fn open(config: &Config) -> Result<Self, Error> {
        Ok(Self { clients: listen(config.listen.0)?, admin: listen(config.admin.0)? })
    }

    pub fn addresses(&self) -> std::io::Result<(SocketAddr, SocketAddr)> {
        Ok((self.clients.local_addr()?, self.admin.local_addr()?))
    }

    /// Returns after `stop`, once open requests have finished or run out of time.
    pub async fn serve(self, current: &Current, stop: impl Future<Output = Stop>) {
        let (draining, _) = watch::channel(());
        tokio::select! {
            () = accept(self.clients, stack::service(current.clone()), &draining) => {}
            () = accept(self.admin, admin::service(current.clone()), &draining) => {}
            _ = stop => {}
        }
        let shared = current.get();
        shared.lifecycle.is_stopping.store(true, Ordering::Relaxed);
        draining.send_replace(());
        if tokio::time::timeout(shared.config.shutdown.deadline, draining.closed()).await.is_err() {
            tracing::warn!(open = draining.receiver_count(), "cutting connections at shutdown");
        }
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
