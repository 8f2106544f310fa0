//! The commands that run no proxy, and judge answers by the same relay as one does.

use std::path::Path;
use std::sync::Arc;

use futures_util::{FutureExt, Stream};
use plumbline_audit::check::Options as CheckOptions;
use plumbline_audit::replay::{self, Relaying};
use plumbline_config::Config;
use plumbline_net::error::Error;
use plumbline_protocol::saved::SavedRequest;
use plumbline_relay::Relay;
use plumbline_verdict::report::Report;

/// Checks the first backend of `config`. `program` is the `plumbline` binary, which is run for the reference.
pub async fn check(
    config: Config,
    program: &Path,
    options: CheckOptions<'_>,
) -> Result<Report, Error> {
    plumbline_audit::check::check(config, (program, relaying()), options).await
}

/// Holds the backend of each later configuration to the first's. `done` is called after each request.
pub async fn replay(
    configs: Vec<Config>,
    program: &Path,
    requests: impl Stream<Item = SavedRequest>,
    options: &replay::Options,
    done: impl Fn(),
) -> Result<replay::Report, Error> {
    replay::replay(configs, (program, relaying()), requests, options, done).await
}

fn relaying() -> Relaying {
    let relay = Arc::new(Relay::new(&Config::default(), None));
    Arc::new(move |exchange, observer| {
        let relay = Arc::clone(&relay);
        async move { relay.answer(exchange, observer).await }.boxed()
    })
}
