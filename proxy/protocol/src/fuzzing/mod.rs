//! What must hold for any input to this crate's parsers. `fuzz/` searches for one where it doesn't.
#![allow(clippy::unwrap_used)]

mod answer;
mod audio;
mod request;
mod saved;
mod stream;

pub use answer::answer;
pub use audio::audio;
pub use request::request;
pub use saved::saved;
pub use stream::stream;

/// The sizes that an input is cut into: single bytes, and two that the input itself picks.
fn piece_sizes(input: &[u8]) -> [usize; 3] {
    [1, 2 + input.len() % 7, 9 + usize::from(input.last().copied().unwrap_or(0))]
}

#[test]
fn the_properties_hold_for_the_seeds() {
    let checks = [answer, audio, request, saved, stream];
    for (target, check) in "answer audio request saved stream".split(' ').zip(checks) {
        for seed in std::fs::read_dir(format!("../../fuzz/seeds/{target}")).unwrap() {
            check(&std::fs::read(seed.unwrap().path()).unwrap());
        }
    }
}
