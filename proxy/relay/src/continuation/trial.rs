//! Reads a continuation until it has shown that it can take over.

use plumbline_guard::{Level, MAX_LAG};
use plumbline_protocol::event::Finish;
use plumbline_request::fault::{Cause, Fault};
use tokio::time::Instant;

use super::race::Race;
use crate::attempt::Miss;
use crate::leg::Leg;
use crate::log::AnswerLog;

/// So many code points that don't repeat are news: about a sentence.
const NEWS: usize = 48;

/// After a break any text will do, even if it repeats. That is dealt with next.
pub async fn await_text(log: &mut AnswerLog, leg: &mut Leg) -> Result<(), Miss> {
    loop {
        let now = Instant::now();
        let is_broken = matches!(leg.source.fault(), Some((_, Fault::Broken(_))));
        if is_broken || has_alarm(leg)? || leg.offers_text(now) {
            return Ok(());
        }
        if !leg.read(log, now) {
            leg.wait(leg.deadline(now)).await;
        }
    }
}

/// After a loop it has to bring news, and win against the first response if that is in a `race`.
pub async fn await_news(
    log: &mut AnswerLog,
    leg: &mut Leg,
    choice: usize,
    mut race: Option<&mut Race<'_>>,
) -> Result<(), Miss> {
    // Text that repeats doesn't count however long it has waited.
    let (start, mut has_news) = (Instant::now(), false);
    loop {
        if has_alarm(leg)? {
            return Err(Miss::Repeats);
        }
        let is_finished = !leg.source.has_open_choices();
        if !has_news && (is_finished || leg.has_ready(NEWS, start)) {
            let agrees = race.as_ref().is_some_and(|race| begins(leg, race.first, choice));
            let may_stop = race.as_ref().is_none_or(|race| !race.is_series());
            has_news = !agrees || (is_finished && may_stop && finish_of(leg) == Some(Finish::Stop));
            if is_finished && !has_news {
                return Err(Miss::Repeats);
            }
        }
        let is_read = !is_finished && !leg.hold.is_full();
        let Some(race) = &mut race else {
            if has_news || !is_read {
                return Ok(());
            }
            step(log, leg).await;
            continue;
        };
        if race.has_second_won(log, has_news)? {
            return Ok(());
        }
        if !(is_read && leg.read(log, Instant::now())) {
            tokio::select! {
                () = race.wait() => {}
                () = leg.wait(None), if is_read => {}
            }
        }
    }
}

/// A steered answer has to finish, or run for a while, without a loop. None of it goes out before.
pub async fn await_soundness(
    log: &mut AnswerLog,
    leg: &mut Leg,
    choice: usize,
) -> Result<(), Miss> {
    let start = Instant::now();
    while !has_settled(leg)? {
        if leg.source.monitor.alarm(choice).is_none() && leg.has_ready(MAX_LAG, start) {
            break;
        }
        step(log, leg).await;
    }
    Ok(())
}

/// Reads an answer to its finish, or until its hold is full.
pub async fn await_finish(log: &mut AnswerLog, leg: &mut Leg) -> Result<(), Miss> {
    while !has_settled(leg)? {
        step(log, leg).await;
    }
    Ok(())
}

/// JSON that was finished without its grammar has to be whole. The checks say whether it is valid.
pub async fn await_valid_finish(log: &mut AnswerLog, leg: &mut Leg) -> Result<(), Miss> {
    await_finish(log, leg).await?;
    if finish_of(leg) == Some(Finish::Stop) { Ok(()) } else { Err(Miss::Broken) }
}

pub fn finish_of(leg: &Leg) -> Option<Finish> {
    leg.hold.deltas().find_map(|delta| delta.finish)
}

/// The first answer is known to have looped here, so this one needs no proof.
fn has_settled(leg: &mut Leg) -> Result<bool, Miss> {
    while has_alarm(leg)? {
        let is_harmless = match leg.source.take_fault() {
            Some((_, Fault::Loop(alarm))) if alarm.finish != Some(Finish::Length) => {
                alarm.level == Level::Suspect
            }
            _ => false,
        };
        if !is_harmless {
            return Err(Miss::Repeats);
        }
    }
    Ok(!leg.source.has_open_choices() || leg.hold.is_full())
}

/// Whether the guard has spoken of it. Any other fault rules it out.
fn has_alarm(leg: &Leg) -> Result<bool, Miss> {
    match leg.source.fault() {
        Some(_) if leg.source.diverged() => Err(Miss::Diverged),
        Some((_, Fault::Refused)) => Err(Miss::Rejected),
        Some((_, Fault::Broken(_))) => Err(Miss::Broken),
        Some((_, fault)) if fault.cause() != Cause::Loop => Err(Miss::Fault(fault)),
        Some(_) => Ok(true),
        None if leg.ended_unfinished() => Err(Miss::Diverged),
        None => Ok(false),
    }
}

/// Whether all that `second` has written is the start of what `first` has.
fn begins(second: &Leg, first: &Leg, choice: usize) -> bool {
    let letters = |leg| Leg::held_text(leg, choice).filter(|char| !char.is_whitespace());
    let mut theirs = letters(first);
    letters(second).all(|char| theirs.next() == Some(char))
}

async fn step(log: &mut AnswerLog, leg: &mut Leg) {
    if !leg.read(log, Instant::now()) {
        leg.wait(None).await;
    }
}
