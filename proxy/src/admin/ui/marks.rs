//! Cuts an incident's answers where something happened to them.

use plumbline_audit::incidents::{Incident, Text};
use serde::Serialize;
use serde_json::Value;

/// Which passage of an answer, as [`Text::passages`] counts them, and which byte of that.
type Place = (usize, usize);

#[derive(Serialize)]
pub struct Passage {
    name: String,
    pieces: Vec<Piece>,
}

#[derive(Serialize)]
struct Piece {
    /// The marks that stand before it.
    marks: Vec<&'static str>,
    /// The latest mark that has been passed.
    style: &'static str,
    text: String,
}

/// What the first backend wrote, with its `onset` and from where it was `held` for good.
pub fn written(incident: &Incident, text: &Text) -> Vec<Passage> {
    let onset = events(incident).find_map(|event| match event["from_byte"].as_u64() {
        Some(byte) => Some((passage_of(event, text), byte as usize)),
        None => Some(place(event, event["onset"].as_u64()?, text)),
    });
    let held = match (handover(incident), &incident.delivered) {
        (Some(event), _) => {
            Some(event["seam"].as_u64().map_or((0, 0), |at| place(event, at, text)))
        }
        (None, Some(delivered)) => first_difference(text, delivered),
        (None, None) => None,
    };
    cut(text, &[("onset", onset), ("held", held)])
}

/// What the client got, with each `seam`.
pub fn delivered(incident: &Incident, text: &Text) -> Vec<Passage> {
    let seams = events(incident)
        .filter_map(|event| Some(("seam", Some(place(event, event["seam"].as_u64()?, text)))));
    cut(text, &Vec::from_iter(seams))
}

pub fn plain(text: &Text) -> Vec<Passage> {
    cut(text, &[])
}

/// Only the first choice's text is kept.
fn events(incident: &Incident) -> impl Iterator<Item = &Value> {
    incident.events.iter().filter(|event| event["choice"].as_u64().unwrap_or(0) == 0)
}

fn handover(incident: &Incident) -> Option<&Value> {
    let writer = &incident.answers.first()?.backend;
    events(incident).find(|event| event["from"] == **writer)
}

/// A loop in tool arguments is in the last call, since it lets no other follow.
fn passage_of(event: &Value, text: &Text) -> usize {
    match event["channel"].as_str() {
        Some("reasoning") => 0,
        Some("tool_arguments") => 1 + text.calls.len(),
        _ => 1,
    }
}

fn place(event: &Value, code_points: u64, text: &Text) -> Place {
    let passage = passage_of(event, text);
    let text = text.passages().nth(passage).map_or("", |(_, text)| text);
    (passage, text.char_indices().nth(code_points as usize).map_or(text.len(), |(byte, _)| byte))
}

fn first_difference(written: &Text, delivered: &Text) -> Option<Place> {
    let mut delivered = delivered.passages();
    written.passages().enumerate().find_map(|(at, (_, text))| {
        let got = delivered.next().map_or("", |(_, text)| text);
        let same = text.bytes().zip(got.bytes()).take_while(|(a, b)| a == b).count();
        (same < text.len()).then_some((at, same))
    })
}

fn cut(text: &Text, marks: &[(&'static str, Option<Place>)]) -> Vec<Passage> {
    let mut marks = Vec::from_iter(marks.iter().filter_map(|&(name, place)| Some((place?, name))));
    marks.sort_by_key(|&(place, _)| place);
    let (mut passages, mut style, mut due) = (Vec::new(), "", Vec::new());
    for (number, (name, text)) in text.passages().enumerate() {
        let own = marks
            .iter()
            .filter(|(place, _)| place.0 == number)
            .map(|&((_, byte), name)| (byte, Some(name)));
        let (mut pieces, mut start) = (Vec::new(), 0);
        for (byte, mark) in own.chain([(text.len(), None)]) {
            let end = text.floor_char_boundary(byte);
            if end > start {
                pieces.push(Piece {
                    marks: std::mem::take(&mut due),
                    style,
                    text: text[start..end].to_owned(),
                });
            }
            // What is held stays so, whatever begins in it.
            style = mark.filter(|_| style != "held").unwrap_or(style);
            due.extend(mark);
            start = end;
        }
        passages.extend((!pieces.is_empty()).then_some(Passage { name, pieces }));
    }
    passages
}
