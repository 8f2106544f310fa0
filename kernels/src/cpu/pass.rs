//! Sequences, what layers remember of them, and the rows that go through a block together.

use std::ops::Range;

use super::compressed::Summaries;
use super::matrix::Matrix;
use super::softmax::KvHead;
use crate::{Images, Mrope, Network, Rounding, Routes};

/// Rows per pass: enough to pay for widening the weights, and few enough to stay in the caches.
pub const PASS_ROWS: usize = 256;

/// Tokens to add to a sequence. Without a cache it starts empty and is forgotten afterwards.
pub struct Extension<'a> {
    pub tokens: &'a [u32],
    pub images: Option<&'a Images>,
    pub routes: Option<&'a Routes>,
    pub cache: Option<&'a mut Cache>,
}

/// What a sequence remembers of its tokens.
pub struct Cache {
    pub tokens: usize,
    pub layers: Vec<State>,
}

/// What one layer remembers of one sequence. It starts empty, and a layer fills what it needs.
#[derive(Clone, Default)]
pub struct State {
    pub kv_heads: Vec<KvHead>,
    /// An indexer's key for each position.
    pub index_keys: Vec<f32>,
    /// For each position, those that an indexer let it see.
    pub selected: Vec<Vec<u32>>,
    /// Attention's own, and its indexer's.
    pub summaries: [Summaries; 2],
    /// A convolution's last `taps - 1` inputs.
    pub recent: Vec<f32>,
    /// The matrices of a recurrence, one for each head.
    pub recurrent: Vec<f32>,
}

/// Rows that go through a block together.
pub struct Pass<'a> {
    pub rows: Range<usize>,
    pub spans: Vec<Span>,
    /// For each row.
    pub tokens: Vec<u32>,
    /// For each row.
    pub places: Vec<Place<'a>>,
    pub rounding: Rounding,
}

/// The part of a pass that belongs to one sequence.
pub struct Span {
    pub sequence: usize,
    /// Counted from the start of the pass.
    pub rows: Range<usize>,
    /// The first row's position in its sequence.
    pub position: usize,
}

/// Where a row is in its sequence.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub position: usize,
    /// Of the whole sequence so far.
    pub length: usize,
    pub mrope: Option<&'a Mrope>,
    pub routes: Option<&'a Routes>,
}

impl Cache {
    pub fn new(network: &Network) -> Self {
        Self { tokens: 0, layers: vec![State::default(); network.layers.len()] }
    }
}

impl<'a> Pass<'a> {
    /// Lays the sequences end to end, in passes of at most `height` rows.
    pub fn cut(sequences: &[Extension<'a>], height: usize, rounding: Rounding) -> Vec<Self> {
        let mut passes: Vec<Self> = Vec::new();
        for (sequence, Extension { tokens, images, routes, cache }) in sequences.iter().enumerate()
        {
            let past = cache.as_ref().map_or(0, |cache| cache.tokens);
            let mrope = images.and_then(|images| images.mrope.as_ref());
            for (position, &token) in (past..).zip(*tokens) {
                let row = passes.last().map_or(0, |pass| pass.rows.end);
                if row.is_multiple_of(height) {
                    let (spans, tokens, places) = Default::default();
                    passes.push(Self { rows: row..row, spans, tokens, places, rounding });
                }
                let place = Place { position, length: past + tokens.len(), mrope, routes: *routes };
                passes[row / height].push(sequence, token, place);
            }
        }
        passes
    }

    fn push(&mut self, sequence: usize, token: u32, place: Place<'a>) {
        let row = self.rows.len();
        match self.spans.last_mut() {
            Some(span) if span.sequence == sequence => span.rows.end += 1,
            _ => self.spans.push(Span { sequence, rows: row..row + 1, position: place.position }),
        }
        self.rows.end += 1;
        self.tokens.push(token);
        self.places.push(place);
    }
}

impl Span {
    /// The position of one of the pass's rows.
    pub fn position_of(&self, row: usize) -> usize {
        self.position + (row - self.rows.start)
    }

    /// Its rows of a pass's matrix.
    pub fn of<'m>(&self, matrix: &'m Matrix) -> &'m [f32] {
        &matrix.values[self.rows.start * matrix.width..self.rows.end * matrix.width]
    }
}

/// Each row that stands for an image, with its sequence's images and its own row in their features.
pub fn image_rows<'a>(sequences: &[Extension<'a>]) -> Vec<(usize, &'a Images, usize)> {
    let (mut rows, mut start) = (Vec::new(), 0);
    for &Extension { tokens, images, .. } in sequences {
        if let Some(images) = images {
            rows.extend(
                images.tokens.iter().enumerate().map(|(nth, token)| (start + token, images, nth)),
            );
        }
        start += tokens.len();
    }
    rows
}
