//! Generation: a prompt in, and a step out for each token. It knows nothing of HTTP.

mod sampler;
mod text;

use plumbline_canonicalizer::Tokenizer;
use plumbline_kernels::Model;
use plumbline_verdict::protocol::TokenScore;

use crate::Result;
use sampler::Sampler;
pub use sampler::Sampling;
use text::Text;

/// The prompt goes in by pieces of this size, so that a client that has left is soon noticed.
const PREFILL_TOKENS: usize = 256;

/// What to generate, already checked.
pub struct GenerationParams {
    pub prompt: Vec<u32>,
    pub max_tokens: usize,
    pub sampling: Sampling,
    /// How many alternatives to give with each token, if logprobs are wanted at all.
    pub top_logprobs: Option<usize>,
    /// The model's own ends of turn.
    pub eos_ids: Vec<u32>,
    pub stop_token_ids: Vec<u32>,
    pub stop: Vec<String>,
    pub include_stop: bool,
    pub skip_special_tokens: bool,
}

pub struct Step {
    pub id: u32,
    /// The text that this token settled, which may be none, or include some that was held back.
    pub text: String,
    pub logprobs: Option<Logprobs>,
    pub finish: Option<Finish>,
}

/// The model's own, before any penalty or temperature.
pub struct Logprobs {
    pub token: TokenScore,
    pub top: Vec<TokenScore>,
}

pub enum Finish {
    EndOfTurn,
    StopToken(u32),
    StopString(String),
    Length,
}

/// Where the steps go.
pub trait StepSink {
    fn is_closed(&self) -> bool;
    /// Returns whether the step was taken.
    fn push(&mut self, step: Step) -> bool;
}

/// Generates until a step has a `finish`, or the sink is closed.
pub fn generate(
    model: &dyn Model,
    tokenizer: &Tokenizer,
    params: &GenerationParams,
    sink: &mut impl StepSink,
) -> Result<()> {
    let mut decoder = model.decoder()?;
    let mut logits = Vec::new();
    for piece in params.prompt.chunks(PREFILL_TOKENS) {
        if sink.is_closed() {
            return Ok(());
        }
        logits = decoder.extend(piece)?;
    }

    let mut sampler = Sampler::new(params.sampling, &params.prompt);
    let mut text = Text::new(&params.stop, params.include_stop);
    for count in 1..=params.max_tokens {
        let id = sampler.pick(&logits)?;
        let stop_token = if params.eos_ids.contains(&id) {
            Some(Finish::EndOfTurn)
        } else {
            params.stop_token_ids.contains(&id).then_some(Finish::StopToken(id))
        };
        let hidden = (stop_token.is_some() && !params.include_stop)
            || (params.skip_special_tokens && tokenizer.is_special(id));
        let bytes = tokenizer.token_bytes(id).filter(|_| !hidden).unwrap_or_default();
        let stop_string = text.push(bytes).map(|stop| Finish::StopString(stop.to_owned()));
        let finish =
            stop_string.or(stop_token).or((count == params.max_tokens).then_some(Finish::Length));

        let last = finish.is_some();
        let logprobs = params.top_logprobs.map(|top| sampler::logprobs(&logits, id, top));
        let text = if last { text.take_all() } else { text.take_settled() };
        if !sink.push(Step { id, text, logprobs, finish }) || last {
            break;
        }
        logits = decoder.extend(&[id])?;
    }
    Ok(())
}
