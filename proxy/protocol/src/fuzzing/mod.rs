//! What must hold for any input to this crate's parsers. `fuzz/` searches for one where it doesn't.
#![allow(clippy::unwrap_used)]

mod audio;
mod request;
mod stream;

pub use audio::audio;
pub use request::request;
pub use stream::stream;

/// The sizes that an input is cut into: single bytes, and two that the input itself picks.
fn piece_sizes(input: &[u8]) -> [usize; 3] {
    [1, 2 + input.len() % 7, 9 + usize::from(input.last().copied().unwrap_or(0))]
}

#[test]
fn the_properties_hold_for_the_seeds() {
    for (target, check) in [("audio", audio as fn(&[u8])), ("request", request), ("stream", stream)]
    {
        for seed in std::fs::read_dir(format!("../../fuzz/seeds/{target}")).unwrap() {
            check(&std::fs::read(seed.unwrap().path()).unwrap());
        }
    }
}
