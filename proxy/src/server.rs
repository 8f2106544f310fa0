//! A proxy's life: start-up, its background tasks, and shutdown.

use std::collections::HashSet;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use plumbline_config::Config;
use tokio::task::{AbortHandle, JoinSet};

use crate::listener::{Listeners, Stop};
use crate::reload::Reloader;
use crate::shadow::Shadow;
use crate::shared::{Current, Error, Shared};
use crate::{backend, canonical, court, deferred, incidents, rollout, shadow};

/// A proxy that holds its ports and is ready to run.
pub struct Proxy {
    listeners: Listeners,
    current: Current,
    program: PathBuf,
}

impl Proxy {
    /// Opens both listeners and loads the model's tokenizer files. No backend need be up.
    ///
    /// `program` is the `plumbline` binary, which is run for a supervised reference.
    pub async fn bind(config: Config, program: PathBuf) -> Result<Self, Error> {
        config.validate().map_err(Error::from_cause)?;
        let listeners = Listeners::open(&config)?;
        Ok(Self { listeners, current: Current::new(Shared::new(config).await?), program })
    }

    /// Where clients connect, and where the admin routes are.
    pub fn addresses(&self) -> io::Result<(SocketAddr, SocketAddr)> {
        self.listeners.addresses()
    }

    /// A handle that changes the configuration while the proxy runs.
    pub fn reloader(&self) -> Reloader {
        Reloader::new(self.current.clone())
    }

    /// Serves until `stop` completes, then lets open requests finish.
    pub async fn run(self, stop: impl Future<Output = Stop>) {
        let Self { listeners, current, program } = self;
        let mut tasks = JoinSet::new();
        tokio::select! {
            () = listeners.serve(&current, stop) => {}
            () = keep_tasks(&mut tasks, &current, program) => {}
        }
        tasks.shutdown().await;
    }
}

/// Starts the background tasks, and those that each reload calls for. It never returns.
async fn keep_tasks(tasks: &mut JoinSet<()>, current: &Current, program: PathBuf) {
    tasks.spawn(canonical::verify_queued(Arc::clone(&current.get().verifier)));
    tasks.spawn(incidents::write_filed(current.clone()));
    tasks.spawn(deferred::run(current.clone()));
    tasks.spawn(rollout::run(current.clone()));
    let mut watched = HashSet::new();
    let mut running: Option<(Arc<Shadow>, AbortHandle)> = None;
    loop {
        let shared = current.get();
        // A backend's tasks end by themselves once it has left the configuration.
        let ids: HashSet<usize> = shared.fleet.all().iter().map(|backend| backend.id).collect();
        for &id in ids.difference(&watched) {
            tasks.spawn(backend::monitor(current.clone(), id));
            tasks.spawn(court::attend(current.clone(), id));
        }
        watched = ids;
        if let Some((old, task)) = running.take_if(|(old, _)| !Arc::ptr_eq(old, &shared.shadow)) {
            task.abort();
            old.close();
        }
        running.get_or_insert_with(|| {
            let config = Arc::clone(&shared.config);
            let work =
                shadow::run(Arc::clone(&shared.shadow), config, current.clone(), program.clone());
            (Arc::clone(&shared.shadow), tasks.spawn(work))
        });
        current.replaced(&shared).await;
        while tasks.try_join_next().is_some() {}
    }
}
