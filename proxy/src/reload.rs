//! Changes a running proxy's configuration. Open requests finish under the one they began with.

use plumbline_config::Config;

use crate::shared::{Current, Error};

/// Changes the configuration of a running [`Proxy`](crate::Proxy).
pub struct Reloader(Current);

impl Reloader {
    pub(crate) fn new(current: Current) -> Self {
        Self(current)
    }

    /// Puts a newly read configuration in force. If it is an error, or can't be served, nothing
    /// changes but the metrics.
    pub async fn apply<E: std::fmt::Display>(&self, read: Result<Config, E>) -> Result<(), Error> {
        let result = match read {
            Ok(config) => self.replace(config).await,
            Err(error) => Err(Error(format!("{error:#}"))),
        };
        let metrics = &self.0.get().metrics;
        metrics.config_reloads.count([if result.is_ok() { "applied" } else { "refused" }]);
        metrics.config_valid.set([], result.is_ok());
        result
    }

    async fn replace(&self, mut config: Config) -> Result<(), Error> {
        config.validate().map_err(Error::from_cause)?;
        let _turn = self.0.turn_to_change().await;
        let old = self.0.get();
        keep("listen", &mut config.listen, &old.config.listen);
        keep("admin", &mut config.admin, &old.config.admin);
        keep("state_dir", &mut config.state_dir, &old.config.state_dir);
        self.0.set(old.successor(config.into()).await?);
        Ok(())
    }
}

/// Holds on to a setting that only a restart can change.
fn keep<T: Clone + PartialEq>(key: &str, new: &mut T, old: &T) {
    if new != old {
        tracing::warn!(key, "this setting changes only at a restart");
        new.clone_from(old);
    }
}
