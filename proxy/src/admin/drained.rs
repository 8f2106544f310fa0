//! `GET /drained`: answered once the engine beside us can be stopped without cutting a stream.
//!
//! It is the engine's preStop hook. The kubelet runs that when the pod goes, at the same time as
//! the hook that signals us, but also before it restarts a sick engine in a pod that stays. So
//! this only watches: a shutdown that it began would outlive the restart.

use std::time::Duration;

use http::StatusCode;
use plumbline_fleet::health::State;
use plumbline_net::body::{Response, reply};
use tokio::time::{sleep, timeout};

use super::TEXT;
use crate::state::{App, Configured};

/// For a signal that is on its way.
const SIGNAL_WAIT: Duration = Duration::from_secs(5);
const INTERVAL: Duration = Duration::from_millis(100);

pub async fn wait(app: &App) -> Response {
    let configured = app.latest();
    let idle = async {
        sleep(SIGNAL_WAIT).await;
        let falls_idle = async {
            while !is_idle(&app.latest()) {
                sleep(INTERVAL).await;
            }
        };
        let is_idle =
            timeout(configured.generation.config.shutdown.timeout, falls_idle).await.is_ok();
        if app.process.lifecycle.is_stopping() {
            // More requests may come until the listener has closed.
            std::future::pending::<()>().await;
        }
        is_idle
    };
    let (status, text) = tokio::select! {
        () = app.process.lifecycle.drained() => (StatusCode::OK, "drained\n"),
        is_idle = idle => if is_idle {
            (StatusCode::OK, "idle\n")
        } else {
            (StatusCode::SERVICE_UNAVAILABLE, "still busy, and not shutting down\n")
        },
    };
    reply(status, TEXT, text)
}

/// What is open on a backend that is down has nothing to lose.
fn is_idle(configured: &Configured) -> bool {
    configured
        .generation
        .fleet
        .serving()
        .all(|backend| backend.in_flight() == 0 || backend.state() == State::Down)
}
