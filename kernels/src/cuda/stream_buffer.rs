//! Where streamed blobs land, and when their places are free.
//!
//! Blobs take the two ends of their buffer in turn. In a buffer of twice their size they never meet,
//! and one is copied while the other is in use. In a smaller buffer they overlap in the middle, and
//! only that part of the copy has to wait. So every extra byte of budget hides more of the copy.

use std::ops::Range;

/// A blob's place in its buffer.
#[derive(Debug, PartialEq)]
pub struct Slot {
    /// 0 or 1.
    pub end: usize,
    pub offset: usize,
    /// The parts of the blob in the order to copy them, each with the end whose work must be done first.
    pub copies: Vec<(Range<usize>, usize)>,
}

pub struct StreamBuffer {
    len: usize,
    /// The blob that came last, its end and its place.
    last: (Option<usize>, usize, Range<usize>),
}

impl StreamBuffer {
    pub fn new(len: usize) -> Self {
        Self { len, last: (None, 1, 0..0) }
    }

    /// The blob that came last is still there, and has nothing to copy.
    pub fn place(&mut self, blob: usize, len: usize) -> Slot {
        let (last, other, place) = self.last.clone();
        if last == Some(blob) {
            return Slot { end: other, offset: place.start, copies: Vec::new() };
        }
        let (end, offset) = (1 - other, (1 - other) * (self.len - len));
        let within = |at: usize| at.clamp(offset, offset + len) - offset;
        let shared = within(place.start)..within(place.end);
        // Work is done in order, so that on the blob before last stands for all earlier work.
        let mut copies = vec![(0..shared.start, end), (shared.end..len, end), (shared, other)];
        copies.retain(|(part, _)| !part.is_empty());
        self.last = (Some(blob), end, offset..offset + len);
        Slot { end, offset, copies }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_blob_is_copied_whole_and_never_over_one_that_may_be_in_use() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (mut owners, mut at_ends) = (vec![None; random.usize(10..=20)], [None; 2]);
            let mut buffer = StreamBuffer::new(owners.len());
            for blob in 0..12 {
                let len = random.usize(1..=10);
                let slot = buffer.place(blob, len);
                for (part, after) in slot.copies {
                    for owner in &mut owners[slot.offset..][part] {
                        assert!(*owner <= at_ends[after]);
                        *owner = Some(blob);
                    }
                }
                at_ends[slot.end] = Some(blob);
                assert!(owners[slot.offset..][..len].iter().all(|&owner| owner == Some(blob)));
            }
        }
    }

    #[test]
    fn only_the_overlap_waits_for_the_last_blob_and_that_one_is_not_copied_again() {
        let mut buffer = StreamBuffer::new(17);
        buffer.place(0, 10);
        let copies = vec![(3..10, 1), (0..3, 0)];
        assert_eq!(buffer.place(1, 10), Slot { end: 1, offset: 7, copies });
        assert_eq!(buffer.place(1, 10), Slot { end: 1, offset: 7, copies: Vec::new() });
        let copies = vec![(0..7, 0), (7..10, 1)];
        assert_eq!(buffer.place(2, 10), Slot { end: 0, offset: 0, copies });
    }
}
