//! What a fault leads to. This is the only place that says so, and it reads no clock and no socket.

use plumbline_config::OnLoop;
use plumbline_guard::Level;
use plumbline_protocol::request::Medium;
use plumbline_request::fault::Fault;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Keep to the response as it is.
    GoOn,
    /// Ask another backend, with the same settings.
    Move,
    /// Ask any backend, with a setting against repetition.
    Steer,
    /// Finish the choice where it loops.
    End,
    /// Tell the client that there is no answer.
    Fail,
}

/// The plan, and where the answer stands.
#[derive(Clone, Copy)]
pub struct Situation {
    pub medium: Medium,
    pub on_loop: OnLoop,
    /// False once a move has been tried for this fault, and where nothing is ever retried.
    pub can_move: bool,
    /// The same for steering, which a choice gets once.
    pub can_steer: bool,
    /// The server may have acted on the request.
    pub has_side_effects: bool,
    /// The choice has been moved for a loop, which happens once.
    pub has_moved_for_loop: bool,
    /// The client has part of something that no server can continue, such as a tool call.
    pub is_rigid: bool,
    /// The backend is a canary, whose refusal may be its own fault, as with a wrong model name.
    pub doubts_refusal: bool,
}

pub fn decide(fault: Fault, situation: &Situation) -> Action {
    // Only a request that reached no server is sure to have done nothing.
    let is_repeatable = !situation.has_side_effects || fault == Fault::Unreachable;
    let (can_move, can_steer) =
        (situation.can_move && is_repeatable, situation.can_steer && is_repeatable);
    let situation = Situation { can_move, can_steer, ..*situation };
    let move_or = |otherwise| if can_move { Action::Move } else { otherwise };
    match fault {
        Fault::Shutdown | Fault::Exhausted(_) => Action::Fail,
        Fault::Unreachable | Fault::Cut | Fault::Error | Fault::Stall => move_or(Action::Fail),
        // The first may yet go on, and the second's own finish says what happened.
        Fault::Frozen | Fault::Aborted => move_or(Action::GoOn),
        Fault::Refused if situation.doubts_refusal => move_or(Action::GoOn),
        Fault::Refused => Action::GoOn,
        Fault::Loop(alarm) => decide_loop(alarm.level, alarm.is_new, &situation),
        Fault::EndedAsLoop => match decide_loop(Level::Certain, true, &situation) {
            Action::Fail => Action::End,
            action => action,
        },
    }
}

fn decide_loop(level: Level, is_new: bool, situation: &Situation) -> Action {
    let &Situation { medium, can_move, can_steer, has_moved_for_loop, is_rigid, .. } = situation;
    let is_certain = level == Level::Certain;
    // An alarm that only rose has had its chance to move, unless moving had to wait for certainty.
    let is_time_to_move = if is_rigid { is_certain } else { is_new };
    match situation.on_loop {
        OnLoop::Observe | OnLoop::Off => Action::GoOn,
        OnLoop::Stop if is_certain => Action::End,
        OnLoop::Stop => Action::GoOn,
        OnLoop::Failover if can_move && is_time_to_move && !has_moved_for_loop => Action::Move,
        // People repeat themselves and sing choruses, and no prompt warns of it.
        OnLoop::Failover if !is_certain || medium == Medium::Transcript => Action::GoOn,
        // Half a tool call that claims to be finished would be worse than an error.
        OnLoop::Failover if is_rigid => Action::Fail,
        OnLoop::Failover if can_steer => Action::Steer,
        OnLoop::Failover => Action::End,
    }
}

#[cfg(test)]
mod tests {
    use plumbline_guard::{Channel, LoopKind};
    use plumbline_request::fault::LoopAlarm;

    use super::Action::{End, Fail, GoOn, Move, Steer};
    use super::*;

    fn looping(level: Level, is_new: bool) -> Fault {
        let (kind, channel) = (LoopKind::Exact, Channel::Content);
        Fault::Loop(LoopAlarm { choice: 0, level, kind, channel, onset: 0, is_new })
    }

    #[test]
    fn every_fault_in_every_situation() {
        use Fault::{
            Aborted, Cut, EndedAsLoop, Error, Frozen, Refused, Shutdown, Stall, Unreachable,
        };
        let usual = Situation {
            medium: Medium::Text,
            on_loop: OnLoop::Failover,
            can_move: true,
            can_steer: true,
            has_side_effects: false,
            has_moved_for_loop: false,
            is_rigid: false,
            doubts_refusal: false,
        };
        let stuck = Situation { can_move: false, can_steer: false, ..usual };
        let (suspect, certain, risen) = (
            looping(Level::Suspect, true),
            looping(Level::Certain, true),
            looping(Level::Certain, false),
        );
        #[rustfmt::skip]
        let (faults, table) = (
            [Unreachable, Cut, Error, Stall, Frozen, Aborted, Refused, Shutdown, suspect, certain, risen, EndedAsLoop],
            [
                (usual,                                             [Move, Move, Move, Move, Move, Move, GoOn, Fail, Move, Move,  Steer, Move]),
                (Situation { can_move: false, ..usual },            [Fail, Fail, Fail, Fail, GoOn, GoOn, GoOn, Fail, GoOn, Steer, Steer, Steer]),
                (stuck,                                             [Fail, Fail, Fail, Fail, GoOn, GoOn, GoOn, Fail, GoOn, End,   End,   End]),
                (Situation { has_moved_for_loop: true, ..usual },   [Move, Move, Move, Move, Move, Move, GoOn, Fail, GoOn, Steer, Steer, Steer]),
                (Situation { has_side_effects: true, ..usual },     [Move, Fail, Fail, Fail, GoOn, GoOn, GoOn, Fail, GoOn, End,   End,   End]),
                (Situation { is_rigid: true, ..usual },             [Move, Move, Move, Move, Move, Move, GoOn, Fail, GoOn, Move,  Move,  Move]),
                (Situation { is_rigid: true, ..stuck },             [Fail, Fail, Fail, Fail, GoOn, GoOn, GoOn, Fail, GoOn, Fail,  Fail,  End]),
                (Situation { doubts_refusal: true, ..usual },       [Move, Move, Move, Move, Move, Move, Move, Fail, Move, Move,  Steer, Move]),
                (Situation { on_loop: OnLoop::Stop, ..usual },      [Move, Move, Move, Move, Move, Move, GoOn, Fail, GoOn, End,   End,   End]),
                (Situation { on_loop: OnLoop::Observe, ..usual },   [Move, Move, Move, Move, Move, Move, GoOn, Fail, GoOn, GoOn,  GoOn,  GoOn]),
                (Situation { medium: Medium::Transcript, ..usual }, [Move, Move, Move, Move, Move, Move, GoOn, Fail, Move, Move,  GoOn,  Move]),
            ],
        );
        for (row, (situation, actions)) in table.into_iter().enumerate() {
            assert_eq!(faults.map(|fault| decide(fault, &situation)), actions, "row {row}");
        }
    }
}
