//! What a strict client makes of an answer. It fails on any event that is out of order or
//! contradicts an earlier one.

mod chat;
mod completions;
mod messages;
mod responses;

use std::panic::{AssertUnwindSafe, catch_unwind};

use serde_json::Value;

pub use chat::{ChatAnswer, ChatChoice};
use completions::{completion, completion_stream};
use messages::{message, message_stream};
use responses::{response, response_stream};

use crate::{CHAT, COMPLETIONS, EVENT_STREAM, MESSAGES, RESPONSES, Reply};

/// An answer in any text API.
#[derive(Debug, Default)]
pub struct Answer {
    /// Each block's kind (`reasoning`, `content`, or a function's name) and text. For a
    /// completion, each choice's finish and text.
    pub blocks: Vec<(String, String)>,
    /// A message's `stop_reason`, a response's `status`, or the first choice's finish.
    pub finish: String,
    pub usage: (u64, u64),
    pub error: Option<String>,
    pub rescued: Option<String>,
    /// The whole answer, or the last event that describes it.
    pub json: Value,
    content: String,
}

impl Answer {
    pub fn text_of(&self, kind: &str) -> String {
        self.blocks.iter().filter(|(own, _)| own == kind).map(|(_, text)| &**text).collect()
    }

    /// The text, or that of the first choice.
    pub fn content(&self) -> &str {
        &self.content
    }

    pub fn ran_to_its_end(&self) -> bool {
        ["completed", "end_turn", "tool_use", "stop", "tool_calls"].contains(&&*self.finish)
    }

    pub fn was_cut_short(&self) -> bool {
        ["incomplete", "max_tokens", "length"].contains(&&*self.finish)
    }

    fn count(&mut self, usage: &Value) {
        let count = |names: [&str; 2]| names.iter().find_map(|name| usage[name].as_u64());
        self.usage.0 = count(["input_tokens", "prompt_tokens"]).unwrap_or(self.usage.0);
        self.usage.1 = count(["output_tokens", "completion_tokens"]).unwrap_or(self.usage.1);
    }
}

impl From<ChatAnswer> for Answer {
    fn from(chat: ChatAnswer) -> Self {
        let choice = chat.choices.into_iter().next().unwrap_or_default();
        let prose = [("reasoning".into(), choice.reasoning), ("content".into(), choice.content)];
        let prose = prose.into_iter().filter(|(_, text): &(String, String)| !text.is_empty());
        Self {
            blocks: prose.chain(choice.calls).collect(),
            finish: choice.finish.unwrap_or_default(),
            usage: chat.usage.unwrap_or_default(),
            error: chat.error.map(|error| string(&error["message"])),
            rescued: chat.rescued,
            ..Self::default()
        }
    }
}

impl Reply {
    /// Reads the answer of a text API, streamed or not.
    #[track_caller]
    pub fn answer(&self, route: &str) -> Answer {
        let text = self.text();
        assert_eq!((self.status, self.broke), (200, false), "{text}");
        let is_stream = self.header("content-type").unwrap().starts_with(EVENT_STREAM);
        let mut answer = Answer::default();
        let read = AssertUnwindSafe(|| match (route, is_stream) {
            (CHAT, true) => answer = self.stream().into(),
            (CHAT, false) => answer = self.whole().into(),
            (RESPONSES, true) => response_stream(&mut answer, &events(&text)),
            (RESPONSES, false) => response(&mut answer, self.json()),
            (MESSAGES, true) => message_stream(&mut answer, &events(&text)),
            (MESSAGES, false) => message(&mut answer, self.json()),
            (_, true) => completion_stream(&mut answer, &text),
            (_, false) => completion(&mut answer, &self.json()),
        });
        assert!(catch_unwind(read).is_ok(), "in this answer:\n{text}");

        answer.content = answer.text_of("content");
        if route == COMPLETIONS {
            (answer.finish, answer.content) = answer.blocks.first().cloned().unwrap_or_default();
        }
        let marked = answer.json["plumbline"]["rescued"].as_str();
        let marked = marked.or(self.header("x-plumbline-rescued")).map(str::to_owned);
        answer.rescued = answer.rescued.take().or(marked);
        answer
    }
}

fn string(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("not a string: {value}")).to_owned()
}

fn events(text: &str) -> Vec<Value> {
    let event = |event: &str| {
        let (name, data) = event.strip_prefix("event: ").unwrap().split_once("\ndata: ").unwrap();
        let json: Value = serde_json::from_str(data).unwrap();
        assert_eq!(json["type"], name);
        json
    };
    let events = text.strip_suffix("\n\n").unwrap().split("\n\n");
    events
        .filter(|event| !event.starts_with(':'))
        .map(event)
        .filter(|event| event["type"] != "ping" && event["type"] != "keepalive")
        .collect()
}
