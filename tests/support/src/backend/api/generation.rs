//! What the model wrote for one request, before any API gives it a shape.

use serde_json::{Value, json};

use crate::backend::parser::Step;
use crate::backend::{Call, Fault, MockBackend, Script};

pub struct Generation<'a> {
    pub backend: &'a MockBackend,
    /// In its own API's words.
    pub request: &'a Value,
    calls: &'a [Call],
    /// `n` for each prompt.
    pub choices: Vec<Vec<Step>>,
}

impl<'a> Generation<'a> {
    pub fn new(
        backend: &'a MockBackend,
        request: &'a Value,
        calls: &'a [Call],
        scripts: &[Script],
    ) -> Self {
        let choices = calls.iter().zip(scripts).flat_map(|(call, script)| {
            (0..call.body["n"].as_f64().unwrap_or(1.0) as usize).map(move |choice| {
                let mut steps =
                    backend.steps(call, &backend.write(call, script, choice), script.stride);
                if script.runs_out && choice + 1 >= script.texts.len() {
                    steps.last_mut().unwrap().finish = Some("length");
                }
                steps
            })
        });
        let mut generation = Self { backend, request, calls, choices: choices.collect() };
        if let Some((after, Fault::Finish(reason))) = scripts[0].fault {
            generation.finish_early(after, reason);
        }
        generation
    }

    /// In a stream, the choice whose turn it is ends. A whole answer only changes its reason.
    fn finish_early(&mut self, after: usize, reason: &'static str) {
        if self.request["stream"] != true {
            for steps in &mut self.choices {
                steps.last_mut().unwrap().finish = Some(reason);
            }
        } else if let Some(&(index, at)) = self.order().get(after) {
            self.choices[index].truncate(at);
            self.choices[index].push(Step { finish: Some(reason), ..Step::default() });
        }
    }

    pub fn call(&self) -> &Call {
        &self.calls[0]
    }

    /// The choices take turns. Gives each step's choice, and its place in that.
    pub fn order(&self) -> Vec<(usize, usize)> {
        let longest = self.choices.iter().map(Vec::len).max().unwrap();
        let turns =
            (0..longest).flat_map(|at| (0..self.choices.len()).map(move |index| (index, at)));
        turns.filter(|&(index, at)| at < self.choices[index].len()).collect()
    }

    pub fn content(&self, choice: usize) -> String {
        self.choices[choice].iter().map(|step| &*step.content).collect()
    }

    pub fn finish(&self, choice: usize) -> &'static str {
        self.choices[choice].last().unwrap().finish.unwrap()
    }

    /// Of the first choice: each block's kind (`reasoning`, `content`, or a function's name) and
    /// its pieces.
    pub fn blocks(&self) -> Vec<(&str, Vec<&str>)> {
        let mut blocks: Vec<(&str, Vec<&str>)> = Vec::new();
        for step in &self.choices[0] {
            let prose = [("reasoning", &step.reasoning), ("content", &step.content)];
            for (kind, text) in prose.into_iter().filter(|(_, text)| !text.is_empty()) {
                if blocks.last().is_none_or(|(last, _)| *last != kind) {
                    blocks.push((kind, Vec::new()));
                }
                blocks.last_mut().unwrap().1.push(text);
            }
            for (_, name, arguments) in &step.calls {
                blocks.extend(name.as_deref().map(|name| (name, Vec::new())));
                if !arguments.is_empty() {
                    blocks.last_mut().unwrap().1.push(arguments);
                }
            }
        }
        blocks
    }

    /// Tokens read and written.
    pub fn usage(&self) -> (usize, usize) {
        let read = self.calls.iter().map(|call| call.ids.len()).sum();
        (read, self.choices.iter().flatten().map(|step| step.ids.len()).sum())
    }

    pub fn openai_usage(&self) -> Value {
        let (read, written) = self.usage();
        json!({"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written})
    }
}
