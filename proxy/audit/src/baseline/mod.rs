//! A trusted server's answers to the exam, which another server is then held to. That takes no
//! weights, GPU or canonical prompt.

pub mod asking;
mod compare;
pub mod prompt;

use std::fs;
use std::io::Write;
use std::path::Path;
use std::time::SystemTime;

use futures_util::future::join_all;
use plumbline_common::text;
use plumbline_fleet::backend::Backend;
use plumbline_protocol::json::RequestJson;
use plumbline_verdict::ErrorCounts;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use compare::Comparison;

use crate::context::Audit;
use crate::exam::{self, Question, long};
use asking::{Answer, NoAnswer, Prompt, ask};

const FORMAT_VERSION: u64 = 1;
const MAX_BYTES: u64 = 16 << 20;
const MAX_QUESTIONS: usize = 64;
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
