//! The operator's orders: `/backends/NAME/{drain,eject,readmit}` and `/rollout/{promote,rollback}`.

use http::StatusCode;

use crate::backend::{Event, Order};
use crate::body::ApiError;
use crate::court;
use crate::rollout::Phase;
use crate::shared::Shared;

pub enum Command {
    /// For the backend of this name. No order means that it is re-admitted.
    Backend(String, Option<Order>),
    Rollout(Phase),
}

impl Command {
    pub fn at(path: &str) -> Option<Self> {
        let (subject, verb) = path.rsplit_once('/')?;
        let name = || subject.strip_prefix("/backends/").and_then(percent_decode);
        match (subject, verb) {
            ("/rollout", "promote") => Some(Self::Rollout(Phase::Promoted)),
            ("/rollout", "rollback") => Some(Self::Rollout(Phase::RolledBack)),
            (_, "drain") => Some(Self::Backend(name()?, Some(Order::Drain))),
            (_, "eject") => Some(Self::Backend(name()?, Some(Order::Eject))),
            (_, "readmit") => Some(Self::Backend(name()?, None)),
            _ => None,
        }
    }

    pub fn carry_out(self, shared: &Shared) -> Result<(), ApiError> {
        let conflict = |message| ApiError::new(StatusCode::CONFLICT, "not_possible", message);
        let (name, order) = match self {
            Self::Rollout(phase) => return shared.rollout.order(phase).map_err(conflict),
            Self::Backend(name, order) => (name, order),
        };
        let backends = shared.fleet.all();
        let backend = backends.iter().find(|backend| backend.name() == name).ok_or_else(|| {
            let names: Vec<&str> = backends.iter().map(|backend| backend.name()).collect();
            let message = format!("no backend is named {name:?}; there are {}", names.join(", "));
            ApiError::new(StatusCode::NOT_FOUND, "unknown_backend", message)
        })?;
        match order {
            Some(Order::Eject) if backend.config.pool => {
                return Err(conflict(format!(
                    "`{name}` is a pool: drain it, or eject its members"
                )));
            }
            Some(order) => _ = backend.apply(Event::Ordered(order)),
            None => court::readmit(backend),
        }
        let (order, state) = (order.map_or("readmit", Order::name), backend.state().name());
        tracing::info!(backend = name, order, state, "the operator gave an order");
        Ok(())
    }
}

fn percent_decode(text: &str) -> Option<String> {
    let mut pieces = text.split('%');
    let mut bytes = pieces.next()?.as_bytes().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
        bytes.extend(rest.as_bytes());
    }
    String::from_utf8(bytes).ok()
}
