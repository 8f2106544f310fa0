//! Rules: a condition on a request, and the settings that apply when it holds.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::checks::CheckOverrides;
use crate::condition::Condition;
use crate::values::{self, Fraction};
use crate::{Backend, CanonicalizeMode, Config, Guard, OnLoop, RequestFacts};

/// The settings for one request. It serializes with the file's keys.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// Loop detection and rescue.
    pub guard: Guard,
    /// When the canonical ids are sent.
    pub canonicalize: CanonicalizeMode,
    /// Whether log lines may quote its prompt or its answer.
    pub log_text: bool,
    /// The chance that the shadow checks it.
    pub sample: f64,
    /// How many of its answer's tokens are scored.
    pub max_answer_tokens: usize,
    backends: Option<Arc<[String]>>,
}

impl Plan {
    /// Whether the request may be sent to the backend of this name.
    pub fn allows(&self, backend: &str) -> bool {
        self.backends.as_ref().is_none_or(|names| names.iter().any(|name| name == backend))
    }

    /// Of the backends that it allows, leaves those that `keep` accepts.
    pub fn confine(&mut self, config: &Config, keep: impl Fn(&Backend) -> bool) {
        let left = config.backends.iter().filter(|it| self.allows(it.name()) && keep(it));
        self.backends = Some(left.map(|backend| backend.name().to_owned()).collect());
    }
}

impl Serialize for Plan {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        let guard = &self.guard;
        let settings = serde_json::json!({
            "backends": self.backends.as_deref(),
            "guard": {
                "on_loop": guard.on_loop,
                "max_hold": guard.max_hold.map(values::time_text),
                "nudge": guard.nudge,
                "max_call_hold": values::time_text(guard.max_call_hold),
                "checks": guard.checks,
                "stream_upstream": guard.stream_upstream,
                "first_token_timeout": guard.first_token_timeout.map(values::time_text),
                "stall_timeout": guard.stall_timeout.map(values::time_text),
            },
            "canonicalize": { "mode": self.canonicalize, "log_text": self.log_text },
            "shadow": { "sample": self.sample, "max_answer_tokens": self.max_answer_tokens },
        });
        settings.serialize(output)
    }
}

impl Config {
    /// Applies the rules that a request meets, in order.
    pub fn plan(&self, request: &RequestFacts) -> Plan {
        let mut plan = self.plan_without_rules();
        for rule in self.rules.iter().filter(|rule| rule.when.holds(request)) {
            rule.apply(&mut plan);
        }
        plan
    }

    /// The settings for a request whose body could not be read, or was not.
    ///
    /// A rule with `backends` applies if some body could meet it, and any other rule only if every
    /// body would. The plan allows only the backends that it would allow whatever the body holds,
    /// and that may be none.
    pub fn plan_unread(&self, route: &str, headers: &HeaderMap) -> Plan {
        let mut plan = self.plan_without_rules();
        for rule in &self.rules {
            let Some(certainty) = rule.applies_unread(route, headers) else { continue };
            let earlier = plan.backends.clone();
            rule.apply(&mut plan);
            // If the body doesn't meet this rule after all, the earlier backends still hold.
            if let (Certainty::Possible, Some(earlier)) = (certainty, earlier) {
                let both = earlier.iter().filter(|name| plan.allows(name)).cloned().collect();
                plan.backends = Some(both);
            }
        }
        plan
    }

    /// Whether some body would let a request with this route and these headers go to `backend`.
    pub fn may_allow(&self, route: &str, headers: &HeaderMap, backend: &str) -> bool {
        self.rules.iter().fold(true, |so_far, rule| {
            let Some(names) = &rule.backends else { return so_far };
            let is_listed = names.iter().any(|name| name == backend);
            match rule.applies_unread(route, headers) {
                Some(Certainty::Certain) => is_listed,
                Some(Certainty::Possible) => is_listed || so_far,
                None => so_far,
            }
        })
    }

    /// Whether a body can change which backends a request may go to. If not, [`Self::plan_unread`]
    /// allows the same ones as [`Self::plan`].
    pub fn confines_by_body(&self) -> bool {
        self.rules.iter().any(|rule| rule.backends.is_some() && rule.when.reads_body())
    }

    fn plan_without_rules(&self) -> Plan {
        Plan {
            guard: self.guard,
            canonicalize: self.canonicalize.mode,
            log_text: self.canonicalize.log_text,
            sample: self.shadow.sample.get(),
            max_answer_tokens: self.shadow.max_answer_tokens,
            backends: None,
        }
    }

    /// The places in the file of the rules that a request meets, counted from 0.
    pub fn rules_met(&self, request: &RequestFacts) -> Vec<usize> {
        (0..self.rules.len()).filter(|&index| self.rules[index].when.holds(request)).collect()
    }

