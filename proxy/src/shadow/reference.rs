//! The client of the reference: our own, over the scoring protocol, or a trusted vLLM.

use std::time::Duration;

use http::HeaderMap;
use plumbline_config::{BaseUrl, Config, Secret};
use plumbline_verdict::Sampler;
use plumbline_verdict::protocol::{SCORE_PATH, ScoreRequest, Scores};
use serde_json::Value;
use tokio::sync::watch;

use super::probe::Skip;
use super::trusted;
use crate::backend::{HttpClient, Reply, SendError};
use crate::headers;

/// A long prompt on a CPU, or on a twentieth of a GPU, takes minutes.
const SCORE_TIMEOUT: Duration = Duration::from_secs(600);
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Clone, PartialEq, Eq)]
pub enum Standing {
    /// Nothing is sampled, or there is no model.
    Off,
    /// Not up yet. Samples wait for it, as far as the queue holds them.
    Starting,
    Up(Endpoint),
    /// Samples are skipped.
    Down,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Endpoint {
    pub url: BaseUrl,
    pub is_vllm: bool,
}

impl Endpoint {
    /// vLLM gives logprobs, but a repetition penalty works on logits, and a hot sampler on the
    /// whole vocabulary.
    pub fn can_replay(&self, sampler: &Sampler) -> bool {
        !self.is_vllm || (sampler.repetition_penalty == 1.0 && sampler.temperature <= 1.0)
    }
}

pub struct Reference {
    pub standing: watch::Sender<Standing>,
    client: HttpClient,
    key: Option<Secret>,
    max_tokens: Option<usize>,
}

impl Reference {
    pub fn new(config: &Config, client: HttpClient, is_on: bool) -> Self {
        let standing = watch::Sender::new(if is_on { Standing::Starting } else { Standing::Off });
        Self {
            standing,
            client,
            key: config.shadow.key.clone(),
            max_tokens: config.shadow.max_tokens,
        }
    }

    /// Lets whatever waits for it go on without it.
    pub fn give_up(&self) {
        self.standing.send_replace(Standing::Down);
    }

    pub fn is_on(&self) -> bool {
        *self.standing.borrow() != Standing::Off
    }

    pub fn is_up(&self) -> bool {
        matches!(*self.standing.borrow(), Standing::Up(_))
    }

    pub fn status(&self) -> &'static str {
        match *self.standing.borrow() {
            Standing::Off => "off",
            Standing::Starting => "starting",
            Standing::Up(_) => "up",
            Standing::Down => "down",
        }
    }

    /// Where it is, once it has started.
    pub async fn endpoint(&self) -> Result<Endpoint, Skip> {
        let mut standing = self.standing.subscribe();
        match standing.wait_for(|standing| *standing != Standing::Starting).await.as_deref() {
            Ok(Standing::Up(endpoint)) => Ok(endpoint.clone()),
            _ => Err("no_reference"),
        }
    }

    pub async fn score(&self, endpoint: &Endpoint, request: &ScoreRequest) -> Result<Scores, Skip> {
        let limit = self.max_tokens.or(endpoint.is_vllm.then_some(trusted::DEFAULT_MAX_TOKENS));
        if limit.is_some_and(|limit| request.token_ids.len() + request.answer_ids.len() > limit) {
            return Err("too_long");
        }
        let scores = if endpoint.is_vllm {
            let reply = self.post(&endpoint.url, trusted::PATH, trusted::request(request)?).await?;
            trusted::scores(request, &reply)
        } else {
            let body = serde_json::to_value(request).map_err(|_| "reference_failed")?;
            serde_json::from_value(self.post(&endpoint.url, SCORE_PATH, body).await?).ok()
        };
        scores.ok_or("reference_failed")
    }

    /// Follows the health of a reference that someone else runs, for ever.
    pub async fn watch(&self, url: &BaseUrl) {
        loop {
            let reply = self.call(url, "/v1/models", None, CHECK_TIMEOUT).await;
            let models = reply.ok().and_then(|reply| reply.json());
            let is_vllm = models.map(|models| models["data"][0]["owned_by"] == "vllm");
            let now = is_vllm.map_or(Standing::Down, |is_vllm| {
                Standing::Up(Endpoint { url: url.clone(), is_vllm })
            });
            match (self.standing.send_replace(now.clone()) != now, is_vllm) {
                (true, Some(is_vllm)) => tracing::info!(%url, is_vllm, "the reference is up"),
                (true, None) => {
                    tracing::warn!(%url, "the reference is down, or refuses shadow.key; samples are skipped")
                }
                (false, _) => {}
            }
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    }

    async fn post(&self, url: &BaseUrl, path: &str, body: Value) -> Result<Value, Skip> {
        let reply =
            self.call(url, path, Some(body), SCORE_TIMEOUT).await.map_err(|_| "no_reference")?;
        reply.json().ok_or(if reply.status.is_client_error() {
            "reference_refused"
        } else {
            "reference_failed"
        })
    }

    async fn call(
        &self,
        url: &BaseUrl,
        path: &str,
        body: Option<Value>,
        timeout: Duration,
    ) -> Result<Reply, SendError> {
        let mut headers = HeaderMap::new();
        if let Some(key) = &self.key {
            headers::set_key(&mut headers, key.expose());
        }
        self.client
            .call(url, path, headers, body.map(|body| body.to_string().into()), timeout)
            .await
    }
}
