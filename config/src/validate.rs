//! The checks that span several values.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::time::Duration;

use crate::values::UNREAD;
use crate::{ClientKey, Config, Error, Mode, Role, suggest};

/// A value that doesn't go with the others.
pub(crate) struct Conflict {
    /// Where to show it, as `backends.1.name`. If that isn't written, the table above it is shown.
    pub key: String,
    /// Which bytes of that key's text.
    pub part: Option<Range<usize>>,
    pub message: String,
    pub help: Option<String>,
    /// Keys, as `backends.name`, that the check relies on. A mistake in one of them hides this.
    pub needs: &'static [&'static str],
}

impl Conflict {
    pub fn new(key: impl Into<String>, message: impl Into<String>) -> Self {
        Self { key: key.into(), part: None, message: message.into(), help: None, needs: &[] }
    }

    /// From a section's own check, whose message starts with the dotted key.
    fn of_section(checked: Result<(), String>) -> Option<Self> {
        let message = checked.err()?;
        Some(Self::new(message.split(' ').next()?, &message))
    }

    pub fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    pub fn needs(self, needs: &'static [&'static str]) -> Self {
        Self { needs, ..self }
    }
}

impl Config {
    /// Checks that the whole can be served.
    pub fn validate(&self) -> Result<(), Error> {
        match &self.conflicts()[..] {
            [] => Ok(()),
            conflicts => Err(self.source.report_conflicts(self, conflicts)),
        }
    }

    pub(crate) fn conflicts(&self) -> Vec<Conflict> {
        let mut found = Vec::new();
        self.check_backends(&mut found);
        self.check_rules(&mut found);
        self.check_client_keys(&mut found);
        found.extend(Conflict::of_section(self.limits.validate()));
        if let Some(tls) = &self.shadow.tls {
            let checked =
                Conflict::of_section(tls.validate("shadow.tls", self.shadow.url.as_ref()));
            found.extend(checked.map(|conflict| conflict.needs(&["shadow.tls", "shadow.url"])));
        }
        if self.listen == self.admin && self.listen.0.port() != 0 {
            let message = format!("listen and admin are both {}", self.listen.0);
            let key = if self.admin == Self::default().admin { "listen" } else { "admin" };
            found.push(Conflict::new(key, message).needs(&["listen", "admin"]));
        }
        if self.shadow.gpu_share.get() == 0.0 {
            let conflict = Conflict::new("shadow.gpu_share", "shadow.gpu_share must be above 0");
            found.push(conflict.help("`sample = 0` turns the shadow off"));
        }
        found.extend(zero_timeouts(
            "guard",
            [self.guard.first_token_timeout, self.guard.stall_timeout],
        ));
        found
    }

    fn check_backends(&self, found: &mut Vec<Conflict>) {
        if !self.backends.iter().any(|backend| backend.role == Role::Serve) {
            let help = "give --backend URL, or a [[backends]] entry with role = \"serve\"";
            let conflict = Conflict::new("backends.0.role", "no backend serves");
            found.push(conflict.help(help).needs(&["backends.role"]));
        }
        let canaries =
            (0..self.backends.len()).filter(|&it| self.backends[it].role == Role::Canary);
        found.extend(canaries.skip(1).map(|index| {
            Conflict::new(
                format!("backends.{index}.role"),
                "there can be only one canary at a time",
            )
        }));
        let mut names = HashSet::new();
        for (index, backend) in self.backends.iter().enumerate() {
            let name = backend.name();
            let at = |key: &str, message| Conflict::new(format!("backends.{index}.{key}"), message);
            if name.is_empty() || name.chars().any(char::is_control) {
                found.push(at(
                    "name",
                    format!("the backend at {} needs a printable name", backend.url),
                ));
            } else if !names.insert(name) {
                let conflict = at("name", format!("two backends are named `{name}`"));
                let is_default = name == backend.url.authority().as_str();
                let needs: &[&str] = if is_default { &["backends.name"] } else { &[] };
                found.push(conflict.help("give each its own `name`").needs(needs));
            }
            if backend.tolerance.is_some_and(|nats| !(nats > 0.0 && nats.is_finite())) {
                found.push(at("tolerance", "a tolerance must be a number above 0".into()));
            }
            if let Some(tls) = &backend.tls
                && let Err(why) = tls.validate("backends.tls", Some(&backend.url))
            {
                found.push(at("tls", why).needs(&["backends.tls"]));
            }
            if backend.api_key.is_some() && self.client_keys.is_empty() {
                let message = format!("backend `{name}` has an api_key, which would let anyone in");
                let conflict = at("api_key", message).help("list the clients' keys in client_keys");
                found.push(conflict.needs(&["client_keys"]));
            }
        }
    }

