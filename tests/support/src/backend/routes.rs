//! What the mock backend does with each route.

use std::io;

use serde_json::{Value, json};

use super::Dialect::{Sglang, Trtllm};
use super::api::{Api, Generation};
use super::delivery::Delivery;
use super::{Call, Health, MockBackend, Refusal, Script};
use crate::server::cut;
use crate::{EVENT_STREAM, JSON, QUESTION, RESPONSES, Request, ResponseWriter};

impl MockBackend {
    pub(super) fn handle(&self, request: Request, out: &mut ResponseWriter) -> io::Result<()> {
        out.keeps_connection = self.keeps_connections;
        let (canned, health) = {
            let mut state = self.state();
            state.requests.push(request.clone());
            let is_canned = request.headers.contains_key("x-canned");
            let canned = state
                .canned
                .as_ref()
                .filter(|(route, _)| is_canned && request.path.starts_with(route));
            (canned.cloned(), state.health)
        };
        if let Some((_, canned)) = canned {
            return canned.write_to(out);
        }
        let bearer = self.key.map(|key| format!("Bearer {key}"));
        let is_let_in = bearer.is_none() || request.headers.get("authorization") == bearer.as_ref();
        let (route, body) = (request.route(), request.json());
        let api = Api::of(route).filter(|api| *api == Api::Chat || !self.serves_only_chat);
        let answer = match (route, api) {
            _ if self.missing_routes.contains(&route) => Err((404, "Not Found".into())),
            _ if route.starts_with("/v1") && !is_let_in => Err((401, "Unauthorized".into())),
            (_, Some(_)) if request.method == "GET" => Err((405, "Method Not Allowed".into())),
            (_, Some(_)) if health == Health::HidesDeath => {
                Err((400, "the executor has shut down".into()))
            }
            (_, Some(api)) => match self.calls_of(api, &request, &body) {
                Ok(calls) if calls[0].ids.len() > self.max_prompt => {
                    if self.dialect == Trtllm && body["stream"] == true {
                        return out.head(200, &[("content-type", EVENT_STREAM)]).and(cut());
                    }
                    Err((400, "the prompt is too long".into()))
                }
                Ok(calls) => return self.generate(api, &body, &calls, out),
                Err(refusal) => Err(refusal),
            },
            ("/health", _) => match health {
                Health::Passes | Health::HidesDeath => Ok(json!({})),
                Health::PassesAfter(seconds) => {
                    std::thread::sleep(std::time::Duration::from_secs(seconds));
                    Ok(json!({}))
                }
                Health::Fails => Err((503, "the engine is dead".into())),
                Health::Hangs => return out.hang(),
            },
            ("/cluster_info", _)
                if self.dialect == Trtllm && self.missing_routes == ["/v1/models"] =>
            {
                Ok(json!({"is_ready": true}))
            }
            ("/v1/models", _) => Ok(self.listing()),
            _ if route.starts_with(RESPONSES) => self.state().stored.at(route),
            _ => self.read_back(route, &body),
        };
        let (status, json) = match answer {
            Ok(json) => (200, json),
            Err((status, message)) => (status, self.error(status, &message)),
        };
        out.reply(status, JSON, json.to_string().as_bytes())
    }

    pub(super) fn error(&self, code: u16, message: &str) -> Value {
        let error = json!({"object": "error", "message": message, "type": "Error", "code": code});
        if matches!(self.dialect, Trtllm | Sglang) { error } else { json!({"error": error}) }
    }

    fn listing(&self) -> Value {
        let entry = |id: &str, parent: Option<&str>| json!({"id": id, "object": "model", "owned_by": self.owner, "root": id, "parent": parent});
        let mut models = vec![entry(self.name, None)];
        models.extend(self.adapters.iter().map(|adapter| entry(adapter, Some(self.name))));
        json!({"object": "list", "data": models})
    }

    fn calls_of(&self, api: Api, request: &Request, body: &Value) -> Result<Vec<Call>, Refusal> {
        let chats = api.to_chat(self, body)?.into_iter();
        chats.map(|chat| self.accept(request.clone(), chat)).collect()
    }

    fn generate(
        &self,
        api: Api,
        body: &Value,
        calls: &[Call],
        out: &mut ResponseWriter,
    ) -> io::Result<()> {
        let is_stream = body["stream"] == true;
        // The proxy asks for one token of a prompt when it wants no more than its size.
        let is_count = calls[0].body["max_tokens"] == 1 && !is_stream;
        let is_own = calls[0].prompt.contains(QUESTION) && !is_count;
        let script_for = self.state().script_for.clone();
        let script = |call: &Call| match is_own || self.scripts_all_prompts {
            true => script_for(call),
            false if call.prompt.contains("red red") && !call.is_penalised => {
                Script::of("red red red")
            }
            false if self.starts_in_reasoning => Script::of("Easy.</think>That would be Paris."),
            false => Script::of("That would be Paris, I believe."),
        };
        let scripts: Vec<Script> = calls.iter().map(script).collect();
        let (mut recorded, mut cut_after_events) = (0..0, None);
        if is_own {
            let mut state = self.state();
            recorded = state.calls.len()..state.calls.len() + calls.len();
            state.calls.extend_from_slice(calls);
            cut_after_events = state.cut_after_events;
        }

        let generation = Generation::new(self, body, calls, &scripts);
        let rendered = api.render(&generation);
        let script = &scripts[0];
        if api == Api::Responses && script.fault.is_none() && cut_after_events.is_none() {
            self.state().stored.keep(&generation, &rendered.whole);
        }
        Delivery { backend: self, api, script, is_stream, cut_after_events, recorded, out }
            .send(rendered)
    }
}
