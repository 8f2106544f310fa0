//! A proxy's life: start-up, serving, and shutdown.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use plumbline_config::Config;
use plumbline_net::error::Error;
use plumbline_net::lifecycle::Stop;
use plumbline_net::listener::Listeners;
use tokio::task::JoinSet;

use crate::reload::Reloader;
use crate::state::App;
use crate::{admin, stack, tasks};

/// A proxy that holds its ports and is ready to run.
pub struct Proxy {
    listeners: Listeners,
    app: Arc<App>,
    program: PathBuf,
}

impl Proxy {
    /// Opens both listeners and loads the model's tokenizer files. No backend need be up.
    ///
    /// `program` is the `plumbline` binary, which is run for a supervised reference.
    pub async fn bind(config: Config, program: PathBuf) -> Result<Self, Error> {
        config.validate().map_err(Error::from_cause)?;
        let listeners = Listeners::open(&config)?;
        Ok(Self { listeners, app: Arc::new(App::new(config).await?), program })
    }

    /// Where clients connect, and where the admin routes are.
    pub fn addresses(&self) -> io::Result<(SocketAddr, SocketAddr)> {
        self.listeners.addresses()
    }

    /// A handle that changes the configuration while the proxy runs.
    pub fn reloader(&self) -> Reloader {
        Reloader::new(Arc::clone(&self.app))
    }

    /// Serves until `stop` completes, then lets open requests finish.
    pub async fn run(self, stop: impl Future<Output = Stop>) {
        let Self { listeners, app, program } = self;
        let (clients, admin) = (stack::service(Arc::clone(&app)), admin::service(Arc::clone(&app)));
        let mut running = JoinSet::new();
        tokio::select! {
            () = listeners.serve(app.clone(), &app.process.lifecycle, clients, admin, stop) => {}
            () = tasks::keep_running(&mut running, &app, program) => {}
        }
        app.latest().audit.incidents.flush().await;
        running.shutdown().await;
    }
}
