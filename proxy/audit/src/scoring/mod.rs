//! Has the reference score one answer. Live samples, probes and `check` all come through here.

mod assessment;
mod grammar;
pub mod plain;
pub mod probe;
mod routes;
mod tokens;
mod turn;

use plumbline_canonicalizer::{FormatName, Prompt, image_urls};
use plumbline_fleet::backend::Backend;
use plumbline_fleet::model::Model;
use plumbline_fleet::tokenize;
use plumbline_protocol::dialect;
use plumbline_protocol::json::RequestJson;
use plumbline_protocol::request::is_constrained;
use plumbline_request::observer::Generated;
use plumbline_verdict::protocol::{ScoreRequest, Scores};
use plumbline_verdict::{
    AnswerEvidence, Candidate, Divergence, ErrorCounts, position_error, typical_error,
};
use serde_json::Value;

pub use assessment::{Assessment, Comparison, Flaw, LogprobErrors, ScoredAnswer, WRONG_SCORE};

use crate::noise::Allowance;
use crate::reference::{self, Endpoint, Reference, Skip};
use probe::{Answered, FirstToken, PromptUsed};
use tokens::Tokens;

/// Above the top-k of every server's defaults.
const ANSWER_TOP: usize = 64;
/// An opening tag that a template wrote is among so many of the prompt's last tokens.
const OPENING_TOKENS: usize = 8;
/// From this much evidence for the mean test on, a sample's own noise is looked at.
const NOTABLE_EVIDENCE: f64 = 1.5;
/// Fewer positions say too little of one sample's noise.
const FEWEST_POSITIONS: usize = 8;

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
    /// For one of our own questions, the answer's logprobs, of which there may be none.
    own_question: Option<&'a [Value]>,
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
            own_question: None,
        }
    }

    /// It is allowed the noise that it shows by itself, in which no client has a hand.
    pub fn of_question(
        backend: &'a Backend,
        request: &'a RequestJson,
        prompt: &'a Prompt,
        answered: &'a Answered,
    ) -> Self {
        let case = Self::new(backend, request, prompt, answered.used.clone(), &answered.answer);
        Self { own_question: Some(&answered.logprobs), ..case }
    }

    /// Whether any of the answer can be told apart from a parser's or a grammar's work.
    pub async fn is_readable(&self, model: &Model) -> bool {
        Tokens::of(model, &self.prompt.text, self.request, self.handed, self.answer, usize::MAX)
            .await
            .is_ok()
    }

    /// Asks the backend for its first token. Gives what the reply says of its prompt.
    pub async fn probe_first_token(&mut self, model: &Model) -> Result<PromptUsed, Skip> {
        // Its logprobs would come after the grammar's mask.
        if is_constrained(self.request) {
            return Err("constrained");
        }
        let (first_token, used) =
            probe::first_token(self.backend, self.request, model.tokenizer()).await?;
        self.first_token = Some(first_token);
        Ok(used)
    }
}

