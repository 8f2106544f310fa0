//! A backend's health as one state machine, with no clock and no I/O.
//!
//! ```text
//!          ┌── Admitted ──▶ healthy ◀── Cleared, Readmit ──┐
//! probing ─┤                   │ Convicted                 │
//!    ▲     └── Rejected ───────┴──────────────────────▶ ejected
//!    │
//!    └── CheckPassed ── down ◀── any: Refused, or CheckFailed (twice in a row, once it is up)
//! ```
//!
//! An operator's [`Order`] lies over all of that. Checks and exams go on beneath it, and only the
//! operator lifts it.

use serde::{Deserialize, Serialize};

/// What `/status` shows, and what routing goes by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Not yet looked at, or just up and being examined.
    Probing,
    Healthy,
    Down,
    /// Up, but its answers are wrong, or the operator says so.
    Ejected,
    /// Up, but the operator wants it idle.
    Draining,
}

impl State {
    pub const ALL: [Self; 5] =
        [Self::Probing, Self::Healthy, Self::Down, Self::Ejected, Self::Draining];

    pub fn name(self) -> &'static str {
        match self {
            Self::Probing => "probing",
            Self::Healthy => "healthy",
            Self::Down => "down",
            Self::Ejected => "ejected",
            Self::Draining => "draining",
        }
    }
}

/// What checks and exams have found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Condition {
    #[default]
    Probing,
    Healthy,
    Down,
    Ejected,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Drain,
    Eject,
}

