//! Has the reference score one answer. Live samples, probes and `check` all come through here.

pub mod plain;
pub mod probe;
mod tokens;

use plumbline_canonicalizer::{FormatName, Prompt, image_urls};
use plumbline_fleet::backend::Backend;
use plumbline_fleet::model::Model;
use plumbline_fleet::tokenize;
use plumbline_protocol::dialect;
use plumbline_protocol::json::RequestJson;
use plumbline_request::observer::Generated;
use plumbline_verdict::protocol::{PositionScores, ScoreRequest, Scores};
use plumbline_verdict::{
    AnswerEvidence, Candidate, Divergence, Sampler, TokenCertainty, Tolerance,
};

use crate::reference::{Reference, Skip};
use probe::{FirstToken, PromptUsed};
use tokens::Tokens;

/// Above the top-k of every server's defaults.
const ANSWER_TOP: usize = 64;
/// A reference in bf16 adds noise of its own.
const NOISY_REFERENCE: f64 = 1.5;

/// One request as a backend got it, and what came back.
pub struct Case<'a> {
    pub backend: &'a Backend,
    pub request: &'a RequestJson,
    pub prompt: &'a Prompt,
    /// Whether the request carries the canonical ids.
    pub is_forced: bool,
    pub used: PromptUsed,
    pub first_token: Option<FirstToken>,
    /// The reasoning and content that the answer continues.
    pub handed: &'a (String, String),
    pub answer: &'a Generated,
}

impl<'a> Case<'a> {
    /// For an answer from its start, to a prompt that the backend made by itself.
    pub fn new(
        backend: &'a Backend,
        request: &'a RequestJson,
        prompt: &'a Prompt,
        used: PromptUsed,
        answer: &'a Generated,
    ) -> Self {
        const NOTHING: &(String, String) = &(String::new(), String::new());
        Self {
            backend,
            request,
            prompt,
            is_forced: false,
            used,
            first_token: None,
            handed: NOTHING,
            answer,
        }
    }

    /// Asks the backend for its first token. Gives what the reply says of its prompt.
    pub async fn probe_first_token(&mut self, model: &Model) -> Result<PromptUsed, Skip> {
        let (first_token, used) =
            probe::first_token(self.backend, self.request, model.tokenizer()).await?;
        self.first_token = Some(first_token);
        Ok(used)
    }
}

pub struct Assessment {
    pub tolerance: Tolerance,
    pub first_token: Option<Comparison>,
    pub answer: Result<ScoredAnswer, Skip>,
}

pub struct Comparison {
    /// The backend's likeliest tokens, best first.
    pub candidates: Vec<(u32, Candidate)>,
    pub divergence: Divergence,
}

pub struct ScoredAnswer {
    pub evidence: AnswerEvidence,
    pub are_ids_exact: bool,
    pub ignored_stop: Option<usize>,
    pub positions: Vec<PositionScores>,
    context: Vec<u32>,
    certainties: Vec<TokenCertainty>,
    pub sampler: Sampler,
}

/// What no noise explains, so that one is enough.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flaw {
    NanLogprobs,
    ImpossibleToken,
    IgnoredStop,
}

impl Assessment {
    /// Whether the whole answer was scored, and nothing was found.
    pub fn is_clean(&self) -> bool {
        self.answer.is_ok() && self.score() == 0.0 && self.flaw(true).is_none()
    }

    /// From 0 to 1.
    pub fn score(&self) -> f64 {
        let first =
            self.first_token.as_ref().map_or(0.0, |first| first.divergence.score(self.tolerance));
        self.answer.as_ref().map_or(first, |answer| answer.evidence.score.max(first))
    }

    /// Text that we tokenized can mislead, so there an impossible token also needs the guard's alarm.
    pub fn flaw(&self, looped: bool) -> Option<Flaw> {
        if self.first_token.as_ref().is_some_and(|first| first.divergence == Divergence::NAN_LOGITS)
        {
            return Some(Flaw::NanLogprobs);
        }
        let answer = self.answer.as_ref().ok()?;
        let is_impossible =
            answer.evidence.impossible.is_some() && (answer.are_ids_exact || looped);
        (answer.ignored_stop.map(|_| Flaw::IgnoredStop))
            .or(is_impossible.then_some(Flaw::ImpossibleToken))
    }
}

impl ScoredAnswer {
    /// The evidence if the backend had sampled in another way.
    pub fn with(&self, sampler: &Sampler, tolerance: Tolerance) -> AnswerEvidence {
        AnswerEvidence::weigh(&self.context, &self.positions, &self.certainties, sampler, tolerance)
    }
}

