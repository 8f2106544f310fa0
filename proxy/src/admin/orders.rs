//! The operator's orders: `/backends/NAME/{drain,eject,readmit}` and `/rollout/{promote,rollback}`.

use http::StatusCode;
use percent_encoding::percent_decode_str;
use plumbline_audit::ejection;
use plumbline_fleet::health::Order;
use plumbline_fleet::phase::Phase;
use plumbline_net::body::ApiError;

use crate::state::App;

pub enum Command {
    /// For the backend of this name. No order means that it is re-admitted.
    Backend(String, Option<Order>),
    Rollout(Phase),
}

impl Command {
    pub fn at(path: &str) -> Option<Self> {
        let (subject, verb) = path.rsplit_once('/')?;
        let name = || {
            subject
                .strip_prefix("/backends/")
                .and_then(|name| Some(percent_decode_str(name).decode_utf8().ok()?.into_owned()))
        };
        match (subject, verb) {
            ("/rollout", "promote") => Some(Self::Rollout(Phase::Promoted)),
            ("/rollout", "rollback") => Some(Self::Rollout(Phase::RolledBack)),
            (_, "drain") => Some(Self::Backend(name()?, Some(Order::Drain))),
            (_, "eject") => Some(Self::Backend(name()?, Some(Order::Eject))),
            (_, "readmit") => Some(Self::Backend(name()?, None)),
            _ => None,
        }
    }

    pub async fn carry_out(self, app: &App) -> Result<(), ApiError> {
        let conflict = |message| ApiError::new(StatusCode::CONFLICT, "not_possible", message);
        let (name, order) = match self {
            Self::Rollout(phase) => {
                return app.auditor.rollout.order(phase).await.map_err(conflict);
            }
            Self::Backend(name, order) => (name, order),
        };
        let mut orders = app.orders.lock();
        let configured = app.latest();
        let backends = configured.generation.fleet.all();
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
            Some(order) => orders.give(backend, order),
            None => {
                orders.note_readmission(backend);
                ejection::readmit(&configured.audit, backend);
            }
        }
        let (order, state) = (order.map_or("readmit", Order::name), backend.state().name());
        tracing::info!(backend = name, order, state, "the operator gave an order");
        Ok(())
    }
}
