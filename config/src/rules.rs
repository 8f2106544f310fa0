//! Rules: a CEL condition on a request, and the settings that apply when it holds.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use cel::{Context, Env, ExecutionError, Program, Value};
use http::HeaderMap;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::values::{self, Fraction};
use crate::{CanonicalizeMode, Config, Guard, OnLoop};

/// With [`MAX_NESTING`], keeps the recursive parser and interpreter within their stack.
const MAX_CONDITION_BYTES: usize = 2048;
const MAX_NESTING: usize = 16;

static STANDARD_FUNCTIONS: LazyLock<Arc<Env>> = LazyLock::new(|| Arc::new(Env::stdlib()));

/// What a rule's condition can ask about a request. Each field is a variable of the same name.
#[derive(Clone, Copy, Debug, Default)]
pub struct RequestFacts<'a> {
    /// The model that it names.
    pub model: &'a str,
    /// Its path.
    pub route: &'a str,
    /// Its headers, by lower-case name.
    pub headers: Option<&'a HeaderMap>,
    /// Whether it streams.
    pub stream: bool,
    /// How many images it has.
    pub images: usize,
    /// How many tools it offers.
    pub tools: usize,
    /// Its temperature, or 1 if it gives none.
    pub temperature: f64,
    /// The size of its messages' text.
    pub prompt_bytes: usize,
}

/// The settings for one request.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    /// Loop detection and rescue.
    pub guard: Guard,
    /// When the canonical ids are sent.
    pub canonicalize: CanonicalizeMode,
    /// The chance that the shadow checks it.
    pub sample: f64,
    backends: Option<Arc<Vec<String>>>,
}

impl Plan {
    /// Whether the request may be sent to the backend of this name.
    pub fn allows(&self, backend: &str) -> bool {
        self.backends.as_ref().is_none_or(|names| names.iter().any(|name| name == backend))
    }
}

impl Config {
    /// Applies the rules that a request meets, in order.
    pub fn plan(&self, request: &RequestFacts) -> Plan {
        let mut plan = Plan {
            guard: self.guard,
            canonicalize: self.canonicalize.mode,
            sample: self.shadow.sample.get(),
            backends: None,
        };
        if !self.rules.is_empty() {
            let context = request.context();
            for rule in self.rules.iter().filter(|rule| rule.when.holds(&context)) {
                rule.apply(&mut plan);
            }
        }
        plan
    }

    /// The places in the file of the rules that a request meets.
    pub fn rules_met(&self, request: &RequestFacts) -> Vec<usize> {
        let context = request.context();
        (0..self.rules.len()).filter(|&index| self.rules[index].when.holds(&context)).collect()
    }

    /// Whether any request can be sampled for the shadow.
    pub fn samples(&self) -> bool {
        let by_rule = self.rules.iter().filter_map(|rule| rule.shadow.sample);
        by_rule.chain([self.shadow.sample]).any(|sample| sample.get() > 0.0)
    }
}

