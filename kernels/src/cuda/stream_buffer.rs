//! Where streamed stages land, and when their places are free.
//!
//! Stages take the two ends of their buffer in turn. In a buffer of twice their size they never meet,
//! and one is copied while the other is in use. In a smaller buffer they overlap in the middle, and
//! only that part of the copy has to wait. So every extra byte of budget hides more of the copy.

use std::ops::Range;

/// A stage's place in its buffer.
#[derive(Debug, PartialEq)]
pub struct Slot {
    pub offset: usize,
    /// The parts of the stage in the order to copy them, each with the stage that must be done first.
    pub copies: Vec<(Range<usize>, Option<usize>)>,
}

pub struct StreamBuffer {
    len: usize,
    /// The stages placed so far, and their places.
    placed: Vec<(usize, Range<usize>)>,
}

impl StreamBuffer {
    pub fn new(len: usize) -> Self {
        Self { len, placed: Vec::new() }
    }

    pub fn place(&mut self, stage: usize, len: usize) -> Slot {
        let offset = if self.placed.len().is_multiple_of(2) { 0 } else { self.len - len };
        // Stages finish in order, so the one before last stands for all earlier ones.
        let before_last = self.placed.iter().nth_back(1).map(|(stage, _)| *stage);
        let (last, shared) = self.placed.last().map_or((None, 0..0), |(stage, place)| {
            let within = |at: usize| at.clamp(offset, offset + len) - offset;
            (Some(*stage), within(place.start)..within(place.end))
        });
        let mut copies =
            vec![(0..shared.start, before_last), (shared.end..len, before_last), (shared, last)];
        copies.retain(|(part, _)| !part.is_empty());
        self.placed.push((stage, offset..offset + len));
        Slot { offset, copies }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stage_is_copied_whole_and_never_over_one_that_may_be_in_use() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut owners = vec![None; random.usize(10..=20)];
            let mut buffer = StreamBuffer::new(owners.len());
            for stage in 0..12 {
                let len = random.usize(1..=10);
                let slot = buffer.place(stage, len);
                for (part, after) in slot.copies {
                    for owner in &mut owners[slot.offset..][part] {
                        assert!(*owner <= after);
                        *owner = Some(stage);
                    }
                }
                assert!(owners[slot.offset..][..len].iter().all(|&owner| owner == Some(stage)));
            }
        }
    }

    #[test]
    fn only_the_overlap_waits_for_the_last_stage() {
        let mut buffer = StreamBuffer::new(17);
        buffer.place(0, 10);
        assert_eq!(
            buffer.place(1, 10),
            Slot { offset: 7, copies: vec![(3..10, None), (0..3, Some(0))] }
        );
        assert_eq!(
            buffer.place(2, 10),
            Slot { offset: 0, copies: vec![(0..7, Some(0)), (7..10, Some(1))] }
        );
    }
}
