//! Which rules one request meets, and the settings that it gets.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use plumbline_config::Config;
use plumbline_proxy::Explanation;
use serde_json::{Value, json};
use ureq::http::{HeaderMap, HeaderName, HeaderValue};

use crate::input;

const CHAT: &str = "/v1/chat/completions";
const ONE_WORD: &str = r#"{"messages": [{"role": "user", "content": "Hi"}]}"#;

#[derive(clap::Args)]
#[group(id = "explain")]
#[command(next_help_heading = "Trying a request")]
pub struct Args {
    /// Its body, or `-` [default: a one-word chat]
    #[arg(long, value_name = "FILE")]
    pub request: Option<PathBuf>,
    /// One of its headers; give it once for each
    #[arg(long, value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// Its path [default: /v1/chat/completions]
    #[arg(long, value_name = "PATH")]
    route: Option<String>,
    /// Print its rules and settings as JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn is_wanted(&self) -> bool {
        self.request.is_some() || !self.header.is_empty() || self.route.is_some() || self.json
    }

    pub fn run(&self, config: &Config, out: &mut impl Write) -> Result<()> {
        let body = self.request.as_deref().map(input::text).transpose()?;
        let body = body.as_deref().unwrap_or(ONE_WORD);
        let route = self.route.as_deref().and_then(|route| route.split('?').next()).unwrap_or(CHAT);
        ensure!(route.starts_with('/'), "--route takes a path, like {CHAT}");
        let Explanation { plan, is_fully_read, is_guarded } =
            plumbline_proxy::explain(config, route, &self.headers()?, body.as_bytes());
        if !is_fully_read {
            eprintln!(
                "warning: this body can't be read in full on {route}, so each rule with `backends` or `confine_to` \
                 that it might meet applies"
            );
        }
        if !config.backends.iter().any(|backend| plan.allows(backend.name())) {
            eprintln!("warning: no backend is left, so `serve` refuses this request with 403");
        } else if !is_guarded {
            eprintln!(
                "warning: `serve` only relays this request, so only `backends` has an effect"
            );
        }

        let rules = config.rule_names().enumerate();
        let rules = rules.map(|(index, name)| (index + 1, name, plan.rules.contains(&index)));
        if self.json {
            let rules = rules
                .map(|(number, name, met)| json!({"number": number, "name": name, "met": met}));
            writeln!(out, "{}", json!({"rules": Vec::from_iter(rules), "settings": plan}))?;
            return Ok(());
        }
        for (number, name, is_met) in rules {
            let name = name.map(|name| format!(" {name:?}")).unwrap_or_default();
            writeln!(out, "{:7}  rule {number}{name}", if is_met { "met" } else { "not met" })?;
        }
        writeln!(out, "{}", if config.rule_names().count() == 0 { "no rules\n" } else { "" })?;
        write_settings(out, "", &json!(plan))
    }

    /// A header may hold a key, so a bad one is not repeated.
    fn headers(&self) -> Result<HeaderMap> {
        let parse = |header: &String| {
            let (name, value) = header.split_once(':')?;
            HeaderName::try_from(name.trim()).ok().zip(HeaderValue::try_from(value.trim()).ok())
        };
        let headers: Option<_> = self.header.iter().map(parse).collect();
        headers.context("--header takes NAME: VALUE, like 'x-team: ocr'")
    }
}

/// As lines of the file, without those that aren't set.
fn write_settings(out: &mut impl Write, prefix: &str, settings: &Value) -> Result<()> {
    for (name, value) in settings.as_object().into_iter().flatten() {
        match value {
            Value::Null => {}
            Value::Object(_) => write_settings(out, &format!("{prefix}{name}."), value)?,
            _ => writeln!(out, "{prefix}{name} = {value}")?,
        }
    }
    Ok(())
}
