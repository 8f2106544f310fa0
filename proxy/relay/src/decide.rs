//! What a fault leads to. This is the only place that says so, and it reads no clock and no socket.

use plumbline_config::OnLoop;
use plumbline_guard::{Channel, Level, LoopKind};
use plumbline_protocol::event::Finish;
use plumbline_protocol::request::Medium;
use plumbline_request::fault::{Fault, LoopAlarm};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// Keep to the response as it is.
    GoOn,
    /// Ask another backend, with the same settings.
    Move,
    /// Ask any backend to go on from the onset, and keep the repeat from starting again.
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
    /// The client gets none of the answer before all of it is there.
    pub is_whole: bool,
    /// Whether another backend may be asked about this loop on suspicion, and on proof.
    pub may_ask_early: bool,
    pub may_ask_on_proof: bool,
    /// The client has part of something that no server can continue, such as a tool call.
    pub is_rigid: bool,
    /// That something is JSON with a known format, which can be finished without its grammar.
    pub is_json: bool,
    /// The client has nothing of what is broken, and no second answer has been asked for.
    pub may_retry_broken: bool,
    /// The refusal may not be the client's fault: it is a canary's, or the request was translated.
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
        Fault::Unreachable | Fault::Cut | Fault::Error | Fault::Stall | Fault::Busy => {
            move_or(Action::Fail)
        }
        // The first may yet go on, and the second's own finish says what happened.
        Fault::Frozen | Fault::Aborted => move_or(Action::GoOn),
        Fault::Refused if situation.doubts_refusal => move_or(Action::GoOn),
        Fault::Refused => Action::GoOn,
        // The first stands if nothing better comes.
        Fault::Broken(_) if situation.may_retry_broken => move_or(Action::GoOn),
        Fault::Broken(_) => Action::GoOn,
        Fault::Loop(alarm) => decide_loop(alarm, &situation),
        Fault::EndedAsLoop => {
            let proof = LoopAlarm::on_the_wire(0, Level::Proven, LoopKind::Exact);
            decide_loop(LoopAlarm { finish: Some(Finish::Repetition), ..proof }, &situation)
        }
    }
}

fn decide_loop(alarm: LoopAlarm, situation: &Situation) -> Action {
    let &Situation { medium, can_move, can_steer, is_rigid, .. } = situation;
    let may_steer = alarm.channel != Channel::ToolArguments && (!is_rigid || situation.is_json);
    match situation.on_loop {
        OnLoop::Observe | OnLoop::Off => Action::GoOn,
        OnLoop::Failover if can_move && is_worth_asking(alarm, situation) => Action::Move,
        _ if !alarm.is_proven() => Action::GoOn,
        OnLoop::Stop => Action::End,
        // People repeat themselves and sing choruses, and no prompt warns of it.
        OnLoop::Failover if medium == Medium::Transcript => Action::GoOn,
        OnLoop::Failover if can_steer && may_steer => Action::Steer,
        // Half a tool call that claims to be finished would be worse than an error. At its token
        // limit, the server would have ended it in the same way.
        OnLoop::Failover if is_rigid && alarm.finish.is_none() => Action::Fail,
        OnLoop::Failover => Action::End,
    }
}

