//! Lays a batch's sequences end to end, with each shared prefix only once.
//!
//! Sequences go in sorted order, so each shares most with the one before it. One that does starts
//! where the two part. It keeps the other's keys up to there and writes its own over the rest, which
//! nothing needs any more. So a kernel still finds every sequence's keys side by side. What a layer
//! carries from chunk to chunk is saved at each such branch.

use std::ops::Range;

/// A sequence that shares a prefix starts a chunk of its own, which a shorter one would not pay for.
const MIN_SHARED: usize = if cfg!(test) { 40 } else { 1024 };

/// What is computed of one sequence.
pub struct Part {
    /// Its index in the batch.
    pub sequence: usize,
    /// How many of its tokens earlier parts compute.
    pub shared: usize,
    pub rows: Range<usize>,
    /// Where the key of its first token is in a layer's cache.
    pub key_row: usize,
}

impl Part {
    pub fn position_of(&self, row: usize) -> usize {
        self.shared + (row - self.rows.start)
    }

    pub fn length(&self) -> usize {
        self.shared + self.rows.len()
    }
}

pub struct Packing {
    pub parts: Vec<Part>,
    /// The rows that follow a shared prefix in the part that computes it, in order.
    pub branches: Vec<usize>,
}

impl Packing {
    /// `may_share` says whether the same tokens mean the same in two sequences.
    pub fn new(prompts: &[&[u32]], may_share: impl Fn(usize, usize) -> bool) -> Self {
        let mut order: Vec<_> = (0..prompts.len()).collect();
        order.sort_by_key(|&index| prompts[index]);
        let mut packing = Self { parts: Vec::new(), branches: Vec::new() };
        for sequence in order {
            let (prompt, start) = (prompts[sequence], packing.rows());
            let (shared, key_row) = packing.parts.last().map_or((0, 0), |last| {
                let same = prompt.iter().zip(prompts[last.sequence]).take_while(|(a, b)| a == b);
                match same.count() {
                    same @ MIN_SHARED.. if may_share(last.sequence, sequence) => {
                        (same, last.key_row)
                    }
                    _ => (0, last.key_row + last.length()),
                }
            });
            let rows = start..start + prompt.len() - shared;
            packing.parts.push(Part { sequence, shared, rows, key_row });
        }
        packing.branches = (0..prompts.len()).filter_map(|part| packing.branch_of(part)).collect();
        packing.branches.sort_unstable();
        packing.branches.dedup();
        packing
    }

    /// How many tokens are computed.
    pub fn rows(&self) -> usize {
        self.parts.last().map_or(0, |last| last.rows.end)
    }

    /// The row that computes a position of a part's sequence.
    pub fn row_of(&self, part: usize, position: usize) -> usize {
        let owner = self.parts[..=part].iter().rfind(|part| part.shared <= position);
        owner.map_or(0, |owner| owner.rows.start + position - owner.shared)
    }

    /// The branch from which a part goes on.
    pub fn branch_of(&self, part: usize) -> Option<usize> {
        let Part { shared, rows, .. } = &self.parts[part];
        (*shared > 0 && !rows.is_empty()).then(|| self.row_of(part, shared - 1) + 1)
    }

    /// All rows, cut wherever a chunk must end.
    pub fn pieces(&self) -> Vec<Range<usize>> {
        let starts = self.parts.iter().filter(|part| part.shared > 0).map(|part| part.rows.start);
        let mut cuts: Vec<_> =
            starts.chain([0, self.rows()]).chain(self.branches.clone()).collect();
        cuts.sort_unstable();
        cuts.dedup();
        cuts.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_conversations_turns_cost_little_more_than_its_last() {
        let turn = |length: u32| (0..length).chain([9999; 10]).collect::<Vec<_>>();
        let prompts = [turn(500), turn(300), vec![7; 20], turn(400), turn(400)];
        let prompts = prompts.each_ref().map(Vec::as_slice);
        assert_eq!(Packing::new(&prompts, |_, _| true).rows(), 510 + 10 + 10 + 20);
        assert_eq!(Packing::new(&prompts, |_, _| false).rows(), 510 + 310 + 20 + 2 * 410);
    }

    #[test]
    fn every_row_finds_its_own_prefix_in_the_cache() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..300 {
            let mut prompts: Vec<Vec<u32>> = vec![vec![0]];
            for _ in 0..random.usize(..9) {
                let mut prompt = prompts[random.usize(..prompts.len())].clone();
                prompt.truncate(random.usize(1..150));
                prompt.extend((0..30 * random.usize(..4)).map(|_| random.u32(..3)));
                prompts.push(prompt);
            }
            let prompts: Vec<_> = prompts.iter().map(Vec::as_slice).collect();
            let packing = Packing::new(&prompts, |a, b| (a + b) % 5 > 0);
            // A row or a key stands for the tokens that it has seen.
            let (mut cache, mut rows) = (vec![&[][..]; packing.rows()], Vec::new());
            for (index, part) in packing.parts.iter().enumerate() {
                let prompt = prompts[part.sequence];
                for position in part.shared..part.length() {
                    cache[part.key_row + position] = &prompt[..=position];
                    rows.push(&prompt[..=position]);
                }
                for position in 0..prompt.len() {
                    assert_eq!(cache[part.key_row + position], &prompt[..=position]);
                    assert_eq!(rows[packing.row_of(index, position)], &prompt[..=position]);
                }
            }
        }
    }
}
