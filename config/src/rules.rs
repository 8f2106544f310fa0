//! Rules: a condition on a request, and the settings that apply when it holds.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use crate::checks::CheckOverrides;
use crate::condition::Condition;
use crate::values::{self, Fraction};
use crate::{CanonicalizeMode, Config, Mode, OnLoop, Plan, RequestFacts};

impl Config {
    /// Applies the rules that a request meets, in order.
    pub fn plan(&self, request: &RequestFacts) -> Plan {
        let mut plan = Plan::new(self, request.headers);
        let client = plan.client.clone();
        let request = RequestFacts { client: client.as_deref().unwrap_or(""), ..*request };
        for (index, rule) in self.rules.iter().enumerate().filter(|(_, it)| it.when.holds(&request))
        {
            rule.apply(index, &mut plan);
        }
        self.confined(plan)
    }

    /// The settings for a request whose body could not be read, or was not.
    ///
    /// A rule with `backends` or `confine_to` applies if some body could meet it, and any other rule
    /// only if every body would. The plan allows only the backends that it would allow whatever the
    /// body holds, and that may be none.
    pub fn plan_unread(&self, route: &str, headers: &HeaderMap) -> Plan {
        let (mut plan, known) = (Plan::new(self, Some(headers)), self.without_body(route, headers));
        for (index, rule) in self.rules.iter().enumerate() {
            let Some(certainty) = rule.applies_unread(&known) else { continue };
            let earlier = plan.backends.clone();
            rule.apply(index, &mut plan);
            // If the body doesn't meet this rule after all, the earlier backends still hold.
            if let (Certainty::Possible, Some(earlier)) = (certainty, earlier) {
                plan.confine(self, |backend| is_listed(&earlier, backend.name()));
            }
        }
        self.confined(plan)
    }

    /// Last, so that no rule's `backends` can widen it.
    fn confined(&self, mut plan: Plan) -> Plan {
        for index in plan.rules.clone() {
            if let Some(names) = &self.rules[index].confine_to {
                plan.confine(self, |backend| is_listed(names, backend.name()));
            }
        }
        plan
    }

    fn without_body<'a>(&'a self, route: &'a str, headers: &'a HeaderMap) -> RequestFacts<'a> {
        let client = self.client_name(Some(headers)).map_or("", |name| name);
        RequestFacts { route, headers: Some(headers), client, ..RequestFacts::default() }
    }

    /// Whether some body would let a request with this route and these headers go to `backend`.
    pub fn may_allow(&self, route: &str, headers: &HeaderMap, backend: &str) -> bool {
        let (known, mut is_allowed) = (self.without_body(route, headers), true);
        for rule in &self.rules {
            let lists = |names: &Option<Arc<[String]>>| Some(is_listed(names.as_ref()?, backend));
            match (rule.applies_unread(&known), lists(&rule.backends)) {
                (Some(Certainty::Certain), _) if lists(&rule.confine_to) == Some(false) => {
                    return false;
                }
                (Some(Certainty::Certain), Some(is_listed)) => is_allowed = is_listed,
                (Some(Certainty::Possible), Some(is_listed)) => is_allowed |= is_listed,
                _ => {}
            }
        }
        is_allowed
    }

    /// Whether a body can change which backends a request may go to. If not, [`Self::plan_unread`]
    /// allows the same ones as [`Self::plan`].
    pub fn confines_by_body(&self) -> bool {
        self.rules.iter().any(|rule| rule.names_backends() && rule.when.reads_body())
    }

    /// Whether a body can change a plan at all.
    pub fn asks_about_bodies(&self) -> bool {
        self.rules.iter().any(|rule| rule.when.reads_body())
    }

    /// The name of each rule, if it has one.
    pub fn rule_names(&self) -> impl Iterator<Item = Option<&str>> {
        self.rules.iter().map(|rule| rule.name.as_deref())
    }

    /// The name of the rule at this place in the file, or else its number from 1.
    pub fn rule_label(&self, index: usize) -> Cow<'_, str> {
        let name = self.rules.get(index).and_then(|rule| rule.name.as_deref());
        name.map_or_else(|| (index + 1).to_string().into(), Cow::Borrowed)
    }

    /// The labels of the rules that have had a say in a plan's backends.
    pub fn confining_rules(&self, plan: &Plan) -> Vec<Cow<'_, str>> {
        let confines = |&&index: &&usize| self.rules.get(index).is_some_and(Rule::names_backends);
        plan.rules.iter().filter(confines).map(|&index| self.rule_label(index)).collect()
    }

    /// Whether any request can be sampled for the shadow.
    pub fn samples(&self) -> bool {
        let by_rule = self.rules.iter().filter_map(|rule| rule.shadow.sample);
        by_rule.chain([self.shadow.sample]).any(|sample| sample.get() > 0.0)
    }
}

fn is_listed(names: &[String], backend: &str) -> bool {
    names.iter().any(|name| name == backend)
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rule {
    /// What `config check`, its hit counter and incidents call it.
    name: Option<String>,
    /// The [condition](configuration.md#rules), in CEL.
    pub when: Condition,
    /// The only backends, by name, that get these requests or their rescues. A later rule's list replaces it.
    #[serde(default, deserialize_with = "shared_names")]
    #[schemars(with = "Option<Vec<String>>", length(min = 1))]
    pub backends: Option<Arc<[String]>>,
    /// The same, but no other rule can widen it.
    #[serde(default, deserialize_with = "shared_names")]
    #[schemars(with = "Option<Vec<String>>", length(min = 1))]
    pub confine_to: Option<Arc<[String]>>,
    /// How much the proxy may do to these requests. Ejections and rollouts follow the file's own `mode`.
    pub mode: Option<Mode>,
    /// As in `[incidents]`.
    #[serde(default)]
    incidents: IncidentOverrides,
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

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct IncidentOverrides {
    keep_requests: Option<bool>,
}

/// How sure it is that a request with an unread body meets a rule.
enum Certainty {
    Certain,
    Possible,
}

impl Rule {
    fn names_backends(&self) -> bool {
        self.backends.is_some() || self.confine_to.is_some()
    }

    fn applies_unread(&self, known: &RequestFacts) -> Option<Certainty> {
        let outcomes = self.when.without_body(known);
        if outcomes.must_hold() {
            return Some(Certainty::Certain);
        }
        (self.names_backends() && outcomes.may_hold()).then_some(Certainty::Possible)
    }

    fn apply(&self, index: usize, plan: &mut Plan) {
        plan.rules.push(index);
        plan.mode = self.mode.unwrap_or(plan.mode);
        plan.keep_requests = self.incidents.keep_requests.unwrap_or(plan.keep_requests);
        let (guard, set) = (&mut plan.guard, &self.guard);
        guard.on_loop = set.on_loop.unwrap_or(guard.on_loop);
        plan.on_loop_in_guard = guard.on_loop;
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