impl RequestFacts<'_> {
    fn context(&self) -> Context<'static, 'static> {
        let count = |number: usize| i64::try_from(number).unwrap_or(i64::MAX);
        let headers: HashMap<String, String> = (self.headers.into_iter().flatten())
            .map(|(name, value)| {
                (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into_owned())
            })
            .collect();
        let mut context = Context::with_env(Arc::clone(&STANDARD_FUNCTIONS));
        context.add_variable_from_value("model", self.model);
        context.add_variable_from_value("route", self.route);
        context.add_variable_from_value("headers", headers);
        context.add_variable_from_value("stream", self.stream);
        context.add_variable_from_value("images", count(self.images));
        context.add_variable_from_value("tools", count(self.tools));
        context.add_variable_from_value("temperature", self.temperature);
        context.add_variable_from_value("prompt_bytes", count(self.prompt_bytes));
        context
    }
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rule {
    /// For the file's readers.
    #[serde(rename = "name")]
    _name: Option<String>,
    when: Condition,
    backends: Option<Vec<String>>,
    #[serde(default)]
    guard: GuardOverrides,
    #[serde(default)]
    canonicalize: CanonicalizeOverrides,
    #[serde(default)]
    shadow: ShadowOverrides,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct GuardOverrides {
    on_loop: Option<OnLoop>,
    #[serde(deserialize_with = "values::some_duration")]
    #[schemars(with = "Option<String>")]
    max_hold: Option<Duration>,
    nudge: Option<bool>,
    stream_upstream: Option<bool>,
    #[serde(deserialize_with = "values::some_duration")]
    #[schemars(with = "Option<String>")]
    first_token_timeout: Option<Duration>,
    #[serde(deserialize_with = "values::some_duration")]
    #[schemars(with = "Option<String>")]
    stall_timeout: Option<Duration>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CanonicalizeOverrides {
    mode: Option<CanonicalizeMode>,
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ShadowOverrides {
    sample: Option<Fraction>,
}

impl Rule {
    fn apply(&self, plan: &mut Plan) {
        let (guard, set) = (&mut plan.guard, &self.guard);
        guard.on_loop = set.on_loop.unwrap_or(guard.on_loop);
        guard.max_hold = set.max_hold.unwrap_or(guard.max_hold);
        guard.nudge = set.nudge.unwrap_or(guard.nudge);
        guard.stream_upstream = set.stream_upstream.unwrap_or(guard.stream_upstream);
        guard.first_token_timeout = set.first_token_timeout.or(guard.first_token_timeout);
        guard.stall_timeout = set.stall_timeout.or(guard.stall_timeout);
        plan.canonicalize = self.canonicalize.mode.unwrap_or(plan.canonicalize);
        plan.sample = self.shadow.sample.map_or(plan.sample, Fraction::get);
        plan.backends = self.backends.clone().map(Arc::new).or(plan.backends.take());
    }
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
struct Condition(Program);

impl Condition {
    /// A condition that can't be worked out, as when a header is missing, doesn't hold.
    fn holds(&self, context: &Context) -> bool {
        matches!(self.0.execute(context), Ok(Value::Bool(true)))
    }
}

impl TryFrom<String> for Condition {
    type Error = String;

    fn try_from(source: String) -> Result<Self, String> {
        if source.len() > MAX_CONDITION_BYTES || nesting(&source) > MAX_NESTING {
            return Err(format!(
                "a condition can have {MAX_CONDITION_BYTES} bytes and {MAX_NESTING} levels of brackets"
            ));
        }
        let program = Program::compile(&source).map_err(|error| format!("not CEL: {error}"))?;
        let blank = RequestFacts::default().context();
        // A macro such as `exists` binds variables of its own, which are listed with the rest.
        let is_bound = |name: &str| source.contains(&format!("({name},"));
        let references = program.references();
        let mut names = references.variables().into_iter();
        if let Some(name) = names.find(|name| blank.get_variable(name).is_none() && !is_bound(name))
        {
            return Err(format!(
                "unknown variable `{name}`; a rule can use model, route, headers, stream, \
                 images, tools, temperature and prompt_bytes"
            ));
        }
        match program.execute(&blank) {
            Ok(Value::Bool(_)) | Err(ExecutionError::NoSuchKey(_)) => Ok(Self(program)),
            Ok(_) => Err("a condition must be true or false".into()),
            Err(error) => Err(format!("this condition can't be worked out: {error}")),
        }
    }
}

fn nesting(source: &str) -> usize {
    let depths = source.bytes().scan(0usize, |depth, byte| {
        match byte {
            b'(' | b'[' | b'{' => *depth += 1,
            b')' | b']' | b'}' => *depth = depth.saturating_sub(1),
            _ => {}
        }
        Some(*depth)
    });
    depths.max().unwrap_or(0)
}