/// Scores no more than `limit` tokens of the answer.
pub async fn assess(
    reference: &Reference,
    model: &Model,
    case: Case<'_>,
    limit: usize,
) -> Result<Assessment, Skip> {
    let Case { backend, request, prompt, .. } = case;
    let mut tolerance = backend.tolerance().unwrap_or(Tolerance::BITS_16);
    let listed = match &case.first_token {
        Some(FirstToken::Nan) => {
            let first_token =
                Some(Comparison { candidates: Vec::new(), divergence: Divergence::NAN_LOGITS });
            return Ok(Assessment { tolerance, first_token, answer: Err("nan") });
        }
        Some(FirstToken::Listed(listed)) => &listed[..],
        None => &[],
    };
    let endpoint = reference.endpoint().await?;
    if endpoint.is_vllm && backend.config.tolerance.is_none() {
        tolerance = Tolerance::new(tolerance.get() * NOISY_REFERENCE);
    }
    let token_ids = ids_used(&case, model).await?;
    let server = (backend.dialect(), backend.profile().sampler);
    let sampler = dialect::sampler(server, request, &model.sampling, &backend.config.sampling)
        .filter(|sampler| endpoint.can_replay(sampler));
    let tokens = match sampler {
        Some(_) => Tokens::of(model, &prompt.text, request, case.handed, case.answer, limit).await,
        None => Err("steered"),
    };
    let tokens =
        tokens.and_then(
            |tokens| if tokens.ids.len() > tokens.handed { Ok(tokens) } else { Err("no_text") },
        );
    if listed.is_empty()
        && let Err(skip) = tokens
    {
        return Err(skip);
    }

    let sampler = sampler.unwrap_or_default();
    let request = ScoreRequest {
        token_ids,
        top: 1,
        candidates: listed.iter().map(|&(id, _)| id).collect(),
        answer_ids: tokens.as_ref().map(|tokens| tokens.ids.clone()).unwrap_or_default(),
        answer_top: ANSWER_TOP,
        temperature: (!sampler.is_greedy()).then_some(sampler.temperature as f32),
        images: if prompt.media > 0 { images(request) } else { Vec::new() },
        ..ScoreRequest::default()
    };
    let mut scores = reference.score(&endpoint, &request).await?;
    let first_token = compare(listed, &scores, backend.profile().gives_logits);
    let answer = tokens.and_then(|tokens| {
        if scores.answer.len() != tokens.ids.len() {
            return Err("reference_failed");
        }
        let positions = scores.answer.split_off(tokens.handed);
        let certainties = tokens.certainties(model, &positions)?;
        let context = [&request.token_ids[..], &tokens.ids[..tokens.handed]].concat();
        let evidence =
            AnswerEvidence::weigh(&context, &positions, &certainties, &sampler, tolerance);
        let Tokens { are_exact, ignored_stop, .. } = tokens;
        Ok(ScoredAnswer {
            evidence,
            are_ids_exact: are_exact,
            ignored_stop,
            positions,
            context,
            certainties,
            sampler,
        })
    });
    match (first_token, answer) {
        (None, Err(skip)) => Err(skip),
        (first_token, answer) => Ok(Assessment { tolerance, first_token, answer }),
    }
}

/// The prompt as the backend had it, so that a difference in prompts isn't taken for one in logits.
async fn ids_used(case: &Case<'_>, model: &Model) -> Result<Vec<u32>, Skip> {
    let Case { backend, prompt, used, .. } = case;
    if !prompt.expanded {
        return Err("remote_media");
    }
    // Which way up the backend saw such an image, nothing tells.
    if prompt.exif_alternative.is_some() {
        return Err("rotated_image");
    }
    let mut ids = used.ids.clone();
    if ids.is_none() && !case.is_forced {
        ids = tokenize::prompt_ids(backend, case.request, prompt.media > 0).await;
    }
    let is_presumed = ids.is_none() && !case.is_forced;
    // The backend's date may be another, and the count wouldn't show it.
    if is_presumed && model.format() == Some(FormatName::Harmony) {
        return Err("unreported");
    }
    let ids = ids.unwrap_or_else(|| prompt.token_ids.clone());
    let agrees = match used.count {
        Some(count) => count == ids.len() as u64,
        None => {
            !is_presumed
                || (backend.profile().template_agrees
                    && prompt.media == 0
                    && !case.request.uses("tools"))
        }
    };
    if agrees { Ok(ids) } else { Err("prompt_differs") }
}

fn compare(listed: &[(u32, f64)], scores: &Scores, are_logits: bool) -> Option<Comparison> {
    let pair = |&(id, backend): &(u32, f64)| {
        let score = scores.candidates.iter().find(|score| score.id == id)?;
        Some((id, Candidate { backend, reference: score.logprob.into() }))
    };
    let mut candidates: Vec<_> = listed.iter().filter_map(pair).collect();
    if are_logits {
        // They are right up to a constant, which is taken to give them the reference's total.
        let best = candidates.first()?.1.backend;
        let total = |of: &dyn Fn(&Candidate) -> f64| {
            candidates.iter().map(|it| of(&it.1).exp()).sum::<f64>().ln()
        };
        let shift = total(&|it| it.reference) - total(&|it| it.backend - best) - best;
        candidates.iter_mut().for_each(|it| it.1.backend += shift);
    }
    let divergence = Divergence::of(&candidates.iter().map(|&(_, pair)| pair).collect::<Vec<_>>());
    (!candidates.is_empty()).then_some(Comparison { candidates, divergence })
}

/// If they can't be read there are none, and the reference refuses the prompt's image tokens.
fn images(request: &RequestJson) -> Vec<String> {
    image_urls(&String::from_utf8_lossy(&request.to_bytes())).unwrap_or_default()
}
