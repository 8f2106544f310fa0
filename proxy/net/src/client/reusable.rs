//! The open connections that can take a request.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use http::uri::Authority;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{http1, http2};
use crate::tls::Offer;

/// The servers close an idle connection after 5 s. Reusing one at that moment would cut a request.
const IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Those of every client, since files are the whole process's.
static ALL: Mutex<Vec<Weak<Reusable>>> = Mutex::new(Vec::new());

/// The connection that one request uses.
pub enum Connection {
    Http1(Box<http1::Connection>),
    /// Each reference but the one in [`Reusable`] is an open stream.
    Http2(Arc<http2::Connection>),
}

pub struct Reusable(Mutex<Open>);

/// Each connection is listed with when it was last in use.
#[derive(Default)]
struct Open {
    /// The newest is last and is taken first, so that a surplus ages out.
    idle: VecDeque<(Box<http1::Connection>, Instant)>,
    shared: Vec<(Arc<http2::Connection>, Instant)>,
    is_swept: bool,
}

impl Reusable {
    pub fn new() -> Arc<Self> {
        let (reusable, mut all) = (Arc::new(Self(Mutex::default())), ALL.lock());
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&reusable));
        reusable
    }

    pub fn take(&self, authority: &Authority, offer: Offer) -> Option<Connection> {
        let (mut open, now) = (self.0.lock(), Instant::now());
        let shared = open.shared.iter_mut().find(|(connection, used)| {
            let streams = Arc::strong_count(connection) - 1;
            offer == Offer::Any
                && connection.authority == *authority
                && (streams > 0 || now - *used < IDLE_TIMEOUT)
                && !connection.is_spent()
                && streams < connection.max_streams()
        });
        if let Some((connection, used)) = shared {
            *used = now;
            return Some(Connection::Http2(Arc::clone(connection)));
        }
        let newest = open.idle.iter().rposition(|(connection, used)| {
            connection.authority == *authority && now - *used < IDLE_TIMEOUT
        })?;
        Some(Connection::Http1(open.idle.remove(newest)?.0))
    }

    /// Closes the connection unless it is ready for another request.
    pub fn put_back(self: &Arc<Self>, mut connection: Box<http1::Connection>) {
        if connection.settle() {
            self.add(|open| open.idle.push_back((connection, Instant::now())));
        }
    }

    pub fn share(self: &Arc<Self>, connection: &Arc<http2::Connection>) {
        self.add(|open| open.shared.push((Arc::clone(connection), Instant::now())));
    }

    /// Its open streams go on, and it gets no more.
    pub fn retire(&self, connection: &Arc<http2::Connection>) {
        self.0.lock().shared.retain(|(other, _)| !Arc::ptr_eq(other, connection));
    }

    fn add(self: &Arc<Self>, add: impl FnOnce(&mut Open)) {
        let mut open = self.0.lock();
        add(&mut open);
        let needs_sweeper = !std::mem::replace(&mut open.is_swept, true);
        drop(open);
        // A body may be dropped while the runtime shuts down.
        if needs_sweeper && let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(sweep(Arc::downgrade(self)));
        }
    }
}

/// Closes every client's idle connections, to free their files. True if some are free at once.
pub fn close_all_idle() -> bool {
    let all: Vec<_> = ALL.lock().iter().filter_map(Weak::upgrade).collect();
    let take_idle = |reusable: &Arc<Reusable>| {
        let mut open = reusable.0.lock();
        open.shared.retain(|(connection, _)| Arc::strong_count(connection) > 1);
        std::mem::take(&mut open.idle)
    };
    all.iter().flat_map(take_idle).count() > 0
}

/// Closes what has been idle for too long, until the client is dropped.
async fn sweep(reusable: Weak<Reusable>) {
    loop {
        tokio::time::sleep(SWEEP_INTERVAL).await;
        let Some(reusable) = reusable.upgrade() else { return };
        let (mut open, now) = (reusable.0.lock(), Instant::now());
        open.shared.retain_mut(|(connection, used)| {
            if Arc::strong_count(connection) > 1 {
                *used = now;
            }
            !connection.is_spent() && now - *used < IDLE_TIMEOUT
        });
        let aged = open.idle.partition_point(|(_, used)| now - *used >= IDLE_TIMEOUT);
        let aged: Vec<_> = open.idle.drain(..aged).collect();
        // Closing thousands takes a while, which requests needn't wait out.
        drop(open);
        drop(aged);
    }
}
