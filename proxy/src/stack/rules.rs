//! Applies the operator's rules to what is known of a request, on any route and in any mode.

use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode};
use plumbline_config::{Config, Mode, Plan, Role};
use plumbline_fleet::backend::pool::Marker;
use plumbline_fleet::generation::Generation;
use plumbline_metrics::Metrics;
use plumbline_net::body::{ApiError, Response};
use plumbline_protocol::facts::{self, BodyFacts};
use plumbline_protocol::request::ParsedRequest;
use plumbline_protocol::routes::{self, Route};

/// What is known of a request's body.
pub enum Reading {
    Full(BodyFacts),
    /// It can be guarded, but a server may see more in it than these facts say.
    Partial(BodyFacts),
    Unread,
}

impl Reading {
    pub fn of_guarded(config: &Config, parsed: &ParsedRequest) -> Self {
        if !config.asks_about_bodies() {
            return Self::Full(BodyFacts::none());
        }
        let is_enough = !config.confines_by_body() || facts::is_fully_read(parsed);
        (if is_enough { Self::Full } else { Self::Partial })(BodyFacts::of(parsed))
    }

    pub fn of_relayed(route: &Route, headers: &HeaderMap, body: Bytes) -> Self {
        if body.is_empty() {
            return Self::Full(BodyFacts::none());
        }
        BodyFacts::read(route, headers, body).map_or(Self::Unread, Self::Full)
    }
}

/// Why a request is left with no backend.
pub enum Forbidden {
    /// With the rules that leave it none, and whether its body was read.
    ByRules(String, bool),
    OnlyPools,
    StoredElsewhere,
}

impl Forbidden {
    pub fn into_response(self) -> Response {
        let cause = match self {
            Self::ByRules(rules, true) => &format!("the rules {rules} have no backend in common"),
            Self::ByRules(rules, false) => &format!(
                "its body can't be read, and the rules that it might meet have no backend in common: {rules}"
            ),
            Self::OnlyPools => {
                "it has the header x-plumbline-rescue, so it can't go to a pool, and no other \
                 backend is allowed"
            }
            Self::StoredElsewhere => {
                "the stored response that it refers to is in a backend that the rules don't allow it"
            }
        };
        let message = format!("no backend may take this request: {cause}");
        ApiError::new(StatusCode::FORBIDDEN, "no_allowed_backend", message).into_response()
    }
}

/// A plan that allows at least one backend. `route` must be normalized.
pub fn plan(
    Generation { config, fleet, .. }: &Generation,
    metrics: &Metrics,
    route: &str,
    headers: &HeaderMap,
    reading: &Reading,
    marker: Option<Marker>,
) -> Result<Plan, Forbidden> {
    let mut plan = plan_by_rules(config, route, headers, reading);
    plan.rules.iter().for_each(|&rule| metrics.rule_hits.count([&config.rule_label(rule)]));
    if fleet.allowed(&plan).next().is_none() {
        let rules: Vec<_> =
            config.confining_rules(&plan).iter().map(|it| format!("`{it}`")).collect();
        return Err(Forbidden::ByRules(rules.join(", "), matches!(reading, Reading::Full(_))));
    }
    let Some(marker) = marker else { return Ok(plan) };
    plan.confine(config, |backend| !backend.pool);
    fleet.allowed(&plan).next().ok_or(Forbidden::OnlyPools)?;
    // A peer chose the pool for its engines. It may have rewritten the request so that our rules no
    // longer know it, so our fallbacks get it only if a rule says so.
    let serves = |name: &str| fleet.serving().any(|backend| backend.name() == name);
    if marker.is_proven && fleet.allowed(&plan).any(|it| fleet.role_of(it) == Role::Serve) {
        plan.confine(config, |backend| serves(backend.name()));
    }
    Ok(plan)
}

fn plan_by_rules(config: &Config, route: &str, headers: &HeaderMap, reading: &Reading) -> Plan {
    let mut plan = match reading {
        Reading::Full(facts) | Reading::Partial(facts) => config.plan(&facts.with(route, headers)),
        Reading::Unread => config.plan_unread(route, headers),
    };
    if let Reading::Partial(_) = reading {
        let unread = config.plan_unread(route, headers);
        plan.confine(config, |backend| unread.allows(backend.name()));
        plan.rules.extend(unread.rules);
        plan.rules.sort_unstable();
        plan.rules.dedup();
    }
    match (config.mode, plan.mode) {
        (Mode::Bypass, _) => plan.mode = Mode::Bypass,
        (_, Mode::Observe) => plan.only_observe(),
        _ => {}
    }
    plan
}

/// What the proxy would make of one request.
pub struct Explanation {
    /// The rules that apply, and the settings that it gets.
    pub plan: Plan,
    /// If not, every rule with `backends` that its body might meet applies.
    pub is_fully_read: bool,
    /// If not, it is only relayed, and of its settings only `backends` has an effect.
    pub is_guarded: bool,
}

/// Explains a `POST`, or any request without a body.
pub fn explain(config: &Config, path: &str, headers: &HeaderMap, body: &[u8]) -> Explanation {
    let (route, body) = (Route::new(&Method::POST, path), Bytes::copy_from_slice(body));
    let api = routes::api_of(&Method::POST, path).filter(|_| config.mode != Mode::Bypass);
    let parsed = api.and_then(|api| api.read(headers, body.clone()));
    let reading = match &parsed {
        Some(parsed) => Reading::of_guarded(config, parsed),
        None => Reading::of_relayed(&route, headers, body),
    };
    let is_fully_read = matches!(reading, Reading::Full(_));
    let plan = plan_by_rules(config, route.path(), headers, &reading);
    Explanation { is_guarded: parsed.is_some() && plan.mode != Mode::Bypass, plan, is_fully_read }
}