/// The canonical prompt. For a model that has none, one that leaves the ids to the backend.
pub async fn prompt_of(model: &Model, request: &RequestJson) -> Result<Prompt, String> {
    match model.unknown_format {
        Some(_) => Ok(Prompt { expanded: true, ..Prompt::default() }),
        None => model.render(request).await,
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
    let mut assessment = Assessment {
        noise: Allowance::of(&backend.config).unmeasured(),
        first_token: None,
        answer: Err("nan"),
        logprobs: LogprobErrors::default(),
    };
    let listed = match &case.first_token {
        Some(FirstToken::Nan) => {
            let nan = Comparison { candidates: Vec::new(), divergence: Divergence::NAN_LOGITS };
            return Ok(Assessment { first_token: Some(nan), ..assessment });
        }
        Some(FirstToken::Listed(listed)) => &listed[..],
        None => &[],
    };
    let endpoint = reference.endpoint().await?;
    let token_ids = ids_used(&case, model).await?;
    let server = (backend.dialect(), backend.profile().sampler);
    let sampler = dialect::sampler(server, request, &model.sampling, &backend.config.sampling)
        .filter(|sampler| endpoint.can_replay(sampler));
    let ending = &token_ids[token_ids.len().saturating_sub(OPENING_TOKENS)..];
    let ending = model.tokenizer().decode(ending, false).unwrap_or_default();
    let text = if prompt.text.is_empty() { &ending } else { &prompt.text };
    let tokens = match sampler {
        Some(_) => Tokens::of(model, text, request, case.handed, case.answer, limit).await,
        None => Err("steered"),
    };
    if listed.is_empty()
        && let Err(skip) = tokens
    {
        return Err(skip);
    }

    let sampler = sampler.unwrap_or_default();
    let request = ScoreRequest {
        token_ids,
        top: probe::TOP,
        candidates: listed.iter().map(|&(id, _)| id).collect(),
        answer_ids: tokens.as_ref().map(|tokens| tokens.ids.clone()).unwrap_or_default(),
        answer_top: ANSWER_TOP,
        temperature: (!sampler.is_greedy()).then_some(sampler.temperature as f32),
        images: if prompt.media > 0 { images(request) } else { Vec::new() },
        rounding: None,
        routed_experts: case.used.routes.clone(),
    };
    let scores = reference.score(&endpoint, &request).await?;
    assessment.first_token = compare(listed, &scores, backend.profile().gives_logits);
    assessment.answer = tokens.and_then(|tokens| {
        if scores.answer.len() != tokens.ids.len() {
            return Err("reference_failed");
        }
        let mut positions = scores.answer[tokens.handed..].to_vec();
        Ok(ScoredAnswer {
            evidence: AnswerEvidence::default(),
            are_ids_exact: tokens.are_exact,
            ignored_stop: tokens.ignored_stop,
            certainties: tokens.certainties(model, &mut positions, &sampler)?,
            positions,
            context: [&request.token_ids[..], &tokens.ids[..tokens.handed]].concat(),
            sampler,
            noise: assessment.noise,
        })
    });
    if let (None, Err(skip)) = (&assessment.first_token, &assessment.answer) {
        return Err(skip);
    }
    // Some servers list logprobs only after the temperature, the penalties or a grammar.
    if sampler.is_greedy() && !sampler.has_penalties() && !is_constrained(case.request) {
        assessment.logprobs.backend = logprob_errors(&case, model, &scores);
    }
    allow_noise(&mut assessment, &case, (reference, &endpoint), (&request, &scores)).await?;
    Ok(assessment)
}

/// Up to the first place where the backend's tokens and ours part.
fn logprob_errors(case: &Case<'_>, model: &Model, scores: &Scores) -> Vec<f64> {
    let entries = case.own_question.filter(|_| !case.backend.profile().gives_logits);
    let pairs = entries.unwrap_or_default().iter().zip(&scores.answer);
    let errors = pairs.map_while(|(entry, position)| {
        probe::token_id(entry, model.tokenizer()).filter(|&id| id == position.token.id)?;
        let listed = probe::identified(entry["top_logprobs"].as_array()?, model.tokenizer());
        position_error(&listed, &reference::pairs(&position.top))
    });
    errors.collect()
}

/// Weighs an assessment under the noise that its backend is allowed.
///
/// That takes a second prefill, with rounding. A live sample gets one while the model's noise is
/// being learned, and if it looks bad, since some prompts are much noisier than others.
async fn allow_noise(
    assessment: &mut Assessment,
    case: &Case<'_>,
    (reference, endpoint): (&Reference, &Endpoint),
    (request, exact): (&ScoreRequest, &Scores),
) -> Result<(), Skip> {
    let allowance = Allowance::of(&case.backend.config);
    let (least, unmeasured) = (allowance.least(endpoint.is_vllm), allowance.unmeasured());
    let learned = || reference.allowed_noise(allowance).unwrap_or(least.max(unmeasured));
    assessment.allow(learned());
    assessment.logprobs.allowed = assessment.noise.typical;
    let Allowance::Rounding(rounding) = allowance else { return Ok(()) };

    let learns = case.own_question.is_some() || reference.noise.wants_more(rounding);
    let observation = assessment.observation();
    let looks_bad = observation.score > 0.0
        || observation.mild > NOTABLE_EVIDENCE
        || assessment.flaw(true).is_some();
    if !learns && !looks_bad {
        return Ok(());
    }
    let errors = reference.rounding_errors(endpoint, request, exact, rounding).await?;
    if learns {
        reference.noise.add(rounding, &errors);
    }
    let counts: ErrorCounts = errors.iter().copied().collect();
    let Some((own, quantiles)) = counts.noise().zip(counts.quantiles()) else { return Ok(()) };
    assessment.allow(match case.own_question {
        Some(_) => own.max(least),
        None if looks_bad && errors.len() >= FEWEST_POSITIONS => quantiles.max(learned()),
        None => learned(),
    });
    let compared = errors.len().min(assessment.logprobs.backend.len().max(FEWEST_POSITIONS));
    assessment.logprobs.allowed =
        typical_error(&errors[..compared]).unwrap_or(0.0).max(least.typical);
    assessment.hold_choices_to_logprobs();
    Ok(())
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
    if is_presumed && model.unknown_format.is_some() {
        return Err("unknown_format");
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
