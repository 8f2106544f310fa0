//! Changes a running proxy's configuration. Open requests finish under the one they began with.

use std::sync::Arc;
use std::time::SystemTime;

use plumbline_config::Config;
use plumbline_net::error::Error;

use crate::state::{App, RefusedReload, model_for_now};

/// Changes the configuration of a running [`Proxy`](crate::Proxy).
pub struct Reloader(Arc<App>);

impl Reloader {
    pub(crate) fn new(app: Arc<App>) -> Self {
        Self(app)
    }

    /// Puts a newly read configuration in force. If it is an error, or can't be served, the old
    /// one stays.
    pub async fn apply<E: std::fmt::Display>(&self, read: Result<Config, E>) -> Result<(), Error> {
        let result = match read {
            Ok(config) => self.replace(config).await,
            Err(error) => Err(Error(format!("{error:#}"))),
        };
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let refused =
            result.as_ref().err().map(|error| RefusedReload { time, error: error.to_string() });
        self.0.refused_reload.store(refused.map(Arc::new));
        let metrics = &self.0.process.metrics;
        metrics.config_reloads.count([if result.is_ok() { "applied" } else { "refused" }]);
        metrics.config_valid.set([], result.is_ok());
        result
    }

    async fn replace(&self, mut config: Config) -> Result<(), Error> {
        config.validate().map_err(Error::from_cause)?;
        let _turn = self.0.turn_to_change().await;
        let old = Arc::clone(&self.0.latest().generation);
        keep("listen", &mut config.listen, &old.config.listen);
        keep("admin", &mut config.admin, &old.config.admin);
        keep("state_dir", &mut config.state_dir, &old.config.state_dir);
        let model = model_for_now(&config, old.model.clone()).await?;
        self.0.advance(config.into(), model)
    }
}

/// Holds on to a setting that only a restart can change.
fn keep<T: Clone + PartialEq>(key: &str, new: &mut T, old: &T) {
    if new != old {
        tracing::warn!(key, "this setting changes only at a restart");
        new.clone_from(old);
    }
}
