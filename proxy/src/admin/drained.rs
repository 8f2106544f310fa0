//! `GET /drained`: answered once the engine beside us can be stopped without cutting a stream.
//!
//! It is the engine's preStop hook. The kubelet runs that when the pod goes, at the same time as
//! the hook that signals us, but also before it restarts a sick engine in a pod that stays. So
//! this only watches: a shutdown that it began would outlive the restart.

use std::time::Duration;

use http::StatusCode;
use tokio::time::{sleep, timeout};

use super::TEXT;
use crate::backend::State;
use crate::body::{Response, reply};
use crate::shared::{Current, Shared};

/// For a signal that is on its way.
const SIGNAL_PATIENCE: Duration = Duration::from_secs(5);
const INTERVAL: Duration = Duration::from_millis(100);

pub async fn wait(current: &Current) -> Response {
    let shared = current.get();
    let idle = async {
        sleep(SIGNAL_PATIENCE).await;
        let falls_idle = async {
            while !is_idle(&current.get()) {
                sleep(INTERVAL).await;
            }
        };
        let is_idle = timeout(shared.config.shutdown.timeout, falls_idle).await.is_ok();
        if shared.lifecycle.is_stopping() {
            // More requests may come until the listener has closed.
            std::future::pending::<()>().await;
        }
        is_idle
    };
    let (status, text) = tokio::select! {
        () = shared.lifecycle.drained() => (StatusCode::OK, "drained\n"),
        is_idle = idle => if is_idle {
            (StatusCode::OK, "idle\n")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "still busy, and not shutting down\n")
        },
    };
    reply(status, TEXT, text)
}

/// What is open on a backend that is down has nothing to lose.
fn is_idle(shared: &Shared) -> bool {
    shared.fleet.serving().all(|backend| backend.in_flight() == 0 || backend.state() == State::Down)
}
