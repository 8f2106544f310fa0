//! From tokens to deltas: the detokenizer, stop strings, and the reasoning and tool parsers.

use super::Dialect::{Llamacpp, Sglang, Vllm};
use super::{Call, MockBackend};

/// What one step of one choice says.
#[derive(Clone, Default)]
pub struct Step {
    pub ids: Vec<u32>,
    pub reasoning: String,
    pub content: String,
    /// A call's index, its name if it begins here, and more of its arguments.
    pub calls: Vec<(usize, Option<String>, String)>,
    /// The parser kept this step's text to itself.
    pub is_withheld: bool,
    pub finish: Option<&'static str>,
}

#[derive(PartialEq)]
enum State {
    Content,
    Reasoning,
    CallName(String),
    CallArguments,
}

impl MockBackend {
    pub(super) fn steps(&self, call: &Call, ids: &[u32], stride: usize) -> Vec<Step> {
        let body = &call.body;
        let limit = body["max_completion_tokens"].as_u64().or(body["max_tokens"].as_u64());
        let limit = limit.map_or(usize::MAX, |limit| limit as usize);
        let stops: Vec<&str> = (body["stop"].as_array().into_iter().flatten())
            .chain([&body["stop"]])
            .filter_map(|stop| stop.as_str())
            .collect();
        let mut parser = Parser {
            state: self.first_state(call),
            has_tools: body["tools"].is_array(),
            parses_reasoning: self.parses_reasoning,
            calls: 0,
            unread: String::new(),
        };

        let strides: Vec<&[u32]> = ids[..ids.len().min(limit)].chunks(stride).collect();
        let (mut steps, mut bytes, mut shown) = (Vec::new(), Vec::new(), 0);
        for (number, &ids_now) in strides.iter().enumerate() {
            let spoken = ids_now.iter().map(|&id| self.model.bytes(id));
            bytes.extend(spoken.filter(|token| !token.starts_with(b"<|")).flatten());
            let text = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
            let stopped_at = stops.iter().filter_map(|stop| text.find(stop)).min();
            let is_last = stopped_at.is_some() || number + 1 == strides.len();
            let end =
                stopped_at.unwrap_or(if is_last { text.len() } else { self.safe(text, &stops) });
            let mut step = parser.read(&text[shown..end.max(shown)], is_last);
            shown = end.max(shown);
            step.ids = ids_now.to_vec();
            step.finish = is_last.then_some(match stopped_at {
                None if ids.len() >= limit => "length",
                _ if parser.calls > 0 => "tool_calls",
                _ => "stop",
            });
            steps.push(step);
            if is_last {
                return steps;
            }
        }
        vec![Step { finish: Some("stop"), ..Step::default() }]
    }

    fn first_state(&self, call: &Call) -> State {
        let sees_prefill = match self.dialect {
            _ if self.parser_is_blind => false,
            Vllm | Llamacpp => true,
            // It looks at the last message, which forced ids leave as it was.
            Sglang => !call.is_forced,
            _ => false,
        };
        let is_inside = match sees_prefill && !call.prefix.is_empty() {
            true => call.prefix.contains("<think>") && !call.prefix.contains("</think>"),
            false => {
                self.starts_in_reasoning
                    && call.body["chat_template_kwargs"]["enable_thinking"] != false
            }
        };
        if is_inside { State::Reasoning } else { State::Content }
    }

    /// How much of `text` can be sent, whatever comes next.
    fn safe(&self, text: &str, stops: &[&str]) -> usize {
        let mut starts = text.char_indices().map(|(at, _)| at);
        if self.dialect == Vllm {
            // It lags by a fixed number of characters, and so splits tokens.
            let lag = stops.iter().map(|stop| stop.chars().count() - 1).max().unwrap_or(0);
            return starts.rev().take(lag).last().unwrap_or(text.len());
        }
        let begins_stop = |at: &usize| stops.iter().any(|stop| stop.starts_with(&text[*at..]));
        if stops.is_empty() { text.len() } else { starts.find(begins_stop).unwrap_or(text.len()) }
    }
}

struct Parser {
    state: State,
    has_tools: bool,
    parses_reasoning: bool,
    calls: usize,
    unread: String,
}

impl Parser {
    fn read(&mut self, text: &str, is_last: bool) -> Step {
        let mut step = Step::default();
        for c in text.chars() {
            self.unread.push(c);
            let tags = match self.state {
                _ if !self.parses_reasoning => &[],
                State::Content if self.has_tools => &["<think>", "<tool_call>"][..],
                State::Content => &["<think>"],
                State::Reasoning => &["<think>", "</think>"],
                State::CallName(_) | State::CallArguments => &["</tool_call>"],
            };
            if !tags.iter().any(|tag| tag.starts_with(&self.unread)) {
                self.emit(&mut step);
            } else if tags.contains(&self.unread.as_str()) {
                self.state = match std::mem::take(&mut self.unread).as_str() {
                    "<think>" => State::Reasoning,
                    "<tool_call>" => State::CallName(String::new()),
                    _ => State::Content,
                };
            }
        }
        if is_last {
            self.emit(&mut step);
        }
        let is_mute = step.content.is_empty() && step.reasoning.is_empty() && step.calls.is_empty();
        step.is_withheld = is_mute && !text.is_empty();
        step
    }

    fn emit(&mut self, step: &mut Step) {
        let text = std::mem::take(&mut self.unread);
        match &mut self.state {
            State::Content => step.content += &text,
            State::Reasoning => step.reasoning += &text,
            State::CallName(name) if text == "=" => {
                step.calls.push((self.calls, Some(std::mem::take(name)), String::new()));
                self.calls += 1;
                self.state = State::CallArguments;
            }
            State::CallName(name) => *name += &text,
            State::CallArguments => match step.calls.last_mut() {
                Some((_, _, arguments)) => *arguments += &text,
                None => step.calls.push((self.calls - 1, None, text)),
            },
        }
    }
}
