//! Writes a response in one server's own shape, and breaks it where the script says.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use super::Dialect::{Edgellm, Llamacpp, Sglang, Trtllm, Vllm};
use super::parser::Step;
use super::socket::Wire;
use super::{Call, Fault, Script, StandIn};

static NEXT_ID: AtomicUsize = AtomicUsize::new(0);
const DONE: &str = "data: [DONE]\n\n";

pub struct Response<'a, 'b> {
    pub server: &'a StandIn,
    pub call: &'a Call,
    /// Its place among the recorded calls.
    pub number: Option<usize>,
    pub wire: &'a mut Wire<'b>,
}

fn cut() -> io::Result<()> {
    Err(io::Error::other("cut on purpose"))
}

impl StandIn {
    pub(super) fn error(&self, code: u16, message: &str) -> Value {
        let error = json!({"object": "error", "message": message, "type": "Error", "code": code});
        if matches!(self.dialect, Trtllm | Sglang) { error } else { json!({"error": error}) }
    }
}

impl Response<'_, '_> {
    pub fn send(mut self, script: &Script) -> io::Result<()> {
        let sent = self.respond(script);
        if sent.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::Other) {
            self.note(|call| call.aborted = true);
        }
        sent
    }

    fn respond(&mut self, script: &Script) -> io::Result<()> {
        let (server, call) = (self.server, self.call);
        let steps = (0..call.body["n"].as_u64().unwrap_or(1) as usize)
            .map(|choice| server.steps(call, &server.write(call, script, choice), script.stride));
        let choices: Vec<Vec<Step>> = steps.collect();
        self.wire.piece = script.piece;
        let id = format!("chatcmpl-{}", NEXT_ID.fetch_add(1, Ordering::Relaxed));
        let envelope = json!({"id": id, "object": "chat.completion.chunk", "created": 1, "model": server.name});
        let is_stream = call.body["stream"] == true;
        match script.fault.map(|(_, fault)| fault) {
            Some(Fault::Status(status)) => return self.refuse(status),
            Some(Fault::HangUp) => return cut(),
            Some(Fault::Queue) => self.wire.wait_for(&server.gate)?,
            Some(Fault::Stall) if !is_stream => self.wire.wait_for(&server.gate)?,
            // trtllm-serve reports its own failures as the client's.
            Some(Fault::Error) if !is_stream => {
                return self.refuse(if server.dialect == Trtllm { 400 } else { 500 });
            }
            _ => {}
        }
        if is_stream {
            self.stream(&envelope, &choices, script.fault)
        } else {
            self.whole(envelope, &choices, script.fault.map(|(_, fault)| fault))
        }
    }

    fn refuse(&mut self, status: u16) -> io::Result<()> {
        self.wire.head(status, "application/json")?;
        self.write(&self.server.error(status, "the engine is unwell").to_string())?;
        self.wire.end()
    }

    fn whole(
        &mut self,
        mut json: Value,
        choices: &[Vec<Step>],
        fault: Option<Fault>,
    ) -> io::Result<()> {
        let written = choices.iter().enumerate().map(|(index, steps)| {
            let mut all = Step::default();
            for step in steps {
                all.ids.extend(&step.ids);
                all.reasoning += &step.reasoning;
                all.content += &step.content;
                for (call, name, arguments) in &step.calls {
                    all.calls.extend(name.clone().map(|name| (*call, Some(name), String::new())));
                    all.calls[*call].2 += arguments;
                }
                all.finish = step.finish;
            }
            if let Some(Fault::Finish(reason)) = fault {
                all.finish = Some(reason);
            }
            let mut choice = self.choice(index, &all);
            choice["message"] = choice.as_object_mut().unwrap().remove("delta").unwrap();
            choice["message"]["role"] = json!("assistant");
            choice
        });
        json["choices"] = written.collect();
        json["object"] = json!("chat.completion");
        json["usage"] = self.usage(choices);
        if self.gives_ids() {
            json["prompt_token_ids"] = json!(self.call.ids);
        }
        self.wire.head(200, "application/json")?;
        if let Some(Fault::Cut | Fault::CutInsideEvent) = fault {
            return self.write("{\"id\":").and(cut());
        }
        self.write(&json.to_string())?;
        self.wire.end()
    }

    fn stream(
        &mut self,
        envelope: &Value,
        choices: &[Vec<Step>],
        fault: Option<(usize, Fault)>,
    ) -> io::Result<()> {
        let dialect = self.server.dialect;
        let event = |field: &str, value: Value, end: &str| {
            let mut chunk = envelope.clone();
            chunk["choices"] = json!([]);
            chunk[field] = value;
            format!("data: {chunk}{end}\n\n")
        };
        self.wire.head(200, "text/event-stream; charset=utf-8")?;
        for index in 0..choices.len() {
            let (delta, end) = match dialect {
                Trtllm => (json!({"role": "assistant"}), " "),
                Llamacpp => (json!({"role": "assistant", "content": null}), ""),
                _ => (json!({"role": "assistant", "content": ""}), ""),
            };
            self.write(&event("choices", json!([{"index": index, "delta": delta}]), end))?;
        }

        let longest = choices.iter().map(Vec::len).max().unwrap();
        let interleaved = (0..longest).flat_map(|at| {
            choices
                .iter()
                .enumerate()
                .filter_map(move |(index, steps)| Some((index, steps.get(at)?)))
        });
        let mut ended = None;
        for (number, (index, step)) in interleaved.enumerate() {
            let mut step = step.clone();
            match fault.filter(|(after, _)| *after == number).map(|(_, fault)| fault) {
                _ if ended == Some(index) => continue,
                Some(Fault::Cut) => return cut(),
                Some(Fault::CutInsideEvent) => return self.write("data: {\"id\":\"ch").and(cut()),
                Some(Fault::EndEarly) => return self.wire.end(),
                Some(Fault::Error) => return self.fail(),
                Some(Fault::Stall) => self.wire.wait_for(&self.server.gate)?,
                Some(Fault::Finish(reason)) => {
                    (step, ended) = (Step { finish: Some(reason), ..Step::default() }, Some(index));
                }
                _ => {}
            }
            for choice in self.chunks(index, step) {
                self.write(&event("choices", json!([choice]), ""))?;
            }
        }
        let options = &self.call.body["stream_options"];
        if options["include_usage"].as_bool().unwrap_or(dialect == Trtllm && options.is_object()) {
            self.write(&event("usage", self.usage(choices), ""))?;
        }
        self.write(DONE)?;
        self.wire.end()
    }

    fn fail(&mut self) -> io::Result<()> {
        let error = json!({"error": {"message": "the engine is unwell", "code": 500}});
        match self.server.dialect {
            Trtllm | Edgellm => return cut(),
            Llamacpp => self.write(&format!("data: {error}\n\n"))?,
            Vllm | Sglang => self.write(&format!("data: {error}\n\n{DONE}"))?,
        }
        self.wire.end()
    }

    fn chunks(&self, index: usize, mut step: Step) -> Vec<Value> {
        let has_text =
            !(step.content.is_empty() && step.reasoning.is_empty() && step.calls.is_empty());
        let (is_sent, finish_is_apart) = match self.server.dialect {
            Vllm => (!step.is_withheld || step.finish.is_some() || self.gives_ids(), false),
            Trtllm => (true, false),
            Sglang | Llamacpp | Edgellm => (has_text, true),
        };
        let finish = step.finish.take_if(|_| finish_is_apart);
        let finish =
            finish.map(|reason| json!({"index": index, "delta": {}, "finish_reason": reason}));
        is_sent.then(|| self.choice(index, &step)).into_iter().chain(finish).collect()
    }

    fn choice(&self, index: usize, step: &Step) -> Value {
        let dialect = self.server.dialect;
        let mut delta = json!({});
        let is_plain = step.reasoning.is_empty() && step.calls.is_empty() && !step.is_withheld;
        if !step.content.is_empty() || is_plain || dialect == Trtllm {
            delta["content"] = json!(step.content);
        }
        if !step.reasoning.is_empty() || dialect == Trtllm {
            delta[if dialect == Vllm { "reasoning" } else { "reasoning_content" }] =
                json!(step.reasoning);
        }
        if !step.calls.is_empty() {
            let calls = step.calls.iter().map(|(index, name, arguments)| match name {
                Some(name) => json!({
                    "index": index, "type": "function",
                    "id": format!("call-{}", NEXT_ID.fetch_add(1, Ordering::Relaxed)),
                    "function": {"name": name, "arguments": arguments},
                }),
                None => json!({"index": index, "function": {"arguments": arguments}}),
            });
            delta["tool_calls"] = calls.collect();
        }
        let mut choice = json!({"index": index, "delta": delta, "finish_reason": step.finish});
        if self.call.body["logprobs"] == true {
            let entries = step.ids.iter().map(|&id| {
                let model = &self.server.model;
                let mut entry = json!({"token": model.decode(&[id]), "logprob": -0.25, "bytes": model.bytes(id)});
                entry["top_logprobs"] = json!([entry]);
                entry
            });
            choice["logprobs"] = json!({"content": entries.collect::<Value>()});
        }
        if self.gives_ids() {
            choice["token_ids"] = json!(step.ids);
        }
        choice
    }

    fn gives_ids(&self) -> bool {
        self.server.dialect == Vllm && self.call.body["return_token_ids"] == true
    }

    fn usage(&self, choices: &[Vec<Step>]) -> Value {
        let written: usize = choices.iter().flatten().map(|step| step.ids.len()).sum();
        let read = self.call.ids.len();
        json!({"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written})
    }

    fn write(&mut self, text: &str) -> io::Result<()> {
        self.note(|call| call.sent.extend(text.bytes()));
        self.wire.write(text.as_bytes())
    }

    fn note(&self, change: impl FnOnce(&mut Call)) {
        if let Some(number) = self.number {
            change(&mut self.server.calls.lock().unwrap()[number]);
        }
    }
}
