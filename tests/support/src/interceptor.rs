//! Stands in front of a real server, and makes it misbehave on demand.

use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::{Backend, CHAT, JSON, Port, send};

/// It may change the chat answers that aren't streamed.
pub struct Interceptor {
    pub url: String,
    target: Arc<Mutex<String>>,
    _port: Port,
}

impl Backend for Interceptor {
    fn url(&self) -> String {
        self.url.clone()
    }
}

impl Interceptor {
    pub fn to(server: &impl Backend) -> Self {
        Self::editing(server, |_, _| 200)
    }

    /// As a release that accepts these fields and does nothing with them.
    pub fn ignoring(server: &impl Backend, fields: &'static [&'static str]) -> Self {
        Self::ignoring_and_editing(server, fields, |_, _| 200)
    }

    /// `edit` gets a request and its answer's first choice, and gives the status.
    pub fn editing(
        server: &impl Backend,
        edit: impl Fn(&Value, &mut Value) -> u16 + Send + Sync + 'static,
    ) -> Self {
        Self::ignoring_and_editing(server, &[], edit)
    }

    pub fn ignoring_and_editing(
        server: &impl Backend,
        ignored: &'static [&'static str],
        edit: impl Fn(&Value, &mut Value) -> u16 + Send + Sync + 'static,
    ) -> Self {
        let (port, edit) = (Port::reserve(), Arc::new(edit));
        let target = Arc::new(Mutex::new(server.url()));
        let current = Arc::clone(&target);
        port.open(move |request, out| {
            let url = format!("{}{}", current.lock().unwrap(), request.path);
            let body = match request.json() {
                Value::Object(mut fields) if !ignored.is_empty() => {
                    fields.retain(|name, _| !ignored.contains(&name.as_str()));
                    Value::Object(fields).to_string().into_bytes()
                }
                _ => request.body.clone(),
            };
            let reply = send(&request.method, &url, &[], &body).finish();
            if request.path != CHAT || reply.status != 200 || reply.body.starts_with(b"data:") {
                let content_type = reply.header("content-type").unwrap_or("text/plain");
                return out.reply(reply.status, content_type, &reply.body);
            }
            let mut json = reply.json();
            let status = edit(&request.json(), &mut json["choices"][0]);
            out.reply(status, JSON, json.to_string().as_bytes())
        });
        Self { url: port.url(), target, _port: port }
    }

    pub fn switch_to(&self, server: &impl Backend) {
        *self.target.lock().unwrap() = server.url();
    }
}
