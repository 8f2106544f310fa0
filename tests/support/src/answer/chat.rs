//! Chat, with each choice's fields.

use serde_json::Value;

use crate::Reply;

/// What a client makes of a response, streamed or not.
#[derive(Debug, Default)]
pub struct ChatAnswer {
    pub choices: Vec<ChatChoice>,
    /// Prompt tokens and completion tokens.
    pub usage: Option<(u64, u64)>,
    /// The error event that ended the stream.
    pub error: Option<Value>,
    /// The cause that the stream's marker names.
    pub rescued: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ChatChoice {
    pub content: String,
    pub reasoning: String,
    pub reasoning_field: Option<&'static str>,
    /// Each call's name and arguments.
    pub calls: Vec<(String, String)>,
    pub finish: Option<String>,
    pub stop_reason: Option<String>,
    /// The bytes of each token that had a logprob.
    pub logprobs: Vec<Vec<u8>>,
    roles: usize,
}

impl Reply {
    /// Reads a chat response that wasn't streamed.
    #[track_caller]
    pub fn whole(&self) -> ChatAnswer {
        assert_eq!(self.status, 200, "{}", self.text());
        let json = self.json();
        assert_eq!(json["object"], "chat.completion");
        let rescued = self.header("x-plumbline-rescued").map(str::to_owned);
        let mut answer = ChatAnswer { rescued, ..ChatAnswer::default() };
        answer.read(&json, "message");
        assert!(answer.choices.iter().all(|choice| choice.finish.is_some()), "{json}");
        answer
    }

    /// Reads a chat stream, which must be well formed: one id and model; for each choice one role
    /// and one finish, or else an error event; at most one usage, and `[DONE]` once, at the end.
    #[track_caller]
    pub fn stream(&self) -> ChatAnswer {
        let text = std::str::from_utf8(&self.body).unwrap();
        assert_eq!((self.status, self.broke), (200, false), "{text}");
        assert!(self.header("content-type").unwrap().starts_with("text/event-stream"));
        let events = text.strip_suffix("\n\n").unwrap_or_else(|| panic!("left open: {text}"));
        let mut data: Vec<&str> = (events.split("\n\n").filter(|event| !event.starts_with(':')))
            .map(|event| event.strip_prefix("data: ").unwrap_or_else(|| panic!("{event:?}")))
            .collect();
        assert_eq!(data.pop(), Some("[DONE]"), "{text}");

        let rescued = self.header("x-plumbline-rescued").map(str::to_owned);
        let (mut answer, mut identity) = (ChatAnswer { rescued, ..ChatAnswer::default() }, None);
        for json in data {
            let chunk: Value = serde_json::from_str(json).unwrap_or_else(|_| panic!("{json:?}"));
            assert!(answer.error.is_none() && answer.usage.is_none(), "past the end: {text}");
            if chunk.get("error").is_some() {
                answer.error = Some(chunk["error"].clone());
                continue;
            }
            assert_eq!(chunk["object"], "chat.completion.chunk");
            let own = [&chunk["id"], &chunk["model"]].map(|name| name.as_str().unwrap().to_owned());
            assert_eq!(*identity.get_or_insert(own.clone()), own);
            answer.read(&chunk, "delta");
            answer.rescued = string(&chunk["plumbline"]["rescued"]).or(answer.rescued);
        }
        let is_finished = |choice: &ChatChoice| choice.finish.is_some() && choice.roles == 1;
        let is_complete = !answer.choices.is_empty() && answer.choices.iter().all(is_finished);
        assert!(is_complete != answer.error.is_some(), "{text}");
        answer
    }
}

impl ChatAnswer {
    pub fn content(&self) -> &str {
        self.choices.first().map_or("", |choice| &choice.content)
    }

    pub fn finish(&self) -> Option<&str> {
        self.choices.first()?.finish.as_deref()
    }

    fn read(&mut self, json: &Value, text_field: &str) {
        for part in json["choices"].as_array().unwrap() {
            let index = part["index"].as_u64().unwrap() as usize;
            self.choices.resize_with(self.choices.len().max(index + 1), ChatChoice::default);
            self.choices[index].read(part, &part[text_field]);
        }
        if let Some(usage) = json["usage"].as_object() {
            let count = |name: &str| usage[&format!("{name}_tokens")].as_u64().unwrap();
            assert_eq!(count("prompt") + count("completion"), count("total"));
            self.usage = Some((count("prompt"), count("completion")));
        }
    }
}

impl ChatChoice {
    fn read(&mut self, part: &Value, text: &Value) {
        assert_eq!(self.finish, None, "after the finish: {part}");
        self.roles += usize::from(text["role"] == "assistant");
        assert_eq!(self.roles, 1, "{part}");
        self.content += text["content"].as_str().unwrap_or_default();
        for field in ["reasoning", "reasoning_content"] {
            if let Some(more) = text[field].as_str().filter(|more| !more.is_empty()) {
                assert_eq!(*self.reasoning_field.get_or_insert(field), field);
                self.reasoning += more;
            }
        }
        for call in text["tool_calls"].as_array().into_iter().flatten() {
            let index = call["index"].as_u64().map_or(self.calls.len(), |index| index as usize);
            assert_eq!(call["id"].is_string(), index == self.calls.len(), "one id a call: {part}");
            self.calls.resize_with(self.calls.len().max(index + 1), Default::default);
            self.calls[index].0 += call["function"]["name"].as_str().unwrap_or_default();
            self.calls[index].1 += call["function"]["arguments"].as_str().unwrap_or_default();
        }
        for entry in part["logprobs"]["content"].as_array().into_iter().flatten() {
            self.logprobs.push(serde_json::from_value(entry["bytes"].clone()).unwrap());
        }
        self.finish = string(&part["finish_reason"]);
        self.stop_reason = string(&part["stop_reason"]);
    }
}

fn string(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}
