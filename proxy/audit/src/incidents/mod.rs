//! The record of each loop, broken answer, rescue and conviction.
//!
//! An incident is stored as soon as its answer has ended, and amended when the reference's scores or an
//! exam's result come in. That happens on another thread: a disk that is slow, full or read-only costs
//! incidents and nothing else.

mod incident;
mod listing;
mod store;
mod words;

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use plumbline_config::Config;
use plumbline_metrics::Metrics;
use plumbline_protocol::request::Content;
use plumbline_request::exchange::Exchange;
use tokio::sync::{Notify, watch};

pub(crate) use incident::scores;
pub use incident::{Answer, Call, Incident, KINDS, Text};
pub use listing::{Filter, Listing, Summary};
pub use store::Store;

/// What may wait to be written. A conviction always may.
const MAX_WAITING: usize = 8192;
const MAX_WAITING_BYTES: usize = 256 << 20;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

enum Job {
    /// Its request is put in on the thread that writes, since it may be large.
    Add(Box<Incident>, Option<Content>),
    Amend(String, Box<dyn FnOnce(&mut Incident) + Send>),
}

pub struct Incidents {
    store: Arc<Mutex<Store>>,
    jobs: Mutex<VecDeque<(Job, usize)>>,
    /// How many jobs aren't done, and their size.
    undone: watch::Sender<(usize, usize)>,
    arrived: Notify,
    metrics: Arc<Metrics>,
}

impl Incidents {
    pub(crate) fn new(config: &Config, metrics: Arc<Metrics>) -> Self {
        let store = Arc::new(Mutex::new(Store::new(config.state_dir.as_deref())));
        Self {
            store,
            jobs: Mutex::default(),
            undone: watch::Sender::default(),
            arrived: Notify::new(),
            metrics,
        }
    }

    /// With the request of `exchange`, if its plan keeps requests.
    pub(crate) fn add(&self, incident: Incident, exchange: Option<&Exchange>) {
        let content = exchange.filter(|it| it.plan.keep_requests).map(|it| it.as_it_came().content);
        let content = content.filter(|it| it.json().is_some());
        let size = content.as_ref().map_or(0, Content::size) + incident.text_bytes();
        let (waiting, bytes) = *self.undone.borrow();
        match incident.kind == "conviction"
            || (waiting < MAX_WAITING && bytes + size <= MAX_WAITING_BYTES)
        {
            true => self.queue(Job::Add(Box::new(incident), content), size),
            false => self.metrics.incidents.count(["dropped"]),
        }
    }

    pub(crate) fn amend(&self, id: String, edit: impl FnOnce(&mut Incident) + Send + 'static) {
        if self.undone.borrow().0 < 2 * MAX_WAITING {
            self.queue(Job::Amend(id, Box::new(edit)), 0);
        }
    }

    fn queue(&self, job: Job, size: usize) {
        self.undone.send_modify(|(count, bytes)| (*count, *bytes) = (*count + 1, *bytes + size));
        self.jobs.lock().push_back((job, size));
        self.arrived.notify_one();
    }

    /// Waits, but not for long, until all that has been added is stored.
    pub async fn flush(&self) {
        let mut undone = self.undone.subscribe();
        let _ =
            tokio::time::timeout(FLUSH_TIMEOUT, undone.wait_for(|&(count, _)| count == 0)).await;
    }

    /// Runs `work` off the threads that carry streams.
    pub async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Store) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let store = Arc::clone(&self.store);
        tokio::task::spawn_blocking(move || work(&mut store.lock())).await?
    }

    /// Stores what is added, for ever.
    pub(crate) async fn write_queued(&self, max_size: impl Fn() -> u64) {
        let mut failed_last_time = false;
        loop {
            let next = self.jobs.lock().pop_front();
            let (Some((job, size)), cap) = (next, max_size()) else {
                if tokio::time::timeout(store::SCAN_INTERVAL, self.arrived.notified())
                    .await
                    .is_err()
                {
                    let cap = max_size();
                    let _ = self.with_store(move |store| store.tidy(cap)).await;
                    self.arrived.notified().await;
                }
                continue;
            };
            let is_new = matches!(job, Job::Add(..));
            let result = self.with_store(move |store| job.run(store, cap)).await;
            if is_new {
                self.metrics.incidents.count([if result.is_ok() { "written" } else { "failed" }]);
            }
            if let Some(error) = result.as_ref().err().filter(|_| !failed_last_time) {
                tracing::warn!(%error, "cannot write incidents");
            }
            failed_last_time = result.is_err();
            self.undone
                .send_modify(|(count, bytes)| (*count, *bytes) = (*count - 1, *bytes - size));
        }
    }
}

impl Job {
    fn run(self, store: &mut Store, max_size: u64) -> io::Result<()> {
        match self {
            Self::Add(mut incident, content) => {
                // One huge request must not push out every other incident.
                let fits = |bytes: usize| bytes as u64 <= store.cap(max_size) / 4;
                if !fits(incident.text_bytes()) {
                    incident
                        .remove_text("The answers are over a quarter of the room for incidents.");
                }
                match content {
                    Some(it) if fits(it.size()) => {
                        incident.request = serde_json::from_slice(&it.to_bytes()).ok()
                    }
                    Some(_) => {
                        incident.left_out =
                            Some("The request is over a quarter of the room for incidents.".into())
                    }
                    None => {}
                }
                store.write(&incident, max_size)
            }
            Self::Amend(id, edit) => match store.read(&id) {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                read => {
                    let mut incident = read?;
                    edit(&mut incident);
                    store.write(&incident, max_size)
                }
            },
        }
    }
}
