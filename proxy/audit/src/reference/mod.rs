//! The client of the reference: our own, over the scoring protocol, or a trusted vLLM.

mod supervisor;
mod trusted;

use std::path::Path;
use std::time::Duration;

use http::HeaderMap;
use plumbline_config::{BaseUrl, Config, Mode, Secret};
use plumbline_net::client::{HttpClient, Reply, SendError};
use plumbline_net::error::Error;
use plumbline_net::headers;
use plumbline_verdict::protocol::{Rounding, SCORE_PATH, ScoreRequest, Scores, TokenScore};
use plumbline_verdict::{Sampler, position_error};
use serde_json::Value;
use tokio::sync::watch;

use crate::noise::{self, Allowance, LearnedNoise};

/// On a shared GPU, the reference rests for most of a long prompt's time.
const SCORE_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const CHECK_TIMEOUT: Duration = Duration::from_secs(10);
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// How many of a server's likeliest tokens are compared at each position of an answer.
pub(crate) const COMPARED: usize = 5;

/// Why something could not be scored. It is a metric's label.
pub(crate) type Skip = &'static str;

#[derive(Clone, PartialEq, Eq)]
enum Availability {
    /// Nothing is sampled, or there is no model.
    Off,
    /// Not up yet. Samples wait for it, as far as the queue holds them.
    Starting,
    Up(Endpoint),
    /// Samples are skipped.
    Down,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Endpoint {
    pub url: BaseUrl,
    pub is_vllm: bool,
}

impl Endpoint {
    /// vLLM gives logprobs, but a repetition penalty works on logits, and a hot sampler on the
    /// whole vocabulary.
    pub(crate) fn can_replay(&self, sampler: &Sampler) -> bool {
        !self.is_vllm || (sampler.repetition_penalty == 1.0 && sampler.temperature <= 1.0)
    }
}

pub struct Reference {
    availability: watch::Sender<Availability>,
    /// Why our own would not load the model, when it last tried.
    problem: watch::Sender<Option<String>>,
    client: HttpClient,
    key: Option<Secret>,
    max_tokens: Option<usize>,
    pub(crate) noise: LearnedNoise,
}

impl Reference {
    pub(crate) fn new(config: &Config) -> Result<Self, Error> {
        let availability =
            if is_wanted(config) { Availability::Starting } else { Availability::Off };
        Ok(Self {
            availability: watch::Sender::new(availability),
            problem: watch::Sender::new(None),
            client: HttpClient::new(config.shadow.tls.as_ref())?,
            key: config.shadow.key.clone(),
            max_tokens: config.shadow.max_tokens,
            noise: LearnedNoise::default(),
        })
    }

    /// Whether two configurations mean the same reference, which then needs no restart.
    pub(crate) fn is_same(old: &Config, new: &Config) -> bool {
        let (a, b) = (&old.shadow, &new.shadow);
        is_wanted(old) == is_wanted(new)
            && (&a.url, &a.key, &a.tls, a.max_tokens) == (&b.url, &b.key, &b.tls, b.max_tokens)
            && supervisor::arguments(old) == supervisor::arguments(new)
    }

    /// Runs it, or follows the health of one that someone else runs, for ever. `program` is the
    /// `plumbline` binary, which is started after `ready`.
    pub async fn keep_up(&self, config: &Config, program: &Path, ready: impl Future<Output = ()>) {
        match &config.shadow.url {
            _ if !self.is_on() => {}
            Some(url) => self.watch(url).await,
            None => {
                ready.await;
                supervisor::supervise(self, config, program).await;
            }
        }
    }

    /// The same for a check, which has no use for a second start.
    pub(crate) async fn run_once(&self, config: &Config, program: &Path) {
        match &config.shadow.url {
            Some(url) => self.watch(url).await,
            None => drop(supervisor::run_once(self, config, program, &[]).await),
        }
        self.give_up();
    }

    /// Lets whatever waits for it go on without it.
    pub fn give_up(&self) {
        self.availability.send_replace(Availability::Down);
    }

    pub fn is_on(&self) -> bool {
        *self.availability.borrow() != Availability::Off
    }

    pub(crate) fn is_starting(&self) -> bool {
        *self.availability.borrow() == Availability::Starting
    }

    pub fn is_up(&self) -> bool {
        matches!(*self.availability.borrow(), Availability::Up(_))
    }

    /// Why it would not load the model, if that is why it is down.
    pub fn problem(&self) -> Option<String> {
        self.problem.borrow().clone()
    }

    /// Why no sample can be scored, however long it waits.
    pub fn why_not(&self) -> Option<String> {
        let off = || "the reference is off: set `shadow.sample` above 0".to_owned();
        self.problem().or((!self.is_on()).then(off))
    }

