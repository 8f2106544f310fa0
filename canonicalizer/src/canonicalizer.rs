//! A request's way to its prompt: read, lay out as text, encode, expand.

use plumbline_jinja::{Dict, Loader};
use serde_json::{Map, Value};

use crate::chat::{self, Chat};
use crate::format::{self, Choice, Form, Format, FormatName};
use crate::profile::Profile;
use crate::request::Request;
use crate::tokenizer::SpecialTokens;
use crate::vision::Vision;
use crate::{Error, LocalTime, ModelFiles, Prompt, Tokenizer};

/// What the operator told the server, beyond the model's own files.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The text of a chat template to use in place of the model's template or format, or the name
    /// of one of its own.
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
    /// The time for `strftime_now` and Harmony's date. `None`: the present, in this machine's zone.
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
    /// The maker's format, and the checkpoint's template, which some servers use in its place.
    Format(Format, Box<Chat>),
    Unknown {
        model: String,
        reason: String,
    },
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
    /// A model with no usable template or known format loads, and fails in [`Self::canonicalize`].
    pub fn load(files: &ModelFiles, settings: Settings) -> Result<Self, Error> {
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
        let is_chosen = profile.is_some() || settings.template.is_some();
        let tekken = if is_chosen { None } else { format::own_tekken(files, &configs)? };
        let tokenizer = match &tekken {
            Some(tekken) => Tokenizer::of_tekken(files, tekken)?,
            None => Tokenizer::load(files, &configs, &special)?,
        };
        let chat = || Chat::load(files, &configs, settings.template, &variables).map(Box::new);
        let layout = match profile {
            Some(profile) => Layout::Profile(profile.into()),
            None if is_chosen => Layout::Chat(chat()?),
            None => match format::choose(files, &configs, tekken.as_ref(), &tokenizer)? {
                Choice::Template => Layout::Chat(chat()?),
                Choice::Format(format) => Layout::Format(format, chat()?),
                Choice::Unknown(reason) => Layout::Unknown { model: files.name().into(), reason },
            },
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
            Layout::Format(format, _) => {
                format.stop_tokens().iter().filter_map(|it| tokenizer.id_of_token(it)).collect()
            }
            Layout::Unknown { .. } => Vec::new(),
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
        let as_is = options.as_is && self.format().is_none();
        let request = Request::parse(request_json, &self.variables, as_is)?;
        match &self.layout {
            Layout::Chat(chat) => self.by_template(chat, &request, options),
            Layout::Profile(profile) => profile.prompt(&request, &self.tokenizer),
            Layout::Format(format, _) => {
                format.prompt(&request, Form::Usual, options.now, &self.tokenizer)
            }
            Layout::Unknown { model, reason } => {
                Err(Error::UnknownFormat { model: model.clone(), reason: reason.clone() })
            }
        }
    }

    /// The other prompts that a healthy server may make of a request, each made on demand.
    ///
    /// For a maker's format they are its other forms, and the checkpoint's template. For Kimi it is
    /// the request as vLLM rewrites it. Harmony's date is taken from `seen`, the server's prompt.
    pub fn variants<'a>(
        &'a self,
        request_json: &str,
        seen: &[u32],
    ) -> Box<dyn Iterator<Item = Prompt> + 'a> {
        match (&self.layout, Request::parse(request_json, &self.variables, false)) {
            (Layout::Format(format, chat), Ok(request)) => {
                let now = format.date_in(seen, &self.tokenizer);
                let redated = now.map(|_| Form::Usual);
                let forms = redated.into_iter().chain(format.other_forms().iter().copied());
                Box::new(forms.map(Some).chain([None]).flat_map(move |form| match form {
                    Some(form) => format.prompt(&request, form, now, &self.tokenizer),
                    None => self.by_template(chat, &request, Options { as_is: false, now }),
                }))
            }
            (Layout::Chat(chat), Ok(request)) if chat.is_kimi() => {
                let marker = self.vision.as_ref().map(Vision::marker);
                let rewritten = chat::as_vllm_for_kimi(request, marker.as_deref()).into_iter();
                Box::new(rewritten.flat_map(|it| self.by_template(chat, &it, Options::default())))
            }
            _ => Box::new(std::iter::empty()),
        }
    }

    /// Whether any request has [`Self::variants`].
    pub fn has_variants(&self) -> bool {
        self.format().is_some() || matches!(&self.layout, Layout::Chat(chat) if chat.is_kimi())
    }

    fn by_template(
        &self,
        chat: &Chat,
        request: &Request,
        options: Options,
    ) -> Result<Prompt, Error> {
        let text =
            chat.render(request, options, self.vision.as_ref().map(Vision::marker).as_deref())?;
        match &self.vision {
            Some(vision) => vision.prompt(text, request, &self.tokenizer),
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

    /// Whether its template or format reads the variable `enable_thinking`.
    pub fn has_thinking_switch(&self) -> bool {
        match &self.layout {
            Layout::Chat(chat) => chat.has_thinking_switch(),
            Layout::Format(format, _) => matches!(format, Format::DeepSeek(_)),
            Layout::Profile(_) | Layout::Unknown { .. } => false,
        }
    }

    /// The maker's format, if prompts come from one rather than a template.
    pub fn format(&self) -> Option<FormatName> {
        match &self.layout {
            Layout::Format(format, _) => Some(format.name()),
            _ => None,
        }
    }

    /// The error that every request gets, if the model's format is not known.
    pub fn unknown_format(&self) -> Option<Error> {
        let Layout::Unknown { model, reason } = &self.layout else { return None };
        Some(Error::UnknownFormat { model: model.clone(), reason: reason.clone() })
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