fn is_worth_asking(alarm: LoopAlarm, situation: &Situation) -> bool {
    let &Situation { is_whole, is_rigid, may_ask_early, .. } = situation;
    match alarm.finish {
        _ if alarm.is_proven() => situation.may_ask_on_proof,
        _ if !may_ask_early => false,
        // An answer that the model finished stands.
        Some(Finish::Stop) => is_whole && alarm.is_replaceable(),
        // Its client is waiting anyway, so it may as well show whether it finishes.
        None if is_whole && situation.medium == Medium::Text => alarm.is_replaceable(),
        // The next backend has to write all of it again, and the same.
        _ if is_rigid => alarm.level >= Level::Certain,
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use plumbline_protocol::defect::DefectKind;

    use super::Action::{End, Fail, GoOn, Move, Steer};
    use super::*;

    const USUAL: Situation = Situation {
        medium: Medium::Text,
        on_loop: OnLoop::Failover,
        can_move: true,
        can_steer: true,
        has_side_effects: false,
        is_whole: false,
        may_ask_early: true,
        may_ask_on_proof: true,
        is_rigid: false,
        is_json: false,
        may_retry_broken: true,
        doubts_refusal: false,
    };
    const STUCK: Situation = Situation { can_move: false, can_steer: false, ..USUAL };

    fn check<const N: usize>(faults: [Fault; N], table: &[(Situation, [Action; N])]) {
        for (row, (situation, actions)) in table.iter().enumerate() {
            assert_eq!(&faults.map(|fault| decide(fault, situation)), actions, "row {row}");
        }
    }

    #[test]
    #[rustfmt::skip]
    fn every_break_in_every_situation() {
        use Fault::{Aborted, Cut, Error, Frozen, Refused, Shutdown, Stall, Unreachable};
        check([Unreachable, Cut, Error, Stall, Frozen, Aborted, Refused, Shutdown], &[
            (USUAL,                                             [Move, Move, Move, Move, Move, Move, GoOn, Fail]),
            (STUCK,                                             [Fail, Fail, Fail, Fail, GoOn, GoOn, GoOn, Fail]),
            (Situation { has_side_effects: true, ..USUAL },     [Move, Fail, Fail, Fail, GoOn, GoOn, GoOn, Fail]),
            (Situation { is_rigid: true, ..USUAL },             [Move, Move, Move, Move, Move, Move, GoOn, Fail]),
            (Situation { doubts_refusal: true, ..USUAL },       [Move, Move, Move, Move, Move, Move, Move, Fail]),
            (Situation { on_loop: OnLoop::Observe, ..USUAL },   [Move, Move, Move, Move, Move, Move, GoOn, Fail]),
        ]);
    }

    #[test]
    fn a_broken_answer_is_moved_or_kept() {
        let broken = Fault::Broken(DefectKind::Empty.because(""));
        let kept = [
            STUCK,
            Situation { may_retry_broken: false, ..USUAL },
            Situation { has_side_effects: true, ..USUAL },
        ];
        assert_eq!(decide(broken, &USUAL), Move);
        assert_eq!(kept.map(|situation| decide(broken, &situation)), [GoOn; 3]);
    }

    #[test]
    #[rustfmt::skip]
    fn every_loop_in_every_situation() {
        use Finish::{Length, Stop};
        use Level::{Certain, Proven, Suspect};
        let alarm = |level, is_senseless, finish| {
            Fault::Loop(LoopAlarm { is_senseless, finish, ..LoopAlarm::on_the_wire(0, level, LoopKind::Exact) })
        };
        let faults = [
            alarm(Suspect, true, None), alarm(Certain, false, None), alarm(Certain, true, None),
            alarm(Certain, false, Some(Length)),
            alarm(Proven, false, Some(Stop)), alarm(Proven, true, Some(Stop)),
            alarm(Proven, false, None), alarm(Proven, false, Some(Length)), Fault::EndedAsLoop,
        ];
        let asked = Situation { may_ask_early: false, ..USUAL };
        check(faults, &[
            (USUAL,                                             [Move, Move, Move, Move, GoOn, GoOn, Move,  Move,  Move]),
            (Situation { is_whole: true, ..USUAL },             [GoOn, GoOn, Move, Move, GoOn, Move, Move,  Move,  Move]),
            (asked,                                             [GoOn, GoOn, GoOn, GoOn, GoOn, GoOn, Move,  Move,  Move]),
            (Situation { may_ask_on_proof: false, ..asked },    [GoOn, GoOn, GoOn, GoOn, GoOn, GoOn, Steer, Steer, Steer]),
            (Situation { can_move: false, ..USUAL },            [GoOn, GoOn, GoOn, GoOn, GoOn, GoOn, Steer, Steer, Steer]),
            (Situation { is_whole: true, ..STUCK },             [GoOn, GoOn, GoOn, GoOn, GoOn, GoOn, End,   End,   End]),
            (Situation { has_side_effects: true, ..USUAL },     [GoOn, GoOn, GoOn, GoOn, GoOn, GoOn, End,   End,   End]),
            (Situation { is_rigid: true, ..USUAL },             [GoOn, Move, Move, Move, GoOn, GoOn, Move,  Move,  Move]),
            (Situation { is_rigid: true, ..STUCK },             [GoOn, GoOn, GoOn, GoOn, GoOn, GoOn, Fail,  End,   End]),
            (Situation { is_rigid: true, is_json: true, can_move: false, ..USUAL },
                                                                [GoOn, GoOn, GoOn, GoOn, GoOn, GoOn, Steer, Steer, Steer]),
            (Situation { on_loop: OnLoop::Stop, ..USUAL },      [GoOn, GoOn, GoOn, GoOn, GoOn, GoOn, End,   End,   End]),
            (Situation { on_loop: OnLoop::Observe, ..USUAL },   [GoOn, GoOn, GoOn, GoOn, GoOn, GoOn, GoOn,  GoOn,  GoOn]),
            (Situation { medium: Medium::Transcript, ..STUCK }, [GoOn, GoOn, GoOn, GoOn, GoOn, GoOn, GoOn,  GoOn,  GoOn]),
        ]);
    }
}
