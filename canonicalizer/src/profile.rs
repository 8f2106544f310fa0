//! Model profiles: the prompt of a model that has no usable template, as segments encoded apart.

use std::collections::BTreeMap;
use std::path::Path;

use plumbline_jinja::{self as jinja, Buffer, Value, exception, is_space};
use serde::Deserialize;

use crate::chat::joined;
use crate::request::{Request, part_type};
use crate::{Error, Prompt, Tokenizer, files};

const BUILT_IN: [(&str, &str); 1] =
    [("hunyuan-image-3", include_str!("../profiles/hunyuan-image-3.toml"))];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    /// A built-in profile applies to models whose `config.json` names one of these.
    #[serde(default)]
    model_types: Vec<String>,
    #[serde(default)]
    architectures: Vec<String>,
    #[serde(default)]
    stop: Vec<String>,
    #[serde(default)]
    stop_ids: Vec<u32>,
    default_system: Option<String>,
    segments: Segments,
    images: Option<Images>,
    trigger: Option<Trigger>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Segments {
    #[serde(default)]
    begin: Vec<String>,
    system: Option<Vec<String>>,
    user: Vec<String>,
    assistant: Option<Vec<String>>,
    #[serde(default)]
    generation: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Images {
    token: String,
    max: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Trigger {
    /// The request's field, or template kwarg, that picks one of `values`.
    field: String,
    default: Option<String>,
    values: BTreeMap<String, String>,
}

/// What a list of segments may refer to.
#[derive(Default)]
struct Turn<'a> {
    text: &'a str,
    images: usize,
    trigger: &'a str,
}

impl Profile {
    /// A built-in profile by name, or else a file.
    pub fn load(name: &str) -> Result<Self, Error> {
        match BUILT_IN.iter().find(|(known, _)| *known == name) {
            Some((_, toml)) => Self::parse(name, toml),
            None if Path::new(name).exists() => Self::parse(name, &files::read(name.as_ref())?),
            None => {
                let names = BUILT_IN.map(|(name, _)| name).join(", ");
                Err(Error::bad_file(name, format!("no such file or built-in profile ({names})")))
            }
        }
    }

    pub fn for_model(config: &serde_json::Value) -> Result<Option<Self>, Error> {
        for (name, toml) in BUILT_IN {
            let profile = Self::parse(name, toml)?;
            if profile.model_types.iter().any(|known| config["model_type"] == **known)
                || profile.architectures.iter().any(|known| config["architectures"][0] == **known)
            {
                return Ok(Some(profile));
            }
        }
        Ok(None)
    }

    pub fn parse(name: &str, toml: &str) -> Result<Self, Error> {
        let profile: Self =
            toml::from_str(toml).map_err(|e| Error::bad_file(name, e.to_string().trim_end()))?;
        profile.check().map_err(|reason| Error::bad_file(name, reason))?;
        Ok(profile)
    }

    fn check(&self) -> Result<(), String> {
        let Segments { system, user, assistant, .. } = &self.segments;
        for (role, segments) in
            [("system", system.as_ref()), ("user", Some(user)), ("assistant", assistant.as_ref())]
        {
            if segments.is_some_and(|segments| !segments.iter().any(|s| s.contains("{text}"))) {
                return Err(format!("segments.{role} lacks {{text}}"));
            }
        }
        match &self.trigger {
            Some(Trigger { default: Some(name), values, .. }) if !values.contains_key(name) => {
                Err(format!("trigger.default {name:?} is not among trigger.values"))
            }
            _ => Ok(()),
        }
    }

    pub fn stop_ids(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let named = self.stop.iter().filter_map(|token| {
            tokenizer.id_of_token(token).or_else(|| {
                tracing::warn!("the profile's stop token {token} is not in the vocabulary");
                None
            })
        });
        named.chain(self.stop_ids.iter().copied()).collect()
    }

    pub fn prompt(&self, request: &Request, tokenizer: &Tokenizer) -> Result<Prompt, Error> {
        let (mut text, mut ids) = (Buffer::default(), Vec::new());
        for segment in self.lay_out(request)? {
            text.push(&segment)?;
            ids.extend(tokenizer.encode_prompt(&segment, false)?);
        }
        let placeholder =
            self.images.as_ref().and_then(|images| tokenizer.id_of_token(&images.token));
        Ok(request.unexpanded(text.into_string(), ids, placeholder))
    }

    pub fn lay_out(&self, request: &Request) -> jinja::Result<Vec<String>> {
        let most = self.images.as_ref().map_or(0, |images| images.max.unwrap_or(usize::MAX));
        if request.media.len() > most {
            return Err(exception!("the model's profile takes at most {most} images"));
        }
        if request.field("tools").is_some_and(Value::is_true) {
            return Err(exception!("the model's profile has no place for tools"));
        }
        let Segments { begin, system, user, assistant, generation } = &self.segments;
        let trigger = self.trigger(request)?;
        let mut all = self.fill(begin, &Turn::default());
        for (index, message) in request.messages.iter().enumerate() {
            let role = message.field("role").and_then(Value::as_str).unwrap_or_default();
            let is_system = matches!(role, "system" | "developer");
            if let Some((segments, text)) = system.as_ref().zip(self.default_system.as_ref())
                && index == 0
                && !is_system
            {
                all.extend(self.fill(segments, &Turn { text, ..Turn::default() }));
            }
            let (text, images) = content(message)?;
            let last = index + 1 == request.messages.len();
            if last && request.continue_final_message && role == "assistant" {
                let trigger = if text.starts_with(trigger) { "" } else { trigger };
                all.extend(self.fill(generation, &Turn { trigger, ..Turn::default() }));
                all.push(text);
                return Ok(all);
            }
            let text = if is_system { text.trim_matches(is_space) } else { &text };
            let segments = match role {
                _ if is_system && text.is_empty() && images == 0 => continue,
                _ if is_system => system.as_ref(),
                "user" => Some(user),
                "assistant" => assistant.as_ref(),
                _ => None,
            };
            let places_images = |all: &&Vec<String>| all.iter().any(|s| s.contains("{images}"));
            let segments = segments.filter(|all| images == 0 || places_images(all));
            let segments = segments.ok_or_else(|| {
                exception!("the model's profile has no place for message {index}")
            })?;
            all.extend(self.fill(segments, &Turn { text, images, trigger }));
        }
        if request.continue_final_message {
            return Err(exception!("the model's profile can continue only the assistant"));
        }
        if request.add_generation_prompt {
            all.extend(self.fill(generation, &Turn { trigger, ..Turn::default() }));
        }
        Ok(all)
    }

    fn trigger(&self, request: &Request) -> jinja::Result<&str> {
        let Some(Trigger { field, default, values }) = &self.trigger else { return Ok("") };
        let given = request.field(field).or_else(|| request.field("extra_body")?.field(field));
        let given = given.or(request.variables.get(field)).filter(|value| !value.is_none());
        let Some(name) = given.map(Value::str).transpose()?.or(default.as_deref()) else {
            return Ok("");
        };
        let known = || values.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        values
            .get(name)
            .map(String::as_str)
            .ok_or_else(|| exception!("`{field}` must be one of {}", known()))
    }

    fn fill(&self, segments: &[String], turn: &Turn) -> Vec<String> {
        let images = self.images.as_ref().map_or("", |images| &images.token).repeat(turn.images);
        // The text goes in last, so that braces in it stay text.
        let fill = |segment: &String| {
            segment
                .replace("{images}", &images)
                .replace("{trigger}", turn.trigger)
                .replace("{text}", turn.text)
        };
        segments.iter().map(fill).collect()
    }
}

/// A message's text, and its number of images.
fn content(message: &Value) -> jinja::Result<(String, usize)> {
    let Some(content) = message.field("content") else { return Ok((String::new(), 0)) };
    let Some(parts) = content.as_list() else { return Ok((joined(content, None)?, 0)) };
    let texts: Vec<_> = parts.iter().filter(|part| part_type(part) != "image").cloned().collect();
    let images = parts.len() - texts.len();
    Ok((joined(&Value::list(texts)?, None)?, images))
}
