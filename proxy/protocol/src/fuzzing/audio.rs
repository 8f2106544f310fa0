//! A backend's speech.

use crate::meter::Meter;

/// Any chunking gives the same length, and the limit is never passed.
pub fn audio(input: &[u8]) {
    for limit in [0.05, f64::MAX] {
        let whole = measure(input, limit, usize::MAX);
        for size in super::piece_sizes(input) {
            assert_eq!(measure(input, limit, size), whole, "in pieces of {size}");
        }
    }
}

/// The seconds, whether it was cut, and whether the format was lost.
fn measure(input: &[u8], limit: f64, size: usize) -> (f64, bool, bool) {
    let (mut meter, mut passed) = (Meter::new(limit, None), Vec::new());
    let is_cut = input.chunks(size).any(|piece| {
        let cut = meter.read(piece);
        passed.extend_from_slice(&piece[..cut.unwrap_or(piece.len())]);
        cut.is_some()
    });
    assert!((0.0..=limit).contains(&meter.seconds()));
    if is_cut {
        meter.repair_header(&mut passed);
    }
    (meter.seconds(), is_cut, meter.is_lost())
}
