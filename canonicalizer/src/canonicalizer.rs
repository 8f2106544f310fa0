//! A request's way to its prompt: read, lay out as text, encode, expand.

use plumbline_jinja::{Dict, Loader};
use serde_json::{Map, Value};

use crate::chat::Chat;
use crate::profile::Profile;
use crate::request::Request;
use crate::tokenizer::SpecialTokens;
use crate::vision::Vision;
use crate::{Error, LocalTime, ModelFiles, Prompt, Tokenizer};

/// What the operator told the server, beyond the model's own files.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The text of a chat template to use in place of the model's, or the name of one of its own.
    pub template: Option<String>,
    /// Variables for the template. A request's `chat_template_kwargs` override them.
    pub template_kwargs: Map<String, Value>,
    /// A built-in profile's name, or a file's path. `None`: a built-in one if the model matches.
    pub profile: Option<String>,
}

/// How to treat one request.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// Hand the template the messages as they came, as transformers does, without reshaping them.
    pub as_is: bool,
    /// The time for `strftime_now`. `None`: the present, in this machine's zone.
    pub now: Option<LocalTime>,
}

/// Turns one model's chat requests into prompts.
pub struct Canonicalizer {
    tokenizer: Tokenizer,
    layout: Layout,
    /// Special tokens by name, then the operator's kwargs.
    variables: Dict,
    vision: Option<Vision>,
    stop_ids: Vec<u32>,
}

enum Layout {
    Chat(Box<Chat>),
    Profile(Box<Profile>),
}

/// The model's JSON files that more than one part reads. A missing one is null.
pub(crate) struct Configs {
    pub model: Value,
    pub tokenizer: Value,
    pub processor: Value,
}

impl Configs {
    pub fn load(files: &ModelFiles) -> Result<Self, Error> {
        let json = |file| files.json(file).map(Option::unwrap_or_default);
        Ok(Self {
            model: json("config.json")?,
            tokenizer: json("tokenizer_config.json")?,
            processor: json("processor_config.json")?,
        })
    }
}

impl Canonicalizer {
    /// Reads the tokenizer and the config files, never the weights.
    ///
    /// A model with no usable template of its own loads, and fails in [`Self::canonicalize`].
    pub fn load(files: &ModelFiles, settings: Settings) -> Result<Self, Error> {
        let tokenizer = Tokenizer::load(files)?;
        let configs = Configs::load(files)?;
        let special = SpecialTokens::load(files, &configs.tokenizer)?;
        let variables = variables(&special, settings.template_kwargs)?;
        let profile = match (&settings.profile, &settings.template) {
            (Some(name), Some(_)) => {
                return Err(Error::bad_file(name, "give a profile or a template, not both"));
            }
            (Some(name), None) => Some(Profile::load(name)?),
            (None, Some(_)) => None,
            (None, None) => Profile::for_model(&configs.model)?,
        };
        let layout = match profile {
            Some(profile) => Layout::Profile(profile.into()),
            None => {
                Layout::Chat(Chat::load(files, &configs, settings.template, &variables)?.into())
            }
        };

        let mut stop_ids = Vec::new();
        let generation = files.json("generation_config.json")?.unwrap_or_default();
        for config in [&generation, &configs.model, &configs.model["text_config"]] {
            let ids = &config["eos_token_id"];
            let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
            stop_ids.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }
        stop_ids.extend(special.get("eos_token").and_then(|token| tokenizer.id_of_token(token)));
        stop_ids.extend(match &layout {
            Layout::Chat(chat) => chat.stop_ids(&tokenizer, &variables),
            Layout::Profile(profile) => profile.stop_ids(&tokenizer),
        });
        stop_ids.sort_unstable();
        stop_ids.dedup();

        let vision = Vision::load(files, &configs, special)?;
        Ok(Self { tokenizer, layout, variables, vision, stop_ids })
    }

    /// The prompt for the body of an OpenAI chat request, reshaped, at the present time.
    pub fn canonicalize(&self, request_json: &str) -> Result<Prompt, Error> {
        self.canonicalize_with(request_json, Options::default())
    }

    /// Like [`Self::canonicalize`], with a choice of reshaping and of the time.
    pub fn canonicalize_with(&self, request_json: &str, options: Options) -> Result<Prompt, Error> {
        let request = Request::parse(request_json, &self.variables, options.as_is)?;
        let chat = match &self.layout {
            Layout::Profile(profile) => return profile.prompt(&request, &self.tokenizer),
            Layout::Chat(chat) => chat,
        };
        let text =
            chat.render(&request, options, self.vision.as_ref().map(Vision::marker).as_deref())?;
        match &self.vision {
            Some(vision) => vision.prompt(text, &request, &self.tokenizer),
            None => {
                let ids = self.tokenizer.encode_prompt(&text, request.add_special_tokens)?;
                Ok(request.unexpanded(text, ids, None))
            }
        }
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Every id that should end a turn, in ascending order: those of `generation_config.json`,
    /// `config.json`, the tokenizer, and the template or profile.
    pub fn stop_ids(&self) -> &[u32] {
        &self.stop_ids
    }

    /// Whether its template reads the variable `enable_thinking`.
    pub fn has_thinking_switch(&self) -> bool {
        matches!(&self.layout, Layout::Chat(chat) if chat.has_thinking_switch())
    }

    /// Whether prompts come from a model profile rather than a template.
    pub fn has_profile(&self) -> bool {
        matches!(self.layout, Layout::Profile(_))
    }
}

fn variables(special: &SpecialTokens, kwargs: Map<String, Value>) -> Result<Dict, Error> {
    let tokens = special.iter().map(|(name, token)| (name.to_owned(), token.into()));
    let json = Value::Object(tokens.chain(kwargs).collect()).to_string();
    let variables = Loader::default().load(&json).and_then(|all| all.dict()?.filtered(|_, _| true));
    variables.map_err(|error| Error::Template(format!("bad kwargs: {error}")))
}
