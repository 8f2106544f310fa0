//! Measures how deep a JSON body nests, piece by piece as it arrives.
//!
//! The proxy's own scanner doesn't recurse, but the servers' parsers do: past their stack they
//! answer 500 or crash, and failover would carry such a request on to the next.

use plumbline_common::json::plain_run;

#[derive(Clone, Copy)]
enum Place {
    Start,
    Structure,
    Text,
    /// After a backslash in a string.
    Escape,
    /// It is no JSON object or array, as a form with a recording isn't.
    Other,
}

pub struct Depth {
    limit: usize,
    depth: usize,
    place: Place,
}

impl Depth {
    pub fn new(limit: usize) -> Self {
        Self { limit, depth: 0, place: Place::Start }
    }

    /// Reads the next piece. False if it goes past the limit.
    pub fn admits(&mut self, mut piece: &[u8]) -> bool {
        loop {
            // Nearly all of a request is strings.
            if let Place::Text = self.place {
                piece = &piece[plain_run(piece)..];
            }
            let Some((&byte, rest)) = piece.split_first() else { return true };
            piece = rest;
            self.place = match (self.place, byte) {
                (Place::Start | Place::Structure, b'{' | b'[') => {
                    self.depth += 1;
                    if self.depth > self.limit {
                        return false;
                    }
                    Place::Structure
                }
                // White space, or a byte order mark.
                (Place::Start, b' ' | b'\t' | b'\r' | b'\n' | 0xEF | 0xBB | 0xBF) => Place::Start,
                (Place::Start | Place::Other, _) => {
                    self.place = Place::Other;
                    return true;
                }
                (Place::Structure, b'}' | b']') => {
                    self.depth = self.depth.saturating_sub(1);
                    Place::Structure
                }
                (Place::Structure, b'"') | (Place::Escape, _) => Place::Text,
                (Place::Text, b'\\') => Place::Escape,
                (Place::Structure | Place::Text, _) => Place::Structure,
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A value, and its depth.
    fn random(rng: &mut fastrand::Rng, most: usize) -> (Value, usize) {
        let text = |rng: &mut fastrand::Rng| -> String {
            (0..rng.usize(..6) * rng.usize(..12))
                .filter_map(|_| rng.choice("[]{}\"\\é\n".chars().collect::<Vec<_>>()))
                .collect()
        };
        if most == 0 {
            return (json!(text(rng)), 0);
        }
        let (items, depths): (Vec<_>, Vec<_>) = (0..rng.usize(..3))
            .map(|_| {
                let most = rng.usize(most / 2..most);
                random(rng, most)
            })
            .unzip();
        let named =
            items.iter().enumerate().map(|(at, item)| (format!("{}{at}", text(rng)), item.clone()));
        let object = Value::Object(named.collect());
        (if rng.bool() { json!(items) } else { object }, 1 + depths.into_iter().max().unwrap_or(0))
    }

    #[test]
    fn the_depth_is_exact_however_the_body_is_split() {
        let mut rng = fastrand::Rng::with_seed(9);
        for _ in 0..500 {
            let (value, depth) = random(&mut rng, 12);
            let (body, size) = (format!("\u{feff} {value}"), rng.usize(1..9) * rng.usize(1..12));
            for limit in [depth - 1, depth] {
                let mut meter = Depth::new(limit);
                let is_admitted = body.as_bytes().chunks(size).all(|piece| meter.admits(piece));
                assert_eq!(is_admitted, limit == depth, "{body}");
            }
        }
    }

    #[test]
    fn a_body_that_is_not_json_has_no_depth() {
        let mut meter = Depth::new(1);
        assert!(meter.admits(b"--boundary [[[") && meter.admits(b"[[["));
    }
}
