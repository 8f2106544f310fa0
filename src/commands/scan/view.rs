//! Shows a person where a text loops, and why the guard thinks so.

use std::collections::HashMap;

use plumbline_guard::{Alarm, LoopKind};

use super::simulation::{Action, AlarmSpan, Simulation};

/// Of the suspicions that were withdrawn, only the first few are shown.
const MAX_CLEARED: usize = 5;
/// Code points in an excerpt.
const EXCERPT: usize = 64;
/// Code points in the wording that stands as an example of reuse, and how far back it is counted.
const WORDING: usize = 24;
const WORDING_REACH: usize = 8000;

pub fn describe(text: &str, simulation: &Simulation) -> String {
    let Simulation { length, spans, delivered, held, .. } = simulation;
    if simulation.suspect_at().is_none() {
        return format!("No loop in {length} characters. {held} would have waited briefly.\n");
    }
    let chars: Vec<char> = text.chars().collect();
    let mut paragraphs = Vec::from_iter(simulation.gibberish.map(|(onset, at)| {
        let excerpt = quote(&chars[onset..at.min(onset + EXCERPT)]);
        format!(
            "Gibberish from character {onset}\n  from     {excerpt}\n  suspect  at character {at}\n"
        )
    }));
    for (index, span) in spans.iter().enumerate() {
        if index < MAX_CLEARED || span.cleared_at.is_none() || span.proven.is_some() {
            paragraphs.push(describe_span(&chars, span));
        } else if index == MAX_CLEARED {
            let more = spans[index..].iter().filter(|later| later.cleared_at.is_some()).count();
            paragraphs.push(format!("Not shown: {more} more that ended.\n"));
        }
    }
    let action = match simulation.action() {
        Action::Pass | Action::Ask => "ask another backend, and still deliver this answer whole",
        Action::Move => {
            "take another backend's answer if that doesn't repeat, or else this one whole"
        }
        Action::End => "move the answer, or else steer it, or else end it where the loop begins",
    };
    paragraphs.push(format!(
        "At the first suspicion, a client would have had {delivered} of {length} characters.\n\
         serve would {action}.\n"
    ));
    paragraphs.join("\n")
}

fn describe_span(chars: &[char], span: &AlarmSpan) -> String {
    let alarm = span.certain.unwrap_or(span.first);
    let (title, outcome) = match (span.proven, span.cleared_at) {
        (Some(proven), _) => ("Loop", format!("proven   at character {}", proven.at)),
        (None, Some(at)) => ("Repetition that ended", format!("cleared  at character {at}")),
        (None, None) => {
            let title = if span.certain.is_some() { "Loop" } else { "Suspected loop" };
            (title, "proven   never: the text ends first".into())
        }
    };
    let (before, after) = chars.split_at(alarm.onset);
    let line = before.iter().filter(|&&char| char == '\n').count() + 1;
    let column = before.iter().rev().take_while(|&&char| char != '\n').count() + 1;
    [
        format!(
            "{title} ({}) from line {line}, column {column} (character {})",
            alarm.kind.name(),
            alarm.onset
        ),
        format!("  before   {}", quote(&before[before.len().saturating_sub(EXCERPT)..])),
        format!("  from     {}", quote(&after[..after.len().min(EXCERPT)])),
        format!("  why      {}", reason(chars, alarm)),
        format!("  suspect  at character {}", span.first.at),
    ]
    .into_iter()
    .chain(span.certain.map(|it| format!("  certain  at character {}: it looks endless", it.at)))
    .chain([format!("  {outcome}\n")])
    .collect::<Vec<_>>()
    .join("\n")
}

fn reason(chars: &[char], alarm: Alarm) -> String {
    let Alarm { onset, at, .. } = alarm;
    let span = at - onset;
    match (alarm.kind, alarm.period) {
        (LoopKind::Whitespace, _) => format!("{span} characters of nothing but whitespace"),
        (LoopKind::Garbage | LoopKind::Empty, _) => {
            format!("{span} characters of undecodable text, token soup or words with no sentences")
        }
        (LoopKind::Stutter, _) => format!("words keep coming twice in a row for {span} characters"),
        (_, Some(period)) => {
            let same = |&index: &usize| chars[index] == chars[index - period];
            let start = at - (period..at).rev().take_while(same).count();
            let end = at + (at..chars.len()).take_while(same).count();
            let unit = &chars[start - period..start];
            format!(
                "{}{} comes {} times in a row, with a period of {period}",
                quote(&unit[..period.min(EXCERPT)]),
                if period > EXCERPT { "…" } else { "" },
                (end - start) / period + 1,
            )
        }
        (kind, None) => {
            let news = match kind {
                LoopKind::Counting => "but a count",
                LoopKind::Frame => "but a word",
                _ => "of note",
            };
            let example = commonest_wording(chars, alarm)
                .map_or(String::new(), |(wording, times)| {
                    format!("; {} has come {times} times", quote(wording))
                });
            format!("{span} characters reuse earlier phrases and add nothing {news}{example}")
        }
    }
}

/// The wording after the onset that has come most often, digits aside, and how often.
fn commonest_wording(chars: &[char], alarm: Alarm) -> Option<(&[char], usize)> {
    let from = alarm.at.saturating_sub(WORDING_REACH);
    let recent = &chars[from..alarm.at];
    let masked: Vec<_> =
        recent.iter().map(|&char| if char.is_numeric() { '0' } else { char }).collect();
    let mut counts = HashMap::new();
    for window in masked.windows(WORDING) {
        *counts.entry(window).or_insert(0) += 1;
    }
    let starts = alarm.onset.saturating_sub(from).max(1)..recent.len().checked_sub(WORDING)?;
    let begins_word =
        |&start: &usize| recent[start].is_alphabetic() && !recent[start - 1].is_alphanumeric();
    let counted =
        starts.filter(begins_word).map(|start| (start, counts[&masked[start..start + WORDING]]));
    let (start, times) = counted.rev().max_by_key(|&(_, times)| times)?;
    (times > 1).then_some((&recent[start..start + WORDING], times))
}

/// One line that is safe on a terminal, whatever the model wrote.
fn quote(chars: &[char]) -> String {
    let show = |&char: &char| match char {
        '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => char.escape_unicode().to_string(),
        _ if char.is_control() => char.escape_default().to_string(),
        _ => char.to_string(),
    };
    format!("\"{}\"", chars.iter().map(show).collect::<String>())
}
