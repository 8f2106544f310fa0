//! What a prompt depends on in an OpenAI chat request.

use plumbline_jinja::{Dict, Exception, Loader, Result, Text, Value, exception};

use crate::{Error, Placeholder, Prompt};

/// With one of these, a server's prompt is not the model's rendering of the messages.
const OVERRIDES: [&str; 2] = ["chat_template", "truncate_prompt_tokens"];

pub struct Request {
    body: Value,
    /// Dicts, with tool-call arguments parsed and content parts in the form of transformers.
    pub messages: Vec<Value>,
    /// Everything that a template sees but the messages.
    pub variables: Dict,
    pub add_generation_prompt: bool,
    pub continue_final_message: bool,
    pub add_special_tokens: bool,
    pub media: Vec<Media>,
    pub bytes: usize,
}

pub enum Media {
    /// An image, with its URL if it has one.
    Image(Option<Text>),
    /// A video or an audio clip.
    Other,
}

impl From<Exception> for Error {
    fn from(error: Exception) -> Self {
        Self::Request(error.to_string())
    }
}

impl Request {
    pub fn parse(json: &str, defaults: &Dict, as_is: bool) -> Result<Self> {
        let mut reader = Reader::new(as_is);
        let body = reader.loader.load(json)?;
        let messages = reader.messages(&body)?;

        let mut variables = variables(&body, defaults, as_is)?;
        let setting = |name| body.field(name).or(variables.get(name)).filter(|v| !v.is_none());
        if let Some(name) = OVERRIDES.into_iter().find(|name| setting(name).is_some()) {
            return Err(exception!("with `{name}`, the prompt is the server's to choose"));
        }
        let flag = |name, default| match setting(name) {
            None => Ok(default),
            Some(Value::Bool(flag)) => Ok(*flag),
            Some(_) => Err(exception!("`{name}` must be true or false")),
        };
        let continue_final_message = flag("continue_final_message", false)?;
        let add_generation_prompt = flag("add_generation_prompt", !continue_final_message)?;
        let add_special_tokens = flag("add_special_tokens", false)?;
        if continue_final_message && add_generation_prompt {
            return Err(exception!("`continue_final_message` excludes `add_generation_prompt`"));
        }
        variables.insert("add_generation_prompt".into(), add_generation_prompt.into())?;
        Ok(Self {
            body,
            messages,
            variables,
            add_generation_prompt,
            continue_final_message,
            add_special_tokens,
            media: reader.media,
            bytes: json.len(),
        })
    }

    /// A top-level field that is not null.
    pub fn field(&self, name: &str) -> Option<&Value> {
        self.body.field(name)
    }

    /// A template's variable that is not null.
    pub fn variable(&self, name: &str) -> Option<&Value> {
        self.variables.get(name).filter(|value| !value.is_none())
    }

    pub fn images(&self) -> impl Iterator<Item = Option<&str>> {
        images(&self.media)
    }

    /// The prompt in which each image is still its one `placeholder` token.
    pub fn unexpanded(&self, text: String, ids: Vec<u32>, placeholder: Option<u32>) -> Prompt {
        let offsets = (0..ids.len()).filter(|&offset| Some(ids[offset]) == placeholder);
        let placeholders = offsets.map(|offset| Placeholder { offset, length: 1 });
        Prompt {
            text,
            placeholders: placeholders.take(self.images().count()).collect(),
            unexpanded_ids: ids.clone(),
            token_ids: ids,
            media: self.media.len(),
            expanded: self.media.is_empty(),
            ..Prompt::default()
        }
    }
}

/// The URLs of a chat request's images, in the order of [`Prompt::placeholders`].
///
/// An image that has none is left out, so there may be fewer than [`Prompt::media`] counts.
pub fn image_urls(request_json: &str) -> std::result::Result<Vec<String>, Error> {
    let mut reader = Reader::new(false);
    let body = reader.loader.load(request_json)?;
    reader.messages(&body)?;
    Ok(images(&reader.media).flatten().map(str::to_owned).collect())
}

fn images(media: &[Media]) -> impl Iterator<Item = Option<&str>> {
    media.iter().filter_map(|item| match item {
        Media::Image(url) => Some(url.as_deref()),
        Media::Other => None,
    })
}

fn variables(body: &Value, defaults: &Dict, as_is: bool) -> Result<Dict> {
    let mut variables = Dict::of([("tools", Value::None), ("documents", Value::None)])?;
    let no_kwargs = Dict::default();
    let kwargs = body.field("chat_template_kwargs").map_or(Some(&no_kwargs), Value::as_dict);
    let kwargs = kwargs.ok_or_else(|| exception!("`chat_template_kwargs` must be an object"))?;
    for (name, value) in defaults.iter().chain(kwargs.iter()) {
        variables.insert(name.clone(), value.clone())?;
    }
    for name in ["tools", "documents"] {
        if let Some(list) = body.field(name) {
            variables.insert(name.into(), list.clone())?;
        }
        let are_objects = |items: &[Value]| items.iter().all(|item| item.as_dict().is_some());
        if variables
            .get(name)
            .is_some_and(|v| !v.is_none() && !v.as_list().is_some_and(are_objects))
        {
            return Err(exception!("`{name}` must be a list of objects"));
        }
    }
    if let Some(effort) = body.field("reasoning_effort").filter(|_| !as_is) {
        variables.insert("reasoning_effort".into(), effort.clone())?;
        if kwargs.get("enable_thinking").is_none() {
            variables.insert("enable_thinking".into(), (effort.as_str() != Some("none")).into())?;
        }
    }
    Ok(variables)
}

