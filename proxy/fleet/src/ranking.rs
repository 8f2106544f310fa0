//! The backends together: which one is next. Picking the first takes no lock and allocates nothing.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use plumbline_config::{Config, Mode, Plan, Role};
use plumbline_net::error::Error;
use plumbline_protocol::conversation::Conversation;
use plumbline_protocol::routes::Affinity;

use crate::backend::Backend;
use crate::health::State;
use crate::phase::Phase;

/// A conversation leaves its backend if that has half as many requests again as the least busy
/// one, and at least so many more.
const LEAST_OVERLOAD: usize = 4;

pub struct Fleet {
    backends: Vec<Arc<Backend>>,
    first_serving: Arc<Backend>,
    canary: Option<Arc<Backend>>,
    /// Whether a backend has to pass an exam before it gets traffic.
    has_admission: bool,
    divergence_fails_readiness: bool,
}

/// How fit a backend is for a request, best first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fitness {
    Fit,
    Unexamined,
    /// An admitted canary whose rollout is running, outside its share.
    OnTrial,
    Drained,
    Ejected,
    /// It may be back already.
    Down,
    /// A canary that isn't admitted, or is rolled back. Only a rule that allows no other sends it
    /// anything.
    Barred,
}

/// The lower, the sooner a backend is asked.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    fitness: Fitness,
    is_standing_by: bool,
    /// Those that are configured as fallbacks come last, and keep the operator's order.
    is_fallback: bool,
    /// Requests in flight, and then who has waited longest.
    load: (usize, u64),
}

impl Fleet {
    /// `before` is the fleet that it replaces at a reload.
    pub fn new(config: &Config, before: Option<&Self>) -> Result<Self, Error> {
        let before = before.map(Self::all).unwrap_or_default();
        let build = |entry| Backend::new(entry, config, before).map(Arc::new);
        let backends = config.backends.iter().cloned().map(build).collect::<Result<Vec<_>, _>>()?;
        let first = |role| backends.iter().find(|backend| backend.config.role == role).cloned();
        Ok(Self {
            first_serving: first(Role::Serve).ok_or(Error("no backend serves".into()))?,
            canary: first(Role::Canary),
            has_admission: config.admission.enabled && config.mode == Mode::Guard,
            divergence_fails_readiness: config.admission.divergence_fails_readiness,
            backends,
        })
    }

    pub fn all(&self) -> &[Arc<Backend>] {
        &self.backends
    }

    pub fn by_id(&self, id: usize) -> Option<&Arc<Backend>> {
        self.backends.iter().find(|backend| backend.id == id)
    }

    /// The backend that is configured as the canary, however its rollout stands.
    pub fn canary(&self) -> Option<&Arc<Backend>> {
        self.canary.as_ref()
    }

    fn promoted(&self) -> Option<&Arc<Backend>> {
        self.canary().filter(|canary| canary.phase.get() == Phase::Promoted)
    }

    /// The role in force: a promoted canary serves, and those that it replaced are its fallbacks.
    pub fn role_of(&self, backend: &Backend) -> Role {
        match self.promoted() {
            Some(canary) if canary.id == backend.id => Role::Serve,
            Some(_) if backend.config.role == Role::Serve => Role::Fallback,
            _ => backend.config.role,
        }
    }

    /// Whether it is a canary that hasn't been promoted.
    pub fn is_on_trial(&self, backend: &Backend) -> bool {
        self.role_of(backend) == Role::Canary
    }

    pub fn serving(&self) -> impl Iterator<Item = &Arc<Backend>> {
        self.backends.iter().filter(|backend| self.role_of(backend) == Role::Serve)
    }

    /// The server that clients are taken to have written their requests for. A promotion doesn't
    /// change what they send.
    pub fn written_for(&self) -> &Arc<Backend> {
        &self.first_serving
    }

    /// The first serving backend, whatever the rules say.
    pub fn primary(&self) -> &Arc<Backend> {
        self.promoted().unwrap_or(&self.first_serving)
    }

    /// The backend that holds whatever state these clients keep in a server: the first that serves,
    /// of those that the plan allows. It doesn't change with health, since state doesn't move.
    pub fn state_holder(&self, plan: &Plan) -> Option<&Arc<Backend>> {
        self.allowed(plan).min_by_key(|backend| self.precedence(backend))
    }

    /// Serving backends come before fallbacks, and those before a canary.
    fn precedence(&self, backend: &Backend) -> (bool, bool) {
        (self.role_of(backend) != Role::Serve, self.is_on_trial(backend))
    }

    /// The serving backend that is next in turn, whatever the rules say. It is for waiting on.
    pub fn least_busy(&self) -> &Arc<Backend> {
        self.without_failover(self.backends.iter()).unwrap_or(self.primary())
    }