    pub fn status(&self) -> &'static str {
        match *self.availability.borrow() {
            Availability::Off => "off",
            Availability::Starting => "starting",
            Availability::Up(_) => "up",
            Availability::Down => "down",
        }
    }

    /// Where it is, once it has started.
    pub(crate) async fn endpoint(&self) -> Result<Endpoint, Skip> {
        let mut availability = self.availability.subscribe();
        match availability
            .wait_for(|availability| *availability != Availability::Starting)
            .await
            .as_deref()
        {
            Ok(Availability::Up(endpoint)) => Ok(endpoint.clone()),
            _ => Err("no_reference"),
        }
    }

    /// Of a prompt and its answer together.
    pub(crate) fn max_tokens(&self) -> Option<usize> {
        self.max_tokens.or(self.is_vllm().then_some(trusted::DEFAULT_MAX_TOKENS))
    }

    fn is_vllm(&self) -> bool {
        matches!(*self.availability.borrow(), Availability::Up(Endpoint { is_vllm: true, .. }))
    }

    /// What live samples are allowed now. `None` until something is known.
    pub fn allowed_noise(&self, allowance: Allowance) -> Option<plumbline_verdict::Noise> {
        match allowance {
            Allowance::Tolerance(noise) => Some(noise),
            Allowance::Rounding(rounding) => {
                Some(self.noise.of(rounding)?.max(allowance.least(self.is_vllm())))
            }
        }
    }

    pub(crate) async fn score(
        &self,
        endpoint: &Endpoint,
        request: &ScoreRequest,
    ) -> Result<Scores, Skip> {
        if self
            .max_tokens()
            .is_some_and(|limit| request.token_ids.len() + request.answer_ids.len() > limit)
        {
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

    /// The errors of a healthy server at each position of `request`, whose `exact` scores are given.
    /// Empty if this reference can't show them.
    pub(crate) async fn rounding_errors(
        &self,
        endpoint: &Endpoint,
        request: &ScoreRequest,
        exact: &Scores,
        rounding: Rounding,
    ) -> Result<Vec<f64>, Skip> {
        if endpoint.is_vllm {
            let errors =
                self.errors_between_runs(endpoint, &request.token_ids).await.into_iter().flatten();
            return Ok(errors.map(|error| error * noise::times_bf16(rounding)).collect());
        }
        let request = ScoreRequest {
            rounding: Some(rounding),
            top: COMPARED,
            answer_top: COMPARED,
            routed_experts: None,
            ..request.clone()
        };
        let rounded = self.score(endpoint, &request).await?;
        let pairs = lists(&rounded).zip(lists(exact)).filter(|_| rounded.rounding.is_some());
        Ok(pairs.filter_map(|(rounded, exact)| position_error(&rounded, &exact)).collect())
    }

    /// vLLM rounds in one way as it generates, and in another as it reads the same tokens again.
    async fn errors_between_runs(&self, endpoint: &Endpoint, prompt: &[u32]) -> Option<Vec<f64>> {
        let reply =
            self.post(&endpoint.url, trusted::PATH, trusted::generation(prompt)).await.ok()?;
        let (answer_ids, generated) = trusted::generated(&reply)?;
        let request =
            ScoreRequest { token_ids: prompt.to_vec(), answer_ids, ..ScoreRequest::default() };
        let read = self.score(endpoint, &request).await.ok()?;
        generated
            .iter()
            .zip(lists(&read))
            .map(|(generated, read)| position_error(&pairs(generated), &read))
            .collect()
    }

    async fn watch(&self, url: &BaseUrl) {
        loop {
            let reply = self.call(url, "/v1/models", None, CHECK_TIMEOUT).await;
            if let Err(SendError::Exhausted(_)) = reply {
                tokio::time::sleep(CHECK_INTERVAL).await;
                continue;
            }
            let models = reply.ok().and_then(|reply| reply.json());
            let is_vllm = models.map(|models| models["data"][0]["owned_by"] == "vllm");
            let now = is_vllm.map_or(Availability::Down, |is_vllm| {
                Availability::Up(Endpoint { url: url.clone(), is_vllm })
            });
            match (self.availability.send_replace(now.clone()) != now, is_vllm) {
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

/// The likeliest tokens at each position. Without an answer there is one.
fn lists(scores: &Scores) -> impl Iterator<Item = Vec<(u32, f64)>> {
    let later = scores.answer.iter().map(|position| &position.top);
    later.chain(scores.answer.is_empty().then_some(&scores.top)).map(|top| pairs(top))
}

pub(crate) fn pairs(top: &[TokenScore]) -> Vec<(u32, f64)> {
    top.iter().map(|token| (token.id, token.logprob.into())).collect()
}

fn is_wanted(config: &Config) -> bool {
    config.model.is_some() && config.samples() && config.mode != Mode::Bypass
}
