//! What the proxy needs to know about a request, read once.

use std::borrow::Cow;

use bytes::Bytes;
use serde::Deserialize;

use serde_json::Value;

use crate::aliases::Alias;
use crate::conversation::Conversation;
use crate::json::RequestJson;
use crate::prompt_text::{Message, PromptText};

/// Eight times what OpenAI allows. A request for more is relayed without being guarded.
pub const MAX_CHOICES: usize = 1024;

/// Fields that put a grammar on the answer, in any server's spelling.
pub const GRAMMARS: [&str; 10] = [
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "structural_tag",
    "json_schema",
    "grammar",
    "regex",
    "ebnf",
];

/// A request, once read.
#[derive(Default)]
pub struct ParsedRequest {
    pub info: RequestInfo,
    pub text: PromptText,
    /// The request in the chat API's words.
    pub chat: RequestJson,
    /// What the client sent, where that is not `chat` itself.
    pub original: Option<Content>,
}

impl ParsedRequest {
    /// About how many bytes it holds.
    pub fn size(&self) -> usize {
        self.chat.size() + self.original.as_ref().map_or(0, Content::size)
    }

    /// What the client sent, if that is the JSON of another API than chat's.
    pub fn original_json(&self) -> Option<&RequestJson> {
        self.original.as_ref()?.json()
    }
}

/// A request's body.
#[derive(Clone)]
pub enum Content {
    Json(RequestJson),
    Raw(Bytes),
}

impl Content {
    pub fn to_bytes(&self) -> Bytes {
        match self {
            Self::Json(request) => request.to_bytes(),
            Self::Raw(bytes) => bytes.clone(),
        }
    }

    pub fn size(&self) -> usize {
        match self {
            Self::Json(request) => request.size(),
            Self::Raw(bytes) => bytes.len(),
        }
    }

    pub fn json(&self) -> Option<&RequestJson> {
        match self {
            Self::Json(request) => Some(request),
            Self::Raw(_) => None,
        }
    }
}

/// What an answer is made of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Medium {
    #[default]
    Text,
    /// The words of a recording.
    Transcript,
    Speech,
}

#[derive(Clone, Default)]
pub struct RequestInfo {
    pub medium: Medium,
    pub model: String,
    pub stream: bool,
    pub choices: usize,
    pub temperature: Option<f64>,
    pub include_usage: Option<bool>,
    pub stop: Vec<String>,
    pub tools: usize,
    /// A grammar, a JSON format or a forced tool call decides what may be generated.
    pub constrained: bool,
    /// The model may reason, and the client isn't to be shown it.
    pub hides_reasoning: bool,
    pub images: usize,
    /// Images, videos and audio clips.
    pub media: usize,
    /// Some message has several text parts.
    pub split_text: bool,
    /// Some tool result has.
    pub split_tool_text: bool,
    /// A message has the role `developer`.
    pub has_developer: bool,
    /// A system message is not the first.
    pub has_inline_system: bool,
    /// The tools that go by another name, or in another form, in its chat equivalent.
    pub aliases: Vec<Alias>,
    /// The last message is the assistant's.
    pub ends_with_assistant: bool,
    /// `None` for audio, and for a prompt of ids.
    pub conversation: Option<Conversation>,
    pub resume: Resume,
    /// Servers make the same prompt of it as of its chat form, token for token.
    pub renders_as_chat: bool,
    /// The server may act on it, as by running a tool, so no server gets it a second time.
    pub has_side_effects: bool,
    /// The backend is to store the response under its id.
    pub is_stored: bool,
    /// A whole answer of no bytes can be right, as the plain transcript of a silence is.
    pub may_be_empty: bool,
    /// The backend keeps its own record of the answer, which a rescue would contradict.
    pub is_watched_only: bool,
    /// The usage that a backend reports for one choice doesn't cover the whole prompt.
    pub has_many_prompts: bool,
}

/// How a backend can be made to go on from a half-written answer.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Resume {
    /// On the chat route, with the request in chat's words.
    AsChat,
    /// With the answer added to the prompt.
    ByPrompt,
    /// It can only start over.
    #[default]
    Never,
}

