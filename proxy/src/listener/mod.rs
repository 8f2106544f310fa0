//! The two listeners: who is let in, over what, for how long, and how it all ends.
//!
//! ```text
//! accept → a seat, or a 503 → TLS → HTTP/1.1 or HTTP/2 → the stack
//! ```
//!
//! A connection is one task with one coarse timer. A request that isn't kept waiting sets none.

mod budget;
mod connection;
mod intake;
mod lifecycle;
mod limit;
mod patience;
mod seats;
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
use plumbline_config::Config;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tower::Service;

pub use budget::Budget;
pub use lifecycle::{Lifecycle, Stop};
pub use limit::Limit;
pub use patience::Patience;

use crate::body::Response;
use crate::shared::{Current, Error};
use crate::{admin, stack};
use lifecycle::Phase;
use seats::Seats;

const BACKLOG: u32 = 4096;
/// For probes, scrapers and operators. They are apart from the clients', and so always free.
const ADMIN_SEATS: usize = 128;
/// Connections past the limit that are being told so. Any more wait in the kernel's backlog.
const MAX_REFUSALS_AT_ONCE: usize = 32;
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);
/// At shutdown, for a request that is on its way, or an admin response that is.
const GRACE: Duration = Duration::from_secs(1);

/// What answers a listener's requests.
trait Routes:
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

/// What the connections of one listener share.
struct Door {
    current: Current,
    seats: Arc<Seats>,
    is_admin: bool,
}

impl Door {
    /// From this phase on it accepts no connection, and closes each that has no request open.
    fn closes_at(&self) -> Phase {
        if self.is_admin { Phase::Drained } else { Phase::Draining }
    }

    fn capacity(&self) -> usize {
        if self.is_admin { ADMIN_SEATS } else { self.current.get().config.limits.connections }
    }

    fn count(&self, limit: &str) {
        self.current.get().metrics.refusals.count([limit]);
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
        let door = |seats, is_admin| {
            Arc::new(Door { current: current.clone(), seats: Arc::new(seats), is_admin })
        };
        let front = door(Seats::within_file_limit(current.get().config.limits.connections), false);
        let back = door(Seats::default(), true);
        let phase = current.get().lifecycle.phase.clone();
        let accepting =
            tokio::spawn(accept(self.clients, stack::service(current.clone()), Arc::clone(&front)));
        tokio::spawn(accept(self.admin, admin::service(current.clone()), Arc::clone(&back)));

        let stop = stop.await;
        let shutdown = current.get().config.shutdown;
        if stop == Stop::AfterNotice {
            phase.send_replace(Phase::Leaving);
            sleep(shutdown.delay).await;
        }
        phase.send_replace(Phase::Draining);
        let draining = async {
            let _ = accepting.await;
            front.seats.emptied().await;
        };
        if timeout(shutdown.timeout, draining).await.is_err() {
            let open = front.seats.taken();
            tracing::warn!(open, "shutdown.timeout has passed; cutting what is still open");
        }
        phase.send_replace(Phase::Drained);
        let _ = timeout(GRACE, back.seats.emptied()).await;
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

async fn accept(listener: TcpListener, routes: impl Routes, door: Arc<Door>) {
    let mut phase = door.current.get().lifecycle.phase.subscribe();
    let refusals = Arc::new(Semaphore::new(MAX_REFUSALS_AT_ONCE));
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = phase.wait_for(|&phase| phase >= door.closes_at()) => break,
        };
        match accepted {
            Ok((socket, _)) => admit(socket, routes.clone(), &door, &refusals).await,
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                // Usually out of file descriptors, which closing connections will mend.
                tracing::warn!(%error, "cannot accept a connection");
                sleep(Duration::from_millis(250)).await;
            }
        }
    }
    // Closing the listener would reset those that the kernel has already accepted.
    while let Some(Ok((socket, _))) = tokio::task::unconstrained(listener.accept()).now_or_never() {
        admit(socket, routes.clone(), &door, &refusals).await;
    }
}

async fn admit(
    socket: TcpStream,
    routes: impl Routes,
    door: &Arc<Door>,
    refusals: &Arc<Semaphore>,
) {
    let seat = door.seats.for_connection(door.capacity());
    let is_refused = seat.is_none();
    let serving = connection::serve(socket, seat, routes, Arc::clone(door));
    if is_refused {
        door.count(Limit::Connections.name());
        let turn = Arc::clone(refusals).acquire_owned().await;
        tokio::spawn(timeout(REFUSAL_TIMEOUT, serving).map(|_| drop(turn)));
    } else {
        tokio::spawn(serving);
    }
}
