//! Between the scoring protocol and a device's batches.

use plumbline_kernels::{self as kernels, MAX_TOP, Readout, Routes, Sequence};
use plumbline_verdict::protocol::{
    PositionScores, RoutedExperts, ScoreRequest, Scores, TokenScore,
};

use crate::{Error, Result, rounding};

const MAX_CANDIDATES: usize = 1024;
const MAX_IMAGES: usize = 256;
/// The most entries in all of an answer's `top` lists: some 35 MiB of JSON.
const MAX_ANSWER_ENTRIES: usize = 1 << 20;
/// Keeps `logit / temperature` far from overflow. Anything colder is greedy decoding.
pub const MIN_TEMPERATURE: f32 = 1e-5;

/// What a model can take.
#[derive(Clone, Copy)]
pub struct Limits {
    pub vocab: usize,
    pub context: usize,
    /// Of an image, of a video and of audio.
    pub placeholder_ids: [Option<u32>; 3],
}

impl Limits {
    pub fn check(&self, request: &ScoreRequest) -> Result<()> {
        let ScoreRequest { token_ids, candidates, answer_ids, .. } = request;
        let [image, video, audio] = self.placeholder_ids;
        let placeholder_ids = [image.filter(|_| request.images.is_empty()), video, audio];
        Self { placeholder_ids, ..*self }.check_prompt(token_ids, answer_ids.len())?;
        at_most("the number of images", request.images.len(), MAX_IMAGES)?;
        self.check_ids(candidates)?;
        self.check_ids(answer_ids)?;
        at_most("top", request.top, MAX_TOP)?;
        at_most("answer_top", request.answer_top, MAX_TOP)?;
        at_most("the number of candidates", candidates.len(), MAX_CANDIDATES)?;
        let entries = answer_ids.len() * request.answer_top;
        at_most("answer_top times the answer's length", entries, MAX_ANSWER_ENTRIES)?;
        match request.temperature {
            Some(temperature) if !(MIN_TEMPERATURE..f32::INFINITY).contains(&temperature) => {
                Err(Error::Request(format!(
                    "temperature is {temperature}, but must be at least {MIN_TEMPERATURE}"
                )))
            }
            _ => Ok(()),
        }
    }

    /// Checks a prompt that `answer` more tokens will follow.
    pub fn check_prompt(&self, prompt: &[u32], answer: usize) -> Result<()> {
        let (length, context) = (prompt.len(), self.context);
        if length == 0 {
            return Err(Error::Request("the prompt has no tokens".into()));
        }
        if length.saturating_add(answer) > context {
            let answer =
                if answer > 0 { format!(" and the answer {answer}") } else { String::new() };
            return Err(Error::Request(format!(
                "the maximum context length is {context} tokens, but the prompt has {length}{answer}"
            )));
        }
        if let Some(id) = self.placeholder_ids.iter().flatten().find(|id| prompt.contains(id)) {
            return Err(Error::Request(format!(
                "token id {id} stands for an image, a video or audio, and none came with the prompt"
            )));
        }
        self.check_ids(prompt)
    }

    fn check_ids(&self, ids: &[u32]) -> Result<()> {
        match ids.iter().find(|&&id| id as usize >= self.vocab) {
            Some(id) => Err(Error::Request(format!(
                "token id {id} is outside the vocabulary of {}",
                self.vocab
            ))),
            None => Ok(()),
        }
    }
}

pub fn at_most(name: &str, value: usize, max: usize) -> Result<()> {
    if value > max {
        return Err(Error::Request(format!("{name} is {value}, but may be at most {max}")));
    }
    Ok(())
}

/// The tokens that go through the model: nothing is asked about what follows an answer's last.
pub fn tokens(ScoreRequest { token_ids, answer_ids, .. }: &ScoreRequest) -> Vec<u32> {
    [token_ids, &answer_ids[..answer_ids.len().saturating_sub(1)]].concat()
}

/// A checked request's sequence. Each readout chooses the answer's token last, if there is one.
pub fn sequence(request: &ScoreRequest) -> Sequence {
    let ScoreRequest { token_ids, answer_ids, .. } = request;
    let temperature = request.temperature.unwrap_or(1.0);
    let readouts = (0..answer_ids.len().max(1)).map(|index| {
        let mut chosen = if index == 0 { request.candidates.clone() } else { Vec::new() };
        chosen.extend(answer_ids.get(index));
        Readout { position: token_ids.len() - 1 + index, chosen, temperature }
    });
    let routes =
        request.routed_experts.clone().map(|RoutedExperts { start, layers, top_k, experts }| {
            Routes { start, layers, top_k, experts }
        });
    Sequence { tokens: tokens(request), readouts: readouts.collect(), images: None, routes }
}

/// Reads the device's answer to [`sequence`].
pub fn scores(request: &ScoreRequest, mut rows: Vec<kernels::Scores>) -> Result<Scores> {
    if request.rounding.is_some() {
        rows.iter_mut().for_each(rounding::round_logits);
    }
    let first = rows.first().ok_or_else(|| kernels::Error::Lost("it returned no scores".into()))?;
    let candidates = request.candidates.iter().copied().zip(first.chosen.iter().copied());
    let answer = request.answer_ids.iter().zip(&rows).map(|(&id, row)| {
        Ok(PositionScores {
            token: token_score(row, (id, row.chosen.last().copied().unwrap_or(f32::NAN)))?,
            top: top(row, request.answer_top)?,
            log_sum_exp: row.log_sum_exp,
            tempered_log_sum_exp: finite(row.tempered_log_sum_exp)?,
        })
    });
    Ok(Scores {
        top: top(first, request.top)?,
        candidates: candidates.map(|token| token_score(first, token)).collect::<Result<_>>()?,
        answer: answer.collect::<Result<_>>()?,
        rounding: request.rounding,
    })
}

fn top(row: &kernels::Scores, count: usize) -> Result<Vec<TokenScore>> {
    finite(row.log_sum_exp)?;
    row.top.iter().take(count).map(|&token| token_score(row, token)).collect()
}

fn token_score(row: &kernels::Scores, (id, logit): (u32, f32)) -> Result<TokenScore> {
    Ok(TokenScore { id, logprob: finite(logit - row.log_sum_exp)? })
}

fn finite(value: f32) -> Result<f32> {
    if value.is_finite() { Ok(value) } else { Err(Error::NotFinite) }
}
