//! The client of the scoring protocol.

use std::time::Duration;

use http::HeaderMap;
use plumbline_config::BaseUrl;
use plumbline_verdict::protocol::{SCORE_PATH, ScoreRequest, Scores};
use tokio::sync::watch;

use crate::backend::HttpClient;

/// A long prompt on a CPU, or on a twentieth of a GPU, takes minutes.
const SCORE_TIMEOUT: Duration = Duration::from_secs(600);
const CHECK_TIMEOUT: Duration = Duration::from_secs(5);
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, PartialEq, Eq)]
pub enum Standing {
    /// Nothing is sampled, or there is no model.
    Off,
    /// Not up yet. Samples wait for it, as far as the queue holds them.
    Starting,
    Up(BaseUrl),
    /// Samples are skipped.
    Down,
}

impl Standing {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Starting => "starting",
            Self::Up(_) => "up",
            Self::Down => "down",
        }
    }
}

pub struct Reference<'a> {
    pub client: HttpClient,
    pub standing: &'a watch::Sender<Standing>,
}

impl Reference<'_> {
    /// Where it is, once it has started. The error is a reason to skip a sample.
    pub async fn address(&self) -> Result<BaseUrl, &'static str> {
        let mut standing = self.standing.subscribe();
        match standing.wait_for(|standing| *standing != Standing::Starting).await.as_deref() {
            Ok(Standing::Up(url)) => Ok(url.clone()),
            _ => Err("no_reference"),
        }
    }

    pub async fn score(
        &self,
        url: &BaseUrl,
        request: &ScoreRequest,
    ) -> Result<Scores, &'static str> {
        let body = serde_json::to_vec(request).map_err(|_| "reference_failed")?;
        let reply =
            self.client.call(url, SCORE_PATH, HeaderMap::new(), Some(body.into()), SCORE_TIMEOUT);
        let reply = reply.await.map_err(|_| "no_reference")?;
        if reply.status.is_client_error() {
            return Err("reference_refused");
        }
        reply.json().and_then(|json| serde_json::from_value(json).ok()).ok_or("reference_failed")
    }

    /// Follows the health of a reference that someone else runs, for ever.
    pub async fn watch(&self, url: &BaseUrl) {
        loop {
            let reply =
                self.client.call(url, "/health", HeaderMap::new(), None, CHECK_TIMEOUT).await;
            let is_up = reply.is_ok_and(|reply| reply.status.is_success());
            let now = if is_up { Standing::Up(url.clone()) } else { Standing::Down };
            match (self.standing.send_replace(now.clone()) != now, is_up) {
                (true, true) => tracing::info!(%url, "the reference is up"),
                (true, false) => tracing::warn!(%url, "the reference is down; samples are skipped"),
                (false, _) => {}
            }
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    }
}
