//! The model's template and tokenizer, used off the async threads.

use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use plumbline_canonicalizer::{Canonicalizer, FormatName, ModelFiles, Prompt, Settings, Tokenizer};
use plumbline_config::{Config, Mode, Sampling};
use plumbline_net::error::Error;
use plumbline_protocol::json::RequestJson;
use plumbline_protocol::think::{self, Stretch, Tags};
use plumbline_verdict::Vocabulary;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tower::BoxError;

/// Waiting for a turn and working together. Past it the request goes through as it came.
const TIMEOUT: Duration = Duration::from_secs(10);
/// More jobs than cores, so that a few slow renders don't queue the quick ones.
const JOBS_PER_CORE: usize = 4;

pub struct Model {
    canonicalizer: Arc<Canonicalizer>,
    turns: Arc<Semaphore>,
    /// Some end-of-turn id is missing from `generation_config.json`, where servers look for them.
    pub has_undeclared_stop_ids: bool,
    /// The defaults in `generation_config.json`.
    pub sampling: Sampling,
    /// How it marks its reasoning, if it has tokens for that.
    pub think_tags: Option<Tags>,
    /// The commit of a Hugging Face model.
    pub revision: Option<String>,
    /// Why no chat request has a canonical prompt, if the model's format is not known.
    pub unknown_format: Option<String>,
    inputs: Inputs,
}

/// All that the operator says about a model.
#[derive(PartialEq)]
struct Inputs {
    config: plumbline_config::Model,
    template: Option<String>,
    profile: Option<Vec<u8>>,
}

impl Model {
    /// Reads the files of the model that `config` names, unless it needs none.
    pub async fn load(
        config: &Config,
        loaded: Option<Arc<Self>>,
    ) -> Result<Option<Arc<Self>>, Error> {
        let Some(model) = config.model.clone().filter(|_| config.mode != Mode::Bypass) else {
            return Ok(None);
        };
        let reading = tokio::task::spawn_blocking(move || Self::read(model, loaded));
        let model = reading.await.map_err(Error::from_cause)?;
        model.map(Some).map_err(|error| Error::from_cause(&*error))
    }

    /// Gives `loaded` back if it came from the same settings and files.
    fn read(
        config: plumbline_config::Model,
        loaded: Option<Arc<Self>>,
    ) -> Result<Arc<Self>, BoxError> {
        let profile = config.profile.as_ref().and_then(|path| std::fs::read(path).ok());
        let inputs = Inputs { template: config.template_text()?, profile, config };
        if let Some(loaded) = loaded.filter(|loaded| loaded.inputs == inputs) {
            return Ok(loaded);
        }
        let config = &inputs.config;
        let files = ModelFiles::open_at(&config.source, config.revision.as_deref())?;
        let settings = Settings {
            template: inputs.template.clone(),
            template_kwargs: config.template_kwargs.clone(),
            profile: config.profile.clone(),
        };
        let canonicalizer = Canonicalizer::load(&files, settings)?;
        let unknown_format = canonicalizer.unknown_format().map(|error| error.to_string());
        if let Some(why) = &unknown_format {
            tracing::warn!("chat prompts are neither compared nor enforced: {why}");
        }
        let generation = files.json("generation_config.json")?.unwrap_or_default();
        let is_declared = |&id: &u32| match &generation["eos_token_id"] {
            Value::Array(ids) => ids.iter().any(|declared| *declared == id),
            declared => *declared == id,
        };
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let mut sampling = Sampling::default();
        sampling.temperature = generation["temperature"].as_f64();
        sampling.top_k = generation["top_k"].as_i64();
        sampling.top_p = generation["top_p"].as_f64();
        sampling.min_p = generation["min_p"].as_f64();
        sampling.repetition_penalty = generation["repetition_penalty"].as_f64();
        sampling.presence_penalty = generation["presence_penalty"].as_f64();
        sampling.frequency_penalty = generation["frequency_penalty"].as_f64();
        // The cache keeps a commit's files in `snapshots/COMMIT`.
        let folder = files
            .get(canonicalizer.tokenizer().file())?
            .and_then(|file| Some(file.parent()?.to_owned()));
        let snapshot = folder
            .filter(|folder| folder.parent().is_some_and(|above| above.ends_with("snapshots")));
        Ok(Arc::new(Self {
            sampling,
            unknown_format,
            think_tags: think_tags(&canonicalizer),
            revision: snapshot.and_then(|folder| Some(folder.file_name()?.to_str()?.to_owned())),
            has_undeclared_stop_ids: !canonicalizer.stop_ids().iter().all(is_declared),
            canonicalizer: Arc::new(canonicalizer),
            turns: Arc::new(Semaphore::new(cores * JOBS_PER_CORE)),
            inputs,
        }))
    }

    pub async fn render(&self, request: &RequestJson) -> Result<Prompt, String> {
        let mut request = request.clone();
        self.work(move |canonicalizer| {
            request.respell();
            Ok(canonicalizer.canonicalize(str::from_utf8(&request.to_bytes())?)?)
        })
        .await
    }

    pub async fn encode(&self, text: String) -> Option<Vec<u32>> {
        self.work(move |canonicalizer| Ok(canonicalizer.tokenizer().encode(&text)?)).await.ok()
    }

