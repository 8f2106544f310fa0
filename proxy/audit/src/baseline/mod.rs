//! A trusted server's answers to the exam, which another server is then held to. That takes no
//! weights, GPU or canonical prompt.

pub mod asking;
pub mod prompt;

use std::fs;
use std::io::Write;
use std::path::Path;
use std::time::SystemTime;

use plumbline_common::text;
use plumbline_verdict::ErrorCounts;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use asking::{Answer, Prompt};

const FORMAT_VERSION: u64 = 1;
const MAX_BYTES: u64 = 16 << 20;
const MAX_QUESTIONS: usize = 64;
/// Fewer would say too little of a server.
pub const FEWEST_QUESTIONS: usize = 4;

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    version: u64,
    recorded: String,
    engine: String,
    model: String,
    /// The errors between its own repeats, where they differed.
    spread: Vec<f64>,
    pub questions: Vec<Recorded>,
}

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Recorded {
    pub name: String,
    pub request: Value,
    /// One for each repeat.
    pub answers: Vec<Answer>,
    #[serde(flatten)]
    pub prompt: Prompt,
}

impl Baseline {
    pub fn read(path: &Path) -> Result<Self, String> {
        let text = text::read_text(path, MAX_BYTES).map_err(|error| error.to_string());
        text.and_then(|text| Self::parse(&text))
            .map_err(|why| format!("cannot read the baseline {}: {why}", path.display()))
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        let not_one = |error| format!("it is no file from `check --record`: {error}");
        let file: Value = serde_json::from_str(text).map_err(not_one)?;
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

    pub fn new(engine: String, model: String, questions: Vec<Recorded>) -> Self {
        let pairs = questions.iter().flat_map(|it| it.answers.windows(2));
        let spread =
            pairs.flat_map(|pair| pair[1].errors_beside(&pair[0])).filter(|&error| error > 0.0);
        Self {
            version: FORMAT_VERSION,
            recorded: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            engine,
            model,
            spread: spread.map(|error| (error * 1e3).round() / 1e3).collect(),
            questions,
        }
    }

    pub fn describe(&self) -> String {
        format!("{} on {}, as of {}", self.model, self.engine, self.recorded)
    }

    pub fn has_logprobs(&self) -> bool {
        self.questions.iter().flat_map(|it| &it.answers).any(|answer| !answer.tokens.is_empty())
    }

    pub fn noise(&self) -> Option<plumbline_verdict::Noise> {
        const FEWEST_ERRORS: usize = 30;
        self.spread
            .iter()
            .copied()
            .collect::<ErrorCounts>()
            .noise()
            .filter(|_| self.spread.len() >= FEWEST_ERRORS)
    }
}