    /// The one backend for an answer that may not move.
    pub fn for_observing(
        &self,
        plan: &Plan,
        conversation: Option<Conversation>,
    ) -> Option<Arc<Backend>> {
        let best = self.without_failover(self.allowed(plan))?;
        Some(Arc::clone(self.for_conversation(best, plan, conversation)))
    }

    /// Of the backends that are as fit as `best` and not overloaded, the one that has its prefix cached.
    fn for_conversation<'a>(
        &'a self,
        best: &'a Arc<Backend>,
        plan: &Plan,
        conversation: Option<Conversation>,
    ) -> &'a Arc<Backend> {
        let Some(conversation) = conversation.filter(|_| self.backends.len() > 1) else {
            return best;
        };
        let Rank { fitness, is_standing_by, load: (least, _), .. } = self.rank(best);
        let most = least + LEAST_OVERLOAD.max(least / 2);
        let is_as_good = |backend: &&Arc<Backend>| {
            let rank = self.rank(backend);
            !is_standing_by && !rank.is_standing_by && rank.fitness == fitness && rank.load.0 < most
        };
        let as_good = self.allowed(plan).filter(is_as_good);
        as_good.max_by_key(|backend| conversation.preference_for(backend.name())).unwrap_or(best)
    }

    /// Whether it may get a request that another has answered with 429. A fallback is kept free for
    /// rescues, and a pool may lead back to the backend that refused.
    pub fn takes_overflow(&self, backend: &Backend) -> bool {
        self.role_of(backend) == Role::Serve
            && backend.state() == State::Healthy
            && !backend.config.pool
    }

    /// A fallback gets such a request only if the operator has taken every serving backend out.
    fn without_failover<'a>(
        &'a self,
        backends: impl Iterator<Item = &'a Arc<Backend>>,
    ) -> Option<&'a Arc<Backend>> {
        backends.min_by_key(|backend| {
            let rank = self.rank(backend);
            (rank.is_standing_by || backend.health().order.is_some(), rank)
        })
    }

    /// The backends to try, in order, for a request that is only relayed.
    pub fn for_relaying(&self, plan: &Plan, affinity: Affinity) -> Vec<Arc<Backend>> {
        let mut backends: Vec<_> = self.allowed(plan).cloned().collect();
        let mut leave_out = |is_unfit: &dyn Fn(&Backend) -> bool| {
            let fit: Vec<_> = backends.iter().filter(|it| !is_unfit(it)).cloned().collect();
            if !fit.is_empty() {
                backends = fit;
            }
        };
        if self.canary.is_some() {
            leave_out(&|it| self.rank(it).fitness == Fitness::Barred);
        }
        if matches!(affinity, Affinity::Local | Affinity::WhileUp) {
            // Each request to a pool may reach another server.
            leave_out(&|it| it.config.pool && self.role_of(it) != Role::Serve);
        }
        match affinity {
            Affinity::None => backends.sort_by_cached_key(|it| self.rank(it)),
            Affinity::WhileFit | Affinity::Local => {
                backends.sort_by_cached_key(|it| Rank { load: (0, 0), ..self.rank(it) });
            }
            Affinity::WhileUp => {
                let holder = self.state_holder(plan).map(|holder| holder.id);
                backends.sort_by_cached_key(|it| {
                    let stays = Some(it.id) == holder && it.state() != State::Down;
                    (!stays, Rank { load: (0, 0), ..self.rank(it) })
                });
            }
            Affinity::Always => return Vec::from_iter(self.state_holder(plan).cloned()),
        }
        backends
    }

    /// The backends to try for a new request, in order. However unfit, the last that can serve
    /// still gets requests.
    pub fn for_request<'a>(
        &'a self,
        plan: &'a Plan,
        is_for_canary: bool,
        conversation: Option<Conversation>,
    ) -> Candidates<'a> {
        let best = || {
            let best = self.allowed(plan).min_by_key(|backend| self.rank(backend))?;
            Some(self.for_conversation(best, plan, conversation))
        };
        let first = self.canary().filter(|_| is_for_canary).or_else(best);
        Candidates { fleet: self, plan, first, has_begun: false, others: None }
    }

    /// The backends that may take an answer over, best first.
    pub fn for_rescue(&self, plan: &Plan) -> Vec<Arc<Backend>> {
        self.ranked(plan, |backend| !self.is_set_aside(backend))
    }

    /// Whether the operator, or its rollout, keeps other backends' work from it.
    fn is_set_aside(&self, backend: &Backend) -> bool {
        self.is_on_trial(backend) || backend.health().order.is_some()
    }

    /// The backend that a request counts as meant for, given the first that it is sent to. They
    /// differ if a fallback stands in for a serving backend that the plan allows.
    pub fn meant_for<'a>(&'a self, first: &'a Arc<Backend>, plan: &Plan) -> &'a Arc<Backend> {
        let is_missed = |backend: &&Arc<Backend>| {
            plan.allows(backend.name()) && backend.health().order.is_none()
        };
        match self.role_of(first) {
            Role::Fallback => self.serving().find(is_missed).unwrap_or(first),
            _ => first,
        }
    }

    pub fn is_ready(&self) -> bool {
        self.serving().any(|backend| match backend.state() {
            State::Healthy => true,
            // A wrong reference would otherwise take every pod of a fleet out at once.
            State::Ejected => {
                !self.divergence_fails_readiness
                    && backend.health().order.is_none()
                    && backend.only_diverges()
            }
            State::Probing | State::Down | State::Draining => false,
        })
    }

    /// The share of new requests that a backend gets now, if they are equally long, and the canary
    /// is drawn for `canary_share` of them.
    pub fn share_of(&self, backend: &Backend, canary_share: f64) -> f64 {
        let tier = |backend: &Backend| {
            let rank = Rank { load: (0, 0), ..self.rank(backend) };
            let place = self.backends.iter().position(|other| other.id == backend.id);
            (rank, place.filter(|_| rank.is_fallback))
        };
        let best = self.backends.iter().map(|other| tier(other)).min();
        let peers = self.backends.iter().filter(|other| Some(tier(other)) == best).count();
        let rest = if Some(tier(backend)) == best { 1.0 / peers.max(1) as f64 } else { 0.0 };
        rest * (1.0 - canary_share) + if self.is_on_trial(backend) { canary_share } else { 0.0 }
    }

    pub fn allowed<'a>(&'a self, plan: &Plan) -> impl Iterator<Item = &'a Arc<Backend>> {
        self.backends.iter().filter(|backend| plan.allows(backend.name()))
    }

    fn ranked(&self, plan: &Plan, keep: impl Fn(&Backend) -> bool) -> Vec<Arc<Backend>> {
        let mut backends: Vec<_> = self.allowed(plan).filter(|it| keep(it)).cloned().collect();
        backends.sort_by_cached_key(|backend| self.rank(backend));
        backends
    }

    fn rank(&self, backend: &Backend) -> Rank {
        let role = self.role_of(backend);
        let fitness = match (role, backend.state()) {
            (Role::Canary, State::Healthy) if backend.phase.get() == Phase::Running => {
                Fitness::OnTrial
            }
            (Role::Canary, _) => Fitness::Barred,
            (_, State::Probing) if self.has_admission => Fitness::Unexamined,
            (_, State::Healthy | State::Probing) => Fitness::Fit,
            (_, State::Draining) => Fitness::Drained,
            (_, State::Ejected) => Fitness::Ejected,
            (_, State::Down) => Fitness::Down,
        };
        let is_fallback = backend.config.role == Role::Fallback;
        let load = (backend.in_flight(), backend.last_lease.load(Ordering::Relaxed));
        let load = if is_fallback { (0, 0) } else { load };
        Rank { fitness, is_standing_by: role != Role::Serve, is_fallback, load }
    }
}