#[derive(Deserialize)]
struct Tool<'a> {
    #[serde(borrow, default, rename = "type")]
    kind: Cow<'a, str>,
}

impl Tool<'_> {
    /// Chat has only the client's tools, but some gateways add kinds that they run themselves.
    fn may_run_on_server(&self) -> bool {
        !(matches!(&*self.kind, "" | "function" | "custom") || self.kind.starts_with("web_search"))
    }
}

impl RequestInfo {
    /// Reads the fields that chat and completions spell alike.
    pub fn from_settings(request: &RequestJson) -> Self {
        let stop = request.get("stop").or_else(|| Some(vec![request.get("stop")?]));
        let mut stop: Vec<String> = stop.unwrap_or_default();
        stop.retain(|stop| !stop.is_empty());
        let options = request.raw("stream_options").cloned().and_then(RequestJson::parse);
        Self {
            model: request.get("model").unwrap_or_default(),
            stream: request.uses("stream"),
            choices: request.get("n").unwrap_or(1).max(1),
            temperature: request.get("temperature"),
            include_usage: options.and_then(|options| options.get("include_usage")),
            stop,
            constrained: is_constrained(request),
            ..Self::default()
        }
    }

    /// Also gives the text of all messages. `None` if this isn't a chat request that we can guard.
    pub fn from_chat(request: &RequestJson) -> Option<(Self, PromptText)> {
        let messages = Message::all_in(request.raw("messages")?)?;
        let tools: Vec<Tool> = request.get("tools").unwrap_or_default();
        let mut info = Self {
            tools: tools.len(),
            has_side_effects: tools.iter().any(Tool::may_run_on_server),
            hides_reasoning: request.get("include_reasoning") == Some(false),
            ends_with_assistant: messages.last()?.role == "assistant",
            has_developer: messages.iter().any(|it| it.role == "developer"),
            has_inline_system: messages.iter().skip(1).any(|it| it.role == "system"),
            resume: Resume::AsChat,
            renders_as_chat: true,
            ..Self::from_settings(request)
        };
        let mut text = String::new();
        let mut conversation =
            Conversation::new(&info.model, request.raw("tools").map_or(&[], |tools| tools));
        let first_turn = messages.iter().position(|it| it.role == "user").unwrap_or(messages.len());
        for (at, message) in messages.iter().enumerate() {
            let (start, media) = (text.len(), info.media);
            info.read_parts(message);
            if at > first_turn {
                conversation.is_first_turn &= message.role != "assistant";
                continue;
            }
            message.add_text_to(&mut text);
            // Clients move their cache markers from turn to turn, so it is the text that counts.
            let content = message.content.filter(|_| info.media > media);
            let content = content.unwrap_or(&text[start..]);
            if at < first_turn {
                conversation.add_to_preamble(content);
            } else {
                conversation.add_to_first_turn(content);
            }
        }
        info.conversation = Some(conversation);
        let text = match messages.len() > first_turn + 1 {
            true => PromptText::of_messages(request.raw("messages")?),
            false => PromptText::Plain(text),
        };
        (info.choices <= MAX_CHOICES).then_some((info, text))
    }

    fn read_parts(&mut self, message: &Message) {
        let parts = message.parts();
        let is_split = parts.iter().filter(|part| part.text.is_some()).count() > 1;
        self.split_text |= is_split;
        self.split_tool_text |= is_split && message.role == "tool";
        for part in parts.iter().filter(|part| part.text.is_none()) {
            if ["image", "video", "audio"].iter().any(|kind| part.kind.contains(kind)) {
                self.media += 1;
                self.images += usize::from(part.kind.contains("image"));
            }
        }
    }
}

pub fn is_constrained(request: &RequestJson) -> bool {
    let format = request.get::<Value>("response_format");
    let tool_choice = request.get::<Value>("tool_choice");
    format.is_some_and(|format| format["type"] != "text")
        || tool_choice.is_some_and(|choice| choice != "auto" && choice != "none")
        || GRAMMARS.iter().any(|field| request.uses(field))
}