    fn check_client_keys(&self, found: &mut Vec<Conflict>) {
        let mut names = HashMap::new();
        // Where keys weren't fetched, they are all alike.
        let fetched =
            self.client_keys.iter().enumerate().filter(|(_, it)| it.key.expose() != UNREAD);
        for (index, ClientKey { name, key }) in fetched {
            if *names.entry(key.expose()).or_insert(name) != name {
                let message = "this key is listed before, under another name";
                found.push(Conflict::new(format!("client_keys.{index}"), message));
            }
        }
    }

    fn check_rules(&self, found: &mut Vec<Conflict>) {
        let names = Vec::from_iter(self.backends.iter().map(|backend| backend.name()));
        let known = HashSet::<&str>::from_iter(names.iter().copied());
        for (index, rule) in self.rules.iter().enumerate() {
            found.extend(rule.when.errors().iter().map(|error| Conflict {
                part: error.span.clone(),
                help: error.help.clone(),
                ..Conflict::new(format!("rules.{index}.when"), &error.message)
            }));
            found.extend(zero_timeouts(&format!("rules.{index}.guard"), rule.timeouts()));
        }
        let lists = self.rules.iter().enumerate().flat_map(|(index, rule)| {
            let lists = [("backends", &rule.backends), ("confine_to", &rule.confine_to)];
            lists.into_iter().filter_map(move |(key, list)| Some((index, key, list.as_ref()?)))
        });
        for (index, key, allowed) in lists {
            let key = format!("rules.{index}.{key}");
            if allowed.is_empty() {
                let conflict = Conflict::new(&key, "this rule allows no backend");
                let needs = &["rules.backends", "rules.confine_to"];
                found.push(conflict.help("to allow all, leave it out").needs(needs));
            }
            for (place, name) in
                allowed.iter().enumerate().filter(|(_, it)| !known.contains(it.as_str()))
            {
                let mut conflict = Conflict::new(
                    format!("{key}.{place}"),
                    format!("no backend is named `{name}`"),
                );
                // A suggestion costs a look at every name, and only the first are shown.
                if !names.is_empty() && found.len() < 100 {
                    conflict =
                        conflict.help(suggest::closest_or_all(name, &names, "the backends are"));
                }
                found.push(conflict.needs(&["backends.name"]));
            }
        }
    }

    /// Settings that are accepted but do nothing, each as a sentence.
    pub fn warnings(&self) -> Vec<&'static str> {
        [
            (
                self.mode == Mode::Bypass && self.rules.iter().any(|rule| rule.mode.is_some()),
                "a rule's mode has no effect while the file's own is bypass",
            ),
            (
                self.shadow.url.is_some() && self.model.is_none(),
                "shadow.url has no effect without a model",
            ),
        ]
        .into_iter()
        .filter_map(|(applies, warning)| applies.then_some(warning))
        .collect()
    }
}

/// Other proxies take 0 for "no limit". Here it would fail every answer.
fn zero_timeouts(section: &str, timeouts: [Option<Duration>; 2]) -> impl Iterator<Item = Conflict> {
    let named = ["first_token_timeout", "stall_timeout"].into_iter().zip(timeouts);
    named.filter(|(_, time)| *time == Some(Duration::ZERO)).map(move |(name, _)| {
        Conflict::new(format!("{section}.{name}"), format!("a {name} of 0 would fail every answer"))
            .help("for no limit leave it out, or in a rule write \"24h\"")
    })
}