/// The `type` of a content part.
pub fn part_type(part: &Value) -> &str {
    part.field("type").and_then(Value::as_str).unwrap_or_default()
}

pub fn text_part(text: Value) -> Result<Value> {
    Dict::of([("type", "text".into()), ("text", text)]).map(Value::from)
}

/// Brings messages from OpenAI's form to that of transformers.
struct Reader {
    loader: Loader,
    media: Vec<Media>,
    /// Convert only what a caller of transformers has to.
    as_is: bool,
}

impl Reader {
    fn new(as_is: bool) -> Self {
        Self { loader: Loader::default(), media: Vec::new(), as_is }
    }

    fn messages(&mut self, body: &Value) -> Result<Vec<Value>> {
        body.dict().map_err(|_| exception!("it is {}, not a JSON object", body.type_name()))?;
        let messages =
            body.field("messages").and_then(Value::as_list).filter(|all| !all.is_empty());
        let messages =
            messages.ok_or_else(|| exception!("`messages` must be a list of messages"))?;
        messages.iter().map(|message| self.message(message)).collect()
    }

    fn message(&mut self, message: &Value) -> Result<Value> {
        message.dict().map_err(|_| exception!("a message must be an object"))?;
        let message = map_list(message, "content", |part| self.part(part))?;
        map_list(&message, "tool_calls", |call| self.tool_call(call))
    }

    fn tool_call(&mut self, call: &Value) -> Result<Value> {
        let function = call.field("function").and_then(Value::as_dict);
        let function = function.ok_or_else(|| exception!("a tool call must have a `function`"))?;
        let arguments = match function.get("arguments") {
            Some(Value::Str(json)) => self.loader.load(json),
            _ if self.as_is => return Ok(call.clone()),
            other => Ok(other.cloned().unwrap_or(Value::None)),
        };
        let arguments = match arguments {
            Ok(arguments) if self.as_is || arguments.as_dict().is_some() => arguments,
            Err(error) if self.as_is || self.loader.is_exhausted() => {
                return Err(exception!("a tool call's arguments: {error}"));
            }
            // Models do write broken arguments, and vLLM lets the conversation go on.
            _ => Dict::default().into(),
        };
        call.dict()?
            .with("function", function.with("arguments", arguments)?.into())
            .map(Value::from)
    }

    fn part(&mut self, part: &Value) -> Result<Value> {
        let kind = part_type(part);
        // The address is under the type's own name, alone or in an object, or else under `url`.
        let source = [kind, "image_url", "url"].into_iter().find_map(|key| part.field(key));
        let url = source.map(|source| source.field("url").unwrap_or(source));
        let (modality, media) = match (kind, url) {
            ("image_url" | "input_image" | "image", Some(Value::Str(url))) => {
                ("image", Media::Image(Some(url.clone())))
            }
            ("image_url" | "input_image" | "image" | "image_embeds", _) => {
                ("image", Media::Image(None))
            }
            ("video_url" | "video" | "video_embeds", _) => ("video", Media::Other),
            ("audio_url" | "input_audio" | "audio" | "audio_embeds", _) => ("audio", Media::Other),
            _ if self.as_is => return Ok(part.clone()),
            _ => return other_part(part),
        };
        self.media.push(media);
        if kind == modality || self.as_is && kind != "image_url" {
            return Ok(part.clone());
        }
        let url = url.filter(|url| url.as_str().is_some()).map(|url| ("url", url.clone()));
        Dict::of([("type", modality.into())].into_iter().chain(url)).map(Value::from)
    }
}

fn other_part(part: &Value) -> Result<Value> {
    let text = match part_type(part) {
        _ if part.as_str().is_some() => Some(part),
        "text" | "input_text" | "output_text" => part.field("text"),
        "refusal" => part.field("refusal"),
        "thinking" => return Ok(part.clone()),
        // It may be media of a kind that is not known here, which ids alone would lose.
        _ => return Err(exception!("a content part has an unknown type")),
    };
    let text = text.filter(|text| text.as_str().is_some());
    let text = text.ok_or_else(|| exception!("a text part has no text"))?;
    if part_type(part) == "text" { Ok(part.clone()) } else { text_part(text.clone()) }
}

/// The message with each item of one of its lists converted, if it has that list.
fn map_list(
    message: &Value,
    key: &str,
    convert: impl FnMut(&Value) -> Result<Value>,
) -> Result<Value> {
    let Some(items) = message.field(key).and_then(Value::as_list) else {
        return Ok(message.clone());
    };
    let items = Value::list(items.iter().map(convert).collect::<Result<_>>()?)?;
    message.dict()?.with(key, items).map(Value::from)
}
