//! A request's messages and tools as the client wrote them, in types that the formats share.

use plumbline_jinja::{Dict, Loader, Result, Value, exception};

use crate::request::{Request, part_type};

/// Fields of a message that some encoder or release gives a meaning to, and others don't.
const EXTENSIONS: [&str; 6] =
    ["tools", "response_format", "task", "prefix", "wo_eos", "content_blocks"];

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
}

pub struct Message<'a> {
    pub role: Role,
    /// A string is one part, and null is none.
    pub parts: Vec<Part<'a>>,
    /// Its content is null, `""` or `[]`. A list of empty texts isn't.
    pub is_blank: bool,
    pub reasoning: Option<&'a str>,
    pub calls: Vec<Call<'a>>,
    /// The call that a tool's message answers.
    pub call_id: &'a str,
}

#[derive(Clone, Copy)]
pub enum Part<'a> {
    Text(&'a str),
    Thought {
        text: &'a str,
        is_closed: bool,
    },
    /// With its place among the request's images.
    Image(usize),
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub id: &'a str,
    pub name: &'a str,
    /// Usually JSON, but models also write broken arguments.
    pub arguments: &'a str,
}

pub struct Tool<'a> {
    pub name: &'a str,
    pub description: Option<&'a str>,
    pub parameters: Option<&'a Value>,
    /// The whole entry of `tools`.
    pub entry: &'a Value,
}

impl Call<'_> {
    /// Arguments that are no JSON object count as none, as in vLLM.
    pub fn parsed_arguments(&self) -> Result<Value> {
        let parsed = Loader::default().load(self.arguments).ok();
        parsed.filter(|it| it.as_dict().is_some()).map_or_else(|| object([]), Ok)
    }
}

impl<'a> Message<'a> {
    /// For a format that takes nothing but text.
    pub fn texts(&self) -> Result<Vec<&'a str>> {
        let text = |part: &Part<'a>| match part {
            Part::Text(text) => Ok(*text),
            _ => Err(exception!("only its text parts are known")),
        };
        self.parts.iter().map(text).collect()
    }
}

pub fn read(request: &Request) -> Result<Vec<Message<'_>>> {
    let mut images = 0;
    list(request.field("messages"))?.iter().map(|it| message(it, &mut images)).collect()
}

pub fn tools(request: &Request) -> Result<Vec<Tool<'_>>> {
    if request.field("tools").is_none() && request.variable("tools").is_some() {
        return Err(exception!("it takes no `tools` among the template's variables"));
    }
    let tool = |entry| {
        let function = function_of(entry)?;
        let (name, description) = (required(function, "name")?, text(function, "description")?);
        let parameters = function.field("parameters");
        parameters.map(Value::dict).transpose()?;
        Ok(Tool { name, description, parameters, entry })
    };
    list(request.field("tools"))?.iter().map(tool).collect()
}

/// For a format in which servers and their releases disagree on any other ending.
pub fn expect_new_turn(request: &Request) -> Result<()> {
    if request.add_generation_prompt {
        return Ok(());
    }
    Err(exception!("a prompt always asks for a new answer, and continues no message"))
}

pub fn object<'a>(fields: impl IntoIterator<Item = (&'a str, Value)>) -> Result<Value> {
    Dict::of(fields).map(Value::from)
}

fn message<'a>(message: &'a Value, images: &mut usize) -> Result<Message<'a>> {
    let role = match required(message, "role")? {
        "system" => Role::System,
        "developer" => Role::Developer,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" => Role::Tool,
        _ => return Err(exception!("a message has an unknown role")),
    };
    if let Some(name) = EXTENSIONS.iter().find(|it| message.field(it).is_some_and(Value::is_true)) {
        return Err(exception!("servers disagree on `{name}` in a message"));
    }
    let parts = match message.field("content") {
        Some(Value::Str(text)) => vec![Part::Text(text)],
        None if role != Role::Assistant => return Err(exception!("a message has no content")),
        parts => list(parts)?.iter().map(|it| part(it, images)).collect::<Result<_>>()?,
    };
    let call_id = if role == Role::Tool { required(message, "tool_call_id")? } else { "" };
    let (mut reasoning, mut calls) = (None, Vec::new());
    if role == Role::Assistant {
        reasoning = text(message, "reasoning")?.or(text(message, "reasoning_content")?);
        calls = list(message.field("tool_calls"))?.iter().map(call).collect::<Result<_>>()?;
    }
    let is_blank = !message.field("content").is_some_and(Value::is_true);
    Ok(Message { role, parts, is_blank, reasoning, calls, call_id })
}

fn part<'a>(part: &'a Value, images: &mut usize) -> Result<Part<'a>> {
    Ok(match part_type(part) {
        "text" | "input_text" | "output_text" => Part::Text(required(part, "text")?),
        "thinking" => {
            let is_closed = part.field("closed").is_none_or(Value::is_true);
            Part::Thought { text: required(part, "thinking")?, is_closed }
        }
        "image_url" => Part::Image(std::mem::replace(images, *images + 1)),
        _ => return Err(exception!("it has no place for one of the content parts")),
    })
}

fn call(call: &Value) -> Result<Call<'_>> {
    let function = function_of(call)?;
    let (id, name) = (required(call, "id")?, required(function, "name")?);
    Ok(Call { id, name, arguments: required(function, "arguments")? })
}

fn function_of(entry: &Value) -> Result<&Value> {
    let is_function = text(entry, "type")?.is_none_or(|kind| kind == "function");
    let function = entry.field("function").filter(|_| is_function);
    function.ok_or_else(|| exception!("it takes only tools that are functions"))
}

fn list(value: Option<&Value>) -> Result<&[Value]> {
    value.map_or(Ok(&[]), |value| value.as_list().ok_or_else(|| value.is_not("a list")))
}

fn text<'a>(holder: &'a Value, key: &str) -> Result<Option<&'a str>> {
    let as_text =
        |value: &'a Value| value.as_str().ok_or_else(|| exception!("`{key}` must be a string"));
    holder.field(key).map(as_text).transpose()
}

fn required<'a>(holder: &'a Value, key: &str) -> Result<&'a str> {
    text(holder, key)?.ok_or_else(|| exception!("`{key}` is missing"))
}
