//! The text of a request, which the guard may find repeated in the answer.
//!
//! Most answers never repeat, so the text of messages stays in their JSON until it is asked for.

use std::borrow::Cow;

use bytes::Bytes;
use plumbline_common::json::Scanner;
use plumbline_guard::Prompt;
use plumbline_net::offload::is_large;
use serde::Deserialize;
use serde_json::value::RawValue;

#[derive(Clone)]
pub enum PromptText {
    Plain(String),
    /// A list of chat messages.
    Messages(Bytes),
}

impl Default for PromptText {
    fn default() -> Self {
        Self::Plain(String::new())
    }
}

impl PromptText {
    /// A large list is read now, while the request is on a thread of its own.
    pub(crate) fn of_messages(json: &Bytes) -> Self {
        if is_large(json.len()) { Self::Plain(text_of(json)) } else { Self::Messages(json.clone()) }
    }

    pub fn read(&self) -> Cow<'_, str> {
        match self {
            Self::Plain(text) => text.into(),
            Self::Messages(json) => text_of(json).into(),
        }
    }

    pub fn into_prompt(self) -> Prompt {
        match self {
            Self::Plain(text) => Prompt::new(text),
            Self::Messages(json) => Prompt::deferred(json.len(), move || text_of(&json)),
        }
    }
}

#[derive(Default, Deserialize)]
struct Role<'a>(#[serde(borrow)] Cow<'a, str>);

pub(crate) struct Message<'a> {
    pub role: Cow<'a, str>,
    /// As JSON.
    pub content: Option<&'a str>,
}

#[derive(Deserialize)]
pub(crate) struct Part<'a> {
    #[serde(borrow, default, rename = "type")]
    pub kind: Cow<'a, str>,
    #[serde(borrow)]
    pub text: Option<&'a RawValue>,
}

impl<'a> Message<'a> {
    /// `None` if `json` is no list of messages, or servers may differ on what one says.
    pub fn all_in(json: &'a [u8]) -> Option<Vec<Self>> {
        let mut messages = Vec::new();
        Scanner::new(json)?.list(|scanner| {
            let (mut role, mut content) = (None, None);
            scanner.object(|name, scanner| {
                let value = scanner.value()?;
                let is_repeated = match name {
                    "role" => role.replace(value).is_some(),
                    "content" => content.replace(value).is_some(),
                    _ => false,
                };
                (!is_repeated).then_some(())
            })?;
            let role = role.map_or(Ok(Role::default()), serde_json::from_str).ok()?.0;
            messages.push(Self { role, content });
            Some(())
        })?;
        Some(messages)
    }

    /// None if its content is a string.
    pub fn parts(&self) -> Vec<Part<'a>> {
        let list = self.content.filter(|json| json.starts_with('['));
        list.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default()
    }

    /// Adds each piece of its text on a line of its own.
    pub fn add_text_to(&self, text: &mut String) {
        let pieces = self.parts().into_iter().filter_map(|part| Some(part.text?.get()));
        for piece in pieces.chain(self.content).filter(|piece| piece.starts_with('"')) {
            if let Ok(words) = serde_json::from_str::<String>(piece) {
                if text.is_empty() {
                    *text = words;
                } else {
                    text.extend(["\n", &words]);
                }
            }
        }
    }
}

fn text_of(messages: &[u8]) -> String {
    let mut text = String::new();
    Message::all_in(messages).iter().flatten().for_each(|message| message.add_text_to(&mut text));
    text
}