/// The backends to try for one request. All but the first are ranked only if it comes to them.
pub struct Candidates<'a> {
    fleet: &'a Fleet,
    plan: &'a Plan,
    first: Option<&'a Arc<Backend>>,
    has_begun: bool,
    others: Option<std::vec::IntoIter<Arc<Backend>>>,
}

impl<'a> Candidates<'a> {
    pub fn first(&self) -> Option<&'a Arc<Backend>> {
        self.first
    }
}

impl Iterator for Candidates<'_> {
    type Item = Arc<Backend>;

    fn next(&mut self) -> Option<Arc<Backend>> {
        let (fleet, first) = (self.fleet, self.first?);
        if !std::mem::replace(&mut self.has_begun, true) {
            return Some(Arc::clone(first));
        }
        let rank_others = || {
            let is_left = |other: &Backend| other.id != first.id && !fleet.is_on_trial(other);
            let mut others = fleet.ranked(self.plan, is_left);
            // One that the operator took out is asked only if no other is up. A pool may seem up
            // because this very pod answers its checks.
            let is_at_work = |it: &Arc<Backend>| {
                !fleet.is_set_aside(it) && it.health().is_up() && !it.config.pool
            };
            if fleet.allowed(self.plan).any(is_at_work) {
                others.retain(|other| !fleet.is_set_aside(other));
            }
            others.into_iter()
        };
        self.others.get_or_insert_with(rank_others).next()
    }
}
