//! Asks a server for an answer with its logprobs and its prompt, in a form that needs no tokenizer.

use plumbline_fleet::backend::Backend;
use plumbline_fleet::tokenize;
use plumbline_protocol::event::Finish;
use plumbline_protocol::json::RequestJson;
use plumbline_request::upstream::blame;
use plumbline_verdict::position_error;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::scoring::probe::{self, Answered};

const ANSWER_TOKENS: u64 = 48;

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Prompt {
    pub prompt_ids: Option<Vec<u32>>,
    pub prompt_tokens: Option<u64>,
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub text: String,
    /// It ended its turn within the limit.
    pub is_finished: bool,
    /// Empty if the server lists no logprobs.
    pub tokens: Vec<Token>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub text: String,
    /// The likeliest at its place, best first.
    pub top: Vec<(String, f64)>,
}

pub enum NoAnswer {
    Nan,
    Refused(String),
}

impl Answer {
    /// At each place that both reach by the same tokens.
    pub fn errors_beside(&self, trusted: &Self) -> Vec<f64> {
        let pairs = self.tokens.iter().zip(&trusted.tokens).take(self.shared_with(trusted) + 1);
        pairs.map_while(|(ours, theirs)| position_error(&ours.top, &theirs.top)).collect()
    }

    pub fn shared_with(&self, other: &Self) -> usize {
        self.tokens.iter().zip(&other.tokens).take_while(|(a, b)| a.text == b.text).count()
    }
}

/// The request as it is sent.
pub fn listing(backend: &Backend, request: &RequestJson) -> RequestJson {
    let mut listing = probe::answer_request(backend, request, ANSWER_TOKENS);
    if backend.may_ask_logprobs() && !backend.profile().gives_logits {
        // Tokens go by their text, which every server gives.
        listing.set("logprobs", true);
        listing.set("top_logprobs", probe::TOP);
    }
    listing
}

pub async fn ask(backend: &Backend, request: &RequestJson) -> Result<(Answer, Prompt), NoAnswer> {
    let Answered { answer, used, logprobs } =
        match probe::answer_as_is(backend, &listing(backend, request)).await {
            Ok(answered) => answered,
            Err(why)
                if why
                    .split_once(": ")
                    .is_some_and(|(_, body)| blame::says_nan(body.as_bytes())) =>
            {
                return Err(NoAnswer::Nan);
            }
            Err(_) => {
                probe::answer(backend, request, ANSWER_TOKENS).await.map_err(NoAnswer::Refused)?
            }
        };
    if logprobs.first().is_some_and(|entry| entry["logprob"].is_null()) {
        return Err(NoAnswer::Nan);
    }
    let prompt_ids = match used.ids {
        Some(ids) => Some(ids),
        None => tokenize::prompt_ids(backend, request, false)
            .await
            .filter(|ids| used.count == Some(ids.len() as u64)),
    };
    let calls = answer.calls.iter().flat_map(|call| [call.name.as_str(), &call.arguments]);
    let answer = Answer {
        text: [answer.reasoning.as_str(), &answer.content].into_iter().chain(calls).collect(),
        is_finished: answer.finish == Some(Finish::Stop),
        tokens: logprobs.iter().map_while(token).collect(),
    };
    Ok((answer, Prompt { prompt_ids, prompt_tokens: used.count }))
}

/// Parts of characters, and special tokens, may all have one text. So none of those is listed.
fn token(entry: &Value) -> Option<Token> {
    let is_distinct = |text: &&str| !text.is_empty() && !text.contains('\u{FFFD}');
    let rival = |it: &Value| {
        Some((it["token"].as_str().filter(is_distinct)?.to_owned(), it["logprob"].as_f64()?))
    };
    let mut top: Vec<_> = entry["top_logprobs"].as_array()?.iter().filter_map(rival).collect();
    top.sort_by(|a, b| b.1.total_cmp(&a.1));
    let mut seen = std::collections::HashSet::new();
    top.retain(|(text, _)| seen.insert(text.clone()));
    let text = entry["token"].as_str().filter(|text| !text.contains('\u{FFFD}'))?;
    Some(Token { text: text.to_owned(), top })
}