    /// The ids of an answer. Its text never becomes a control token, and its tags stay tokens.
    pub async fn encode_answer(&self, stretches: Vec<Stretch>) -> Option<Vec<u32>> {
        let encode = move |canonicalizer: &Canonicalizer| {
            let (tokenizer, text) = (canonicalizer.tokenizer(), think::joined(&stretches));
            let usual = tokenizer.encode(&text)?;
            let mut tags = Vec::new();
            for stretch in &stretches {
                if let Stretch::Tag(tag) = stretch {
                    tags.extend(tokenizer.encode(tag)?);
                }
            }
            let is_special = |id: &&u32| tokenizer.is_special(**id);
            if usual.iter().filter(is_special).eq(tags.iter().filter(is_special)) {
                return Ok(usual);
            }
            if !tags.iter().any(|id| is_special(&id)) {
                return Ok(tokenizer.encode_as_text(&text)?);
            }
            let mut ids = Vec::new();
            for stretch in &stretches {
                ids.extend(match stretch {
                    Stretch::Text(text) => tokenizer.encode_as_text(text)?,
                    Stretch::Tag(tag) => tokenizer.encode(tag)?,
                });
            }
            // Some vocabularies put a space before each text that is encoded alone.
            let is_same = tokenizer.decode(&ids, false)? == tokenizer.decode(&usual, false)?;
            if is_same { Ok(ids) } else { Err("the stretches don't add up".into()) }
        };
        self.work(encode).await.ok()
    }

    /// How many control tokens a server would find in `text`.
    pub async fn control_tokens_in(&self, text: String) -> Option<usize> {
        let ids = self.encode(text).await?;
        Some(ids.into_iter().filter(|&id| self.tokenizer().is_special(id)).count())
    }

    pub fn is_control_token(&self, word: &str) -> bool {
        self.tokenizer().is_special_text(word)
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        self.canonicalizer.tokenizer()
    }

    pub fn stop_ids(&self) -> &[u32] {
        self.canonicalizer.stop_ids()
    }

    pub fn has_profile(&self) -> bool {
        self.canonicalizer.has_profile()
    }

    /// The maker's format, if prompts come from one.
    pub fn format(&self) -> Option<FormatName> {
        self.canonicalizer.format()
    }

    pub(crate) fn has_variants(&self) -> bool {
        self.canonicalizer.has_variants()
    }

    pub fn has_thinking_switch(&self) -> bool {
        self.canonicalizer.has_thinking_switch()
    }

    pub(crate) async fn work<T: Send + 'static>(
        &self,
        job: impl FnOnce(&Canonicalizer) -> Result<T, BoxError> + Send + 'static,
    ) -> Result<T, String> {
        let canonicalizer = Arc::clone(&self.canonicalizer);
        let done = async {
            let turn = Arc::clone(&self.turns).acquire_owned().await?;
            let holding_turn = move || {
                let _turn = turn;
                job(&canonicalizer)
            };
            tokio::task::spawn_blocking(holding_turn).await?
        };
        let result =
            tokio::time::timeout(TIMEOUT, done).await.unwrap_or_else(|late| Err(late.into()));
        result.map_err(|error: BoxError| error.to_string())
    }
}

/// The vocabulary says which tags, and the template how they are spaced.
fn think_tags(canonicalizer: &Canonicalizer) -> Option<Tags> {
    const THOUGHT: &str = "PlumblineProbeThought";
    let has_token =
        |it: &Tags| canonicalizer.tokenizer().id_of_bytes(it.marker.as_bytes()).is_some();
    let tags = think::FAMILIES.into_iter().find(has_token)?;
    let render = |messages: Value, is_finished: bool| {
        let thinking = json!({"enable_thinking": true, "thinking": true});
        let request = json!({"messages": messages, "add_generation_prompt": !is_finished, "chat_template_kwargs": thinking});
        canonicalizer.canonicalize(&request.to_string()).map(|it| it.text).unwrap_or_default()
    };
    let user = json!({"role": "user", "content": "Hello"});
    let answer = json!({"role": "assistant", "reasoning_content": THOUGHT, "content": "Hi"});
    let prompt = render(json!([user]), false);
    // A template that opens a thought, or shows an empty one, without a line break wants none.
    let rendered = match render(json!([user, answer]), true) {
        text if text.contains(THOUGHT) => text,
        _ if prompt.ends_with(tags.open) => [&prompt, THOUGHT, tags.close].concat(),
        text if text.contains(&[tags.open, tags.close].concat()) => {
            [&prompt, tags.open, THOUGHT, tags.close].concat()
        }
        text => text,
    };
    Some(tags.spaced_as(&prompt, &rendered, THOUGHT))
}

impl Vocabulary for Model {
    fn spelling(&self, id: u32) -> &[u8] {
        self.tokenizer().token_bytes(id).unwrap_or_default()
    }

    fn is_hidden(&self, id: u32) -> bool {
        self.tokenizer().is_special(id)
    }

    fn is_stop(&self, id: u32) -> bool {
        self.stop_ids().contains(&id)
    }
}
