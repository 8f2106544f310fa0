//! A trusted server's answers to the exam, which another server is then held to. That takes no
//! weights, GPU or canonical prompt.

mod compare;
mod prompt;

use std::fs;
use std::io::Write;
use std::path::Path;
use std::time::SystemTime;

use futures_util::future::join_all;
use plumbline_common::text;
use plumbline_fleet::backend::Backend;
use plumbline_fleet::tokenize;
use plumbline_protocol::event::Finish;
use plumbline_protocol::json::RequestJson;
use plumbline_request::upstream::blame;
use plumbline_verdict::{ErrorCounts, position_error};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use compare::Comparison;

use crate::context::Audit;
use crate::exam::{self, Question, long};
use crate::scoring::probe::{self, Answered};

const FORMAT_VERSION: u64 = 1;
const MAX_BYTES: u64 = 16 << 20;
const MAX_QUESTIONS: usize = 64;
const ANSWER_TOKENS: u64 = 48;
/// Fewer would say too little of a server.
const FEWEST_QUESTIONS: usize = 4;

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    version: u64,
    recorded: String,
    engine: String,
    model: String,
    /// The errors between its own repeats, where they differed.
    spread: Vec<f64>,
    questions: Vec<Recorded>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Recorded {
    name: String,
    request: Value,
    /// One for each repeat.
    answers: Vec<Answer>,
    #[serde(flatten)]
    prompt: Prompt,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Prompt {
    prompt_ids: Option<Vec<u32>>,
    prompt_tokens: Option<u64>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Answer {
    text: String,
    /// It ended its turn within the limit.
    is_finished: bool,
    /// Empty if the server lists no logprobs.
    tokens: Vec<Token>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Token {
    text: String,
    /// The likeliest at its place, best first.
    top: Vec<(String, f64)>,
}

enum NoAnswer {
    Nan,
    Refused(String),
}

impl Baseline {
    pub fn read(path: &Path) -> Result<Self, String> {
        let read = || {
            let text = text::read_text(path, MAX_BYTES).map_err(|error| error.to_string())?;
            let not_one = |error| format!("it is no file from `check --record`: {error}");
            let file: Value = serde_json::from_str(&text).map_err(not_one)?;
            if let Some(version) = file["version"].as_u64().filter(|&it| it > FORMAT_VERSION) {
                return Err(format!(
                    "it has format version {version}, which is newer than this Plumbline"
                ));
            }
            let baseline: Self = serde_json::from_value(file).map_err(not_one)?;
            match baseline.questions.len() {
                FEWEST_QUESTIONS..=MAX_QUESTIONS => Ok(baseline),
                count => Err(format!(
                    "it has {count} questions, and must have {FEWEST_QUESTIONS} to {MAX_QUESTIONS}"
                )),
            }
        };
        read().map_err(|why| format!("cannot read the baseline {}: {why}", path.display()))
    }

    /// Leaves the old file or the new one, whatever fails.
    pub fn write(&self, path: &Path) -> Result<(), String> {
        let unfinished = path.with_extension(format!("{:08x}.tmp", fastrand::u32(..)));
        let write = || {
            let mut file = fs::File::create_new(&unfinished)?;
            file.write_all(&serde_json::to_vec(self)?)?;
            file.sync_all()?;
            fs::rename(&unfinished, path)
        };
        write().map_err(|error| {
            let _ = fs::remove_file(&unfinished);
            format!("cannot write {}: {error}", path.display())
        })
    }

    /// Asks each question three times: twice in company and once alone, which a server computes in other ways.
    pub async fn record(audit: &Audit, backend: &Backend) -> Result<Self, String> {
        let model = audit.generation.name_at(backend);
        let first = async |Question { name, request }| {
            let (answer, prompt) = ask(backend, &request).await.map_err(|why| (name, why))?;
            let request = serde_json::from_slice(&request.to_bytes()).unwrap_or_default();
            Ok(Recorded { name: name.to_owned(), request, answers: vec![answer], prompt })
        };
        tracing::info!("recording: round 1 of 3");
        let (short, long) = tokio::join!(
            join_all(exam::questions(&model).into_iter().map(first)),
            long::ask(audit, &model, first)
        );
        let (mut questions, mut refusal) = (Vec::new(), String::new());
        for asked in short.into_iter().chain(long) {
            match asked {
                Ok(recorded) => questions.push(recorded),
                Err((_, NoAnswer::Nan)) => {
                    return Err("the server's logprobs are NaN, so it makes no baseline".into());
                }
                Err((name, NoAnswer::Refused(why))) if refusal.is_empty() => {
                    refusal = format!("`{name}` got {why}")
                }
                Err(_) => {}
            }
        }
        if questions.len() < FEWEST_QUESTIONS {
            return Err(format!("the server answered too few questions for a baseline: {refusal}"));
        }
        let repeat = async |recorded: &mut Recorded| {
            let again = ask(backend, &RequestJson::from_value(&recorded.request)).await;
            recorded.answers.extend(again.ok().map(|(answer, _)| answer));
        };
        tracing::info!("recording: round 2 of 3");
        for recorded in &mut questions {
            repeat(recorded).await;
        }
        tracing::info!("recording: round 3 of 3");
        join_all(questions.iter_mut().rev().map(repeat)).await;

        let pairs = questions.iter().flat_map(|it| it.answers.windows(2));
        let spread =
            pairs.flat_map(|pair| pair[1].errors_beside(&pair[0])).filter(|&error| error > 0.0);
        Ok(Self {
            version: FORMAT_VERSION,
            recorded: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            engine: backend.profile().engine.clone(),
            model,
            spread: spread.map(|error| (error * 1e3).round() / 1e3).collect(),
            questions,
        })
    }

    pub fn describe(&self) -> String {
        format!("{} on {}, as of {}", self.model, self.engine, self.recorded)
    }

    pub fn has_logprobs(&self) -> bool {
        self.questions.iter().flat_map(|it| &it.answers).any(|answer| !answer.tokens.is_empty())
    }

    fn noise(&self) -> Option<plumbline_verdict::Noise> {
        const FEWEST_ERRORS: usize = 30;
        self.spread
            .iter()
            .copied()
            .collect::<ErrorCounts>()
            .noise()
            .filter(|_| self.spread.len() >= FEWEST_ERRORS)
    }
}

impl Answer {
    /// At each place that both reach by the same tokens.
    fn errors_beside(&self, trusted: &Self) -> Vec<f64> {
        let pairs = self.tokens.iter().zip(&trusted.tokens).take(self.shared_with(trusted) + 1);
        pairs.map_while(|(ours, theirs)| position_error(&ours.top, &theirs.top)).collect()
    }

    fn shared_with(&self, other: &Self) -> usize {
        self.tokens.iter().zip(&other.tokens).take_while(|(a, b)| a.text == b.text).count()
    }
}

/// The request as it is sent.
fn listing(backend: &Backend, request: &RequestJson) -> RequestJson {
    let mut listing = probe::answer_request(backend, request, ANSWER_TOKENS);
    if backend.may_ask_logprobs() && !backend.profile().gives_logits {
        // Tokens go by their text, which every server gives.
        listing.set("logprobs", true);
        listing.set("top_logprobs", probe::TOP);
    }
    listing
}

async fn ask(backend: &Backend, request: &RequestJson) -> Result<(Answer, Prompt), NoAnswer> {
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
