//! Model files, chat templates, tokens and placeholders, exactly as Hugging Face has them.

mod error;
mod files;
mod tokenizer;

use serde_json::{Map, Value};

pub use error::Error;
pub use files::ModelFiles;
pub use tokenizer::Tokenizer;

/// What the operator told the server, beyond the model's own files.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The text of a chat template to use in place of the model's.
    pub template: Option<String>,
    /// Variables for the template. A request's `chat_template_kwargs` override them.
    pub template_kwargs: Map<String, Value>,
    /// A built-in profile's name, or a file's path. `None`: a built-in one if the model matches.
    pub profile: Option<String>,
}

/// Where one image's tokens lie in [`Prompt::token_ids`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Placeholder {
    /// The index of the first token.
    pub offset: usize,
    /// The number of tokens.
    pub length: usize,
}

/// The canonical form of one request.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prompt {
    /// The text before placeholders expand.
    pub text: String,
    /// Expanded where every size is known, else the same as `unexpanded_ids`.
    pub token_ids: Vec<u32>,
    /// With one placeholder per item: what trtllm-serve takes beside images.
    pub unexpanded_ids: Vec<u32>,
    /// One for each image, in order.
    pub placeholders: Vec<Placeholder>,
    /// The number of images, videos and audio clips in the request.
    pub media: usize,
    /// False if some item's size is unknown.
    pub expanded: bool,
    /// `token_ids` under the other EXIF convention, where they differ.
    pub exif_alternative: Option<Vec<u32>>,
}

/// Turns one model's chat requests into prompts.
pub struct Canonicalizer {
    name: String,
    tokenizer: Tokenizer,
    template: Option<String>,
    variables: Map<String, Value>,
    stop_ids: Vec<u32>,
}

impl Canonicalizer {
    /// Reads the tokenizer and the config files, never the weights.
    pub fn load(files: &ModelFiles, settings: Settings) -> Result<Self, Error> {
        let tokenizer = Tokenizer::load(files)?;
        let config = files.json("tokenizer_config.json")?.unwrap_or_default();
        let template = settings.template.or(files.text("chat_template.jinja")?);
        let template = template.or_else(|| config["chat_template"].as_str().map(str::to_owned));
        let mut variables = Map::new();
        for name in ["bos_token", "eos_token"] {
            if let Some(token) = config[name].as_str().or(config[name]["content"].as_str()) {
                variables.insert(name.into(), token.into());
            }
        }
        let eos = variables.get("eos_token").and_then(Value::as_str);
        let mut stop_ids: Vec<u32> =
            eos.and_then(|t| tokenizer.id_of_token(t)).into_iter().collect();
        for file in ["generation_config.json", "config.json"] {
            let ids = files.json(file)?.unwrap_or_default()["eos_token_id"].clone();
            let ids = ids.as_array().cloned().unwrap_or(vec![ids]);
            stop_ids.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }
        stop_ids.sort_unstable();
        stop_ids.dedup();
        variables.extend(settings.template_kwargs);
        Ok(Self { name: files.name().into(), tokenizer, template, variables, stop_ids })
    }

    /// The prompt for the body of an OpenAI chat request.
    pub fn canonicalize(&self, request_json: &str) -> Result<Prompt, Error> {
        const MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";
        let template =
            self.template.as_ref().ok_or_else(|| Error::NoTemplate(self.name.clone()))?;
        let mut request: Map<String, Value> =
            serde_json::from_str(request_json).map_err(|e| Error::Request(e.to_string()))?;
        let continuing = request.get("continue_final_message") == Some(&Value::Bool(true));
        let messages = request.get_mut("messages").and_then(Value::as_array_mut);
        let last = messages.and_then(|messages| messages.last_mut());
        let last = last.ok_or_else(|| Error::Request("no messages".into()))?;
        if continuing && let Some(Value::String(text)) = last.get_mut("content") {
            text.push_str(MARK);
        }
        let mut variables = self.variables.clone();
        variables.insert("add_generation_prompt".into(), (!continuing).into());
        if let Some(Value::Object(kwargs)) = request.remove("chat_template_kwargs") {
            variables.extend(kwargs);
        }
        variables.extend(request);
        let mut engine = minijinja::Environment::new();
        let syntax = minijinja::syntax::SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build();
        engine.set_syntax(syntax.map_err(|e| Error::Template(e.to_string()))?);
        let mut text = engine
            .render_str(template, minijinja::value::Serde(&variables))
            .map_err(|e| Error::Template(e.to_string()))?;
        if continuing {
            let at = text.rfind(MARK.trim_end());
            text.truncate(at.ok_or_else(|| Error::Request("nothing to continue".into()))?);
        }
        let token_ids = self.tokenizer.encode(&text)?;
        Ok(Prompt {
            text,
            unexpanded_ids: token_ids.clone(),
            token_ids,
            expanded: true,
            ..Prompt::default()
        })
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Every id that should end a turn.
    pub fn stop_ids(&self) -> &[u32] {
        &self.stop_ids
    }

    /// Whether prompts come from a model profile rather than a template.
    pub fn has_profile(&self) -> bool {
        false
    }
}