impl Order {
    pub fn name(self) -> &'static str {
        match self {
            Self::Drain => "drain",
            Self::Eject => "eject",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    CheckPassed,
    CheckFailed,
    /// It refused a connection.
    Refused,
    /// It passed its first exam, or needs none.
    Admitted,
    /// It failed its first exam.
    Rejected,
    /// A conviction was confirmed.
    Convicted,
    /// It passed a later exam.
    Cleared,
    Ordered(Order),
    /// The operator lets it back in.
    Readmit,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Health {
    pub condition: Condition,
    pub order: Option<Order>,
    missed_a_check: bool,
}

impl Health {
    pub fn after(self, event: Event) -> Self {
        use Condition::{Down, Ejected, Healthy, Probing};
        let becomes = |condition| Self { condition, missed_a_check: false, ..self };
        match (self.condition, event) {
            (Down, Event::CheckPassed) => becomes(Probing),
            (same, Event::CheckPassed) => becomes(same),
            // One slow or failed check of a busy server is not an outage.
            (Healthy | Ejected, Event::CheckFailed) if !self.missed_a_check => {
                Self { missed_a_check: true, ..self }
            }
            (_, Event::CheckFailed | Event::Refused) => becomes(Down),

            (Probing, Event::Admitted) | (Ejected, Event::Cleared) => becomes(Healthy),
            (Probing, Event::Rejected) | (Healthy, Event::Convicted) => becomes(Ejected),
            // It went down during the exam, and what has come up is another server.
            (_, Event::Admitted | Event::Rejected | Event::Convicted | Event::Cleared) => self,

            (_, Event::Ordered(order)) => Self { order: Some(order), ..self },
            // A backend that was drained for an upgrade, and came back broken, stays out.
            (Ejected, Event::Readmit) if self.order.is_none() => becomes(Healthy),
            (_, Event::Readmit) => Self { order: None, ..self },
        }
    }

    pub fn is_up(self) -> bool {
        matches!(self.condition, Condition::Healthy | Condition::Ejected)
    }

    /// Unless `exams_count`, a backend that they would eject goes on as healthy.
    pub fn state(self, exams_count: bool) -> State {
        match (self.condition, self.order) {
            (Condition::Down, _) => State::Down,
            (Condition::Ejected, _) if exams_count => State::Ejected,
            (_, Some(Order::Eject)) => State::Ejected,
            (_, Some(Order::Drain)) => State::Draining,
            (Condition::Probing, None) => State::Probing,
            (Condition::Healthy | Condition::Ejected, None) => State::Healthy,
        }
    }

    /// As one byte, so that it can be read and changed without a lock. The default is 0.
    pub(crate) fn pack(self) -> u8 {
        let order = self.order.map_or(0, |order| order as u8 + 1);
        self.condition as u8 | order << 2 | u8::from(self.missed_a_check) << 4
    }

    pub(crate) fn unpack(byte: u8) -> Self {
        use Condition::{Down, Ejected, Healthy, Probing};
        let orders = [None, Some(Order::Drain), Some(Order::Eject), None];
        Self {
            condition: [Probing, Healthy, Down, Ejected][usize::from(byte & 3)],
            order: orders[usize::from(byte >> 2 & 3)],
            missed_a_check: byte >> 4 != 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Event::*;
    use super::State::{Down, Draining, Ejected, Healthy, Probing};
    use super::*;

    const DRAIN: Event = Ordered(Order::Drain);
    const EJECT: Event = Ordered(Order::Eject);

    fn after(events: &[Event]) -> Health {
        let step = |health: Health, &event| Health::unpack(health.after(event).pack());
        events.iter().fold(Health::default(), step)
    }

    #[test]
    fn every_event_in_every_state() {
        #[rustfmt::skip]
        let (events, table): (_, [(&[Event], _); 10]) = (
            [CheckPassed, CheckFailed, Refused, Admitted, Rejected, Convicted, Cleared, DRAIN, EJECT, Readmit],
            [
                (&[],                           [Probing,  Down,     Down, Healthy,  Ejected,  Probing,  Probing,  Draining, Ejected, Probing]),
                (&[Admitted],                   [Healthy,  Healthy,  Down, Healthy,  Healthy,  Ejected,  Healthy,  Draining, Ejected, Healthy]),
                (&[Admitted, CheckFailed],      [Healthy,  Down,     Down, Healthy,  Healthy,  Ejected,  Healthy,  Draining, Ejected, Healthy]),
                (&[Rejected],                   [Ejected,  Ejected,  Down, Ejected,  Ejected,  Ejected,  Healthy,  Ejected,  Ejected, Healthy]),
                (&[Refused],                    [Probing,  Down,     Down, Down,     Down,     Down,     Down,     Down,     Down,    Down]),
                (&[DRAIN],                      [Draining, Down,     Down, Draining, Ejected,  Draining, Draining, Draining, Ejected, Probing]),
                (&[Admitted, DRAIN],            [Draining, Draining, Down, Draining, Draining, Ejected,  Draining, Draining, Ejected, Healthy]),
                (&[Admitted, EJECT],            [Ejected,  Ejected,  Down, Ejected,  Ejected,  Ejected,  Ejected,  Draining, Ejected, Healthy]),
                (&[DRAIN, Rejected],            [Ejected,  Ejected,  Down, Ejected,  Ejected,  Ejected,  Draining, Ejected,  Ejected, Ejected]),
                (&[Admitted, EJECT, Refused],   [Ejected,  Down,     Down, Down,     Down,     Down,     Down,     Down,     Down,    Down]),
            ],
        );
        for (history, states) in table {
            for (event, state) in events.into_iter().zip(states) {
                let health = after(&[history, &[event]].concat());
                assert_eq!(health.state(true), state, "{history:?}, then {event:?}");
            }
        }
    }

    #[test]
    fn only_two_failed_checks_in_a_row_are_an_outage() {
        assert_eq!(after(&[Admitted, CheckFailed, CheckPassed, CheckFailed]).state(true), Healthy);
    }

    #[test]
    fn orders_count_even_where_exams_do_not() {
        assert_eq!(after(&[Rejected]).state(false), Healthy);
        assert_eq!(after(&[Rejected, DRAIN]).state(false), Draining);
        assert_eq!(after(&[Admitted, EJECT]).state(false), Ejected);
    }
}
