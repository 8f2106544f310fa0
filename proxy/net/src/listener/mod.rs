//! The two listeners: who is let in, over what, for how long, and how it all ends.
//!
//! ```text
//! accept → a permit, or a 503 → TLS → HTTP/1.1 or HTTP/2 → the stack
//! ```
//!
//! A connection is one task with one coarse timer. A request that isn't kept waiting sets none.

mod connection;
mod connection_limit;
mod intake;
mod limit;
mod socket;
mod streams;
mod watchdog;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use http::Request;
use hyper::body::Incoming;
use plumbline_config::{Config, Limits, Shutdown};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tower::Service;

pub use limit::Limit;

use crate::body::Response;
use crate::client::{self, Shortage};
use crate::error::Error;
use crate::lifecycle::{Lifecycle, Phase, Stop};
use crate::tls::Acceptor;
use connection_limit::ConnectionLimit;

const BACKLOG: u32 = 4096;
/// For probes, scrapers and operators. They are apart from the clients', and so always free.
const ADMIN_CONNECTIONS: usize = 128;
/// Connections past the limit that are being told so. Any more wait in the kernel's backlog.
const MAX_REFUSALS_AT_ONCE: usize = 32;
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);
/// At shutdown, for a request that is on its way, or an admin response that is.
const GRACE: Duration = Duration::from_secs(1);
/// For the error events with which streams end when a shutdown has run out of time.
const LAST_EVENT_TIMEOUT: Duration = Duration::from_millis(500);

/// What answers a listener's requests.
pub trait Routes:
    Service<Request<Incoming>, Response = Response, Error = Infallible, Future: Send>
    + Clone
    + Send
    + 'static
{
}

impl<S> Routes for S where
    S: Service<Request<Incoming>, Response = Response, Error = Infallible, Future: Send>
        + Clone
        + Send
        + 'static
{
}

/// What a listener reads of the latest configuration, and where it counts what it turns away.
pub trait Settings: Send + Sync + 'static {
    fn limits(&self) -> Limits;
    fn acceptor(&self) -> Option<Acceptor>;
    fn shutdown(&self) -> Shutdown;
    fn count_refusal(&self, limit: &str);
}

/// What the connections of one listener share.
struct ListenerContext {
    settings: Arc<dyn Settings>,
    lifecycle: Arc<Lifecycle>,
    connections: Arc<ConnectionLimit>,
    is_admin: bool,
}

impl ListenerContext {
    /// From this phase on it accepts no connection, and closes each that has no request open.
    fn closes_at(&self) -> Phase {
        if self.is_admin { Phase::Drained } else { Phase::Draining }
    }

    fn capacity(&self) -> usize {
        if self.is_admin { ADMIN_CONNECTIONS } else { self.settings.limits().connections }
    }

    fn count(&self, limit: &str) {
        self.settings.count_refusal(limit);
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
    pub async fn serve(
        self,
        settings: Arc<dyn Settings>,
        lifecycle: &Arc<Lifecycle>,
        client_routes: impl Routes,
        admin_routes: impl Routes,
        stop: impl Future<Output = Stop>,
    ) {
        let context = |connections, is_admin| {
            let (settings, lifecycle) = (Arc::clone(&settings), Arc::clone(lifecycle));
            Arc::new(ListenerContext {
                settings,
                lifecycle,
                connections: Arc::new(connections),
                is_admin,
            })
        };
        let clients =
            context(ConnectionLimit::within_file_limit(settings.limits().connections), false);
        let admin = context(ConnectionLimit::default(), true);
        let accepting = tokio::spawn(accept(self.clients, client_routes, Arc::clone(&clients)));
        tokio::spawn(accept(self.admin, admin_routes, Arc::clone(&admin)));

        let stop = stop.await;
        let (shutdown, phase) = (settings.shutdown(), &lifecycle.phase);
        if stop == Stop::AfterNotice {
            phase.send_replace(Phase::Leaving);
            sleep(shutdown.delay).await;
        }
        phase.send_replace(Phase::Draining);
        let draining = async {
            let _ = accepting.await;
            clients.connections.emptied().await;
        };
        if timeout(shutdown.timeout, draining).await.is_err() {
            let open = clients.connections.taken();
            tracing::warn!(open, "shutdown.timeout has passed; ending what is still open");
            lifecycle.out_of_time.set(true);
            let _ = timeout(LAST_EVENT_TIMEOUT, clients.connections.emptied()).await;
        }
        phase.send_replace(Phase::Drained);
        let _ = timeout(GRACE, admin.connections.emptied()).await;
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

async fn accept(listener: TcpListener, routes: impl Routes, context: Arc<ListenerContext>) {
    let mut phase = context.lifecycle.phase.subscribe();
    let refusals = Arc::new(Semaphore::new(MAX_REFUSALS_AT_ONCE));
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = phase.wait_for(|&phase| phase >= context.closes_at()) => break,
        };
        match accepted {
            Ok((socket, _)) => admit(socket, routes.clone(), &context, &refusals).await,
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
            Err(error) if Shortage::of(&error).is_some() && client::close_all_idle() => {}
            Err(error) => {
                // Usually out of file descriptors, which closing connections will mend.
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(250)).await;
            }
        }
    }
    // Closing the listener would reset those that the kernel has already accepted.
    while let Some(Ok((socket, _))) = tokio::task::unconstrained(listener.accept()).now_or_never() {
        admit(socket, routes.clone(), &context, &refusals).await;
    }
}

async fn admit(
    socket: TcpStream,
    routes: impl Routes,
    context: &Arc<ListenerContext>,
    refusals: &Arc<Semaphore>,
) {
    let permit = context.connections.for_connection(context.capacity());
    let is_refused = permit.is_none();
    let serving = connection::serve(socket, permit, routes, Arc::clone(context));
    if is_refused {
        context.count(Limit::Connections.name());
        let turn = Arc::clone(refusals).acquire_owned().await;
        tokio::spawn(timeout(REFUSAL_TIMEOUT, serving).map(|_| drop(turn)));
    } else {
        tokio::spawn(serving);
    }
}