    /// As [`Self::rules_met`], for the rules that [`Self::plan_unread`] applies.
    pub fn rules_met_unread(&self, route: &str, headers: &HeaderMap) -> Vec<usize> {
        let applies = |&index: &usize| self.rules[index].applies_unread(route, headers).is_some();
        (0..self.rules.len()).filter(applies).collect()
    }

    /// The name of each rule, if it has one.
    pub fn rule_names(&self) -> impl Iterator<Item = Option<&str>> {
        self.rules.iter().map(|rule| rule.name.as_deref())
    }

    /// Whether any request can be sampled for the shadow.
    pub fn samples(&self) -> bool {
        let by_rule = self.rules.iter().filter_map(|rule| rule.shadow.sample);
        by_rule.chain([self.shadow.sample]).any(|sample| sample.get() > 0.0)
    }
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rule {
    /// What `config check` calls it.
    name: Option<String>,
    /// The [condition](configuration.md#rules), in CEL.
    pub when: Condition,
    /// The only backends, by name, that get these requests or their rescues.
    #[serde(default, deserialize_with = "shared_names")]
    #[schemars(with = "Option<Vec<String>>", length(min = 1))]
    pub backends: Option<Arc<[String]>>,
    /// As in `[guard]`.
    #[serde(default)]
    guard: GuardOverrides,
    /// As in `[canonicalize]`.
    #[serde(default)]
    canonicalize: CanonicalizeOverrides,
    /// As in `[shadow]`.
    #[serde(default)]
    shadow: ShadowOverrides,
}

fn shared_names<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Arc<[String]>>, D::Error> {
    Vec::deserialize(input).map(|names: Vec<String>| Some(names.into()))
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct GuardOverrides {
    on_loop: Option<OnLoop>,
    #[serde(deserialize_with = "values::some_duration")]
    #[schemars(with = "Option<values::Time>")]
    max_hold: Option<Duration>,
    nudge: Option<bool>,
    #[serde(deserialize_with = "values::some_duration")]
    #[schemars(with = "Option<values::Time>")]
    max_call_hold: Option<Duration>,
    checks: CheckOverrides,
    stream_upstream: Option<bool>,
    #[serde(deserialize_with = "values::some_duration")]
    #[schemars(with = "Option<values::Time>")]
    first_token_timeout: Option<Duration>,
    #[serde(deserialize_with = "values::some_duration")]
    #[schemars(with = "Option<values::Time>")]
    stall_timeout: Option<Duration>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CanonicalizeOverrides {
    mode: Option<CanonicalizeMode>,
    log_text: Option<bool>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ShadowOverrides {
    sample: Option<Fraction>,
    max_answer_tokens: Option<usize>,
}

/// How sure it is that a request with an unread body meets a rule.
enum Certainty {
    Certain,
    Possible,
}

impl Rule {
    fn applies_unread(&self, route: &str, headers: &HeaderMap) -> Option<Certainty> {
        let outcomes = self.when.without_body(route, headers);
        if outcomes.must_hold() {
            return Some(Certainty::Certain);
        }
        (self.backends.is_some() && outcomes.may_hold()).then_some(Certainty::Possible)
    }

    fn apply(&self, plan: &mut Plan) {
        let (guard, set) = (&mut plan.guard, &self.guard);
        guard.on_loop = set.on_loop.unwrap_or(guard.on_loop);
        guard.max_hold = set.max_hold.or(guard.max_hold);
        guard.nudge = set.nudge.unwrap_or(guard.nudge);
        guard.max_call_hold = set.max_call_hold.unwrap_or(guard.max_call_hold);
        set.checks.apply(&mut guard.checks);
        guard.stream_upstream = set.stream_upstream.unwrap_or(guard.stream_upstream);
        guard.first_token_timeout = set.first_token_timeout.or(guard.first_token_timeout);
        guard.stall_timeout = set.stall_timeout.or(guard.stall_timeout);
        plan.canonicalize = self.canonicalize.mode.unwrap_or(plan.canonicalize);
        plan.log_text = self.canonicalize.log_text.unwrap_or(plan.log_text);
        plan.sample = self.shadow.sample.map_or(plan.sample, Fraction::get);
        plan.max_answer_tokens = self.shadow.max_answer_tokens.unwrap_or(plan.max_answer_tokens);
        plan.backends = self.backends.clone().or(plan.backends.take());
    }

    /// Before the first token, and after it.
    pub fn timeouts(&self) -> [Option<Duration>; 2] {
        [self.guard.first_token_timeout, self.guard.stall_timeout]
    }
}
