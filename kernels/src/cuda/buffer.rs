//! Activations: where a stage's buffers lie, and what kernels are told of them.
//!
//! A stage is laid out before any batch is known. So a buffer is a place in a region whose size is
//! given in rows, and a [`Frame`] turns it into an address.

use super::arena::Arena;
use super::blob::{ALIGNMENT, Vector};
use super::driver::Address;
use super::mirror::{Array, mirrored};
use super::pass::{Chunk, Place};
use crate::{Result, Rounding, Routes};

/// Regions have room for a multiple of this many rows, which keeps every buffer aligned.
pub const ROW_MULTIPLE: usize = 16;

/// How long a buffer lasts, and what it has a row for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Region {
    /// The residual stream.
    Hidden,
    /// One run of a stage.
    Scratch,
    /// All stages of a block. If those are several, it has a row for each of the residual stream's.
    Kept,
    /// All chunks of a stage, with a row for each key.
    Cache,
    /// What one chunk hands to the next. It has no rows.
    Carried,
    /// From a layer to the later ones that draw on it, with a row for each of the batch's.
    Shared,
}

pub const REGIONS: usize = 6;

/// Bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Size {
    pub fixed: usize,
    pub per_row: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    region: Region,
    /// What lies before it in its region.
    after: Size,
    pub row_bytes: usize,
}

impl Buffer {
    /// The same memory, in rows of another size.
    pub fn with_row_bytes(self, row_bytes: usize) -> Self {
        Self { row_bytes, ..self }
    }
}

impl Size {
    pub fn bytes(self, rows: usize) -> usize {
        self.fixed + self.per_row * rows.next_multiple_of(ROW_MULTIPLE)
    }

    /// How many rows `bytes` hold.
    pub fn rows_in(self, bytes: usize) -> usize {
        bytes.saturating_sub(self.fixed) / self.per_row.max(1) / ROW_MULTIPLE * ROW_MULTIPLE
    }

    pub fn max(self, other: Self) -> Self {
        Self { fixed: self.fixed.max(other.fixed), per_row: self.per_row.max(other.per_row) }
    }

    /// Adds a buffer, with room for `front` bytes before its first row and for `back` after its last.
    pub fn push(&mut self, region: Region, row_bytes: usize, [front, back]: [usize; 2]) -> Buffer {
        self.fixed += front.next_multiple_of(ALIGNMENT);
        let after = *self;
        self.fixed += back.next_multiple_of(ALIGNMENT);
        self.per_row += row_bytes.next_multiple_of(ALIGNMENT / ROW_MULTIPLE);
        Buffer { region, after, row_bytes }
    }
}

/// A region during one run of a stage.
#[derive(Clone, Copy, Default)]
pub struct Area {
    pub start: Address,
    rows: usize,
    /// The row with which this run starts.
    first_row: usize,
}

impl Area {
    pub fn take(arena: &mut Arena, size: Size, rows: usize) -> Result<Self> {
        Ok(Self { start: arena.take(size.bytes(rows))?, rows, first_row: 0 })
    }

    pub fn at_row(self, first_row: usize) -> Self {
        Self { first_row, ..self }
    }
}

/// One run of a stage, over some rows.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub rows: usize,
    pub tokens: &'a [u32],
    /// For each row, its sequence's routes and its position. Empty if no sequence has any.
    pub routes: &'a [(Option<&'a Routes>, usize)],
    pub rounding: Rounding,
    pub places: Array<Place>,
    /// For each of RoPE's pairs, the axis that it follows. Null in text.
    pub axes: Address,
    /// In a stage that mixes tokens, the rows are this chunk's.
    pub chunk: &'a Chunk,
    /// Where the stage's blob is.
    pub base: Address,
    pub areas: [Area; REGIONS],
    /// What is left over, for work that gains from more room.
    pub spare: Arena,
}

impl Frame<'_> {
    /// Where a buffer's row for the first of these rows is.
    pub fn at(&self, buffer: Buffer) -> Address {
        let first_row = self.areas[buffer.region as usize].first_row;
        self.start(buffer) + (first_row * buffer.row_bytes) as Address
    }

    /// Where all of it starts.
    pub fn start(&self, buffer: Buffer) -> Address {
        let Area { start, rows, .. } = self.areas[buffer.region as usize];
        start + buffer.after.bytes(rows) as Address
    }

    /// Null if there is none.
    pub fn vector(&self, vector: impl Into<Option<Vector>>) -> Address {
        vector.into().map_or(0, |vector| vector.at(self.base))
    }

    pub fn operands(&self, of: OperandBuffer) -> Operands {
        of.starting_at(self.at(of.buffer))
    }

    /// From the first row of a cache on.
    pub fn all_operands(&self, of: OperandBuffer) -> Operands {
        of.starting_at(self.start(of.buffer))
    }

    pub fn products(&self, of: ProductBuffer) -> Products {
        let (size, bias) = (of.buffer.row_bytes / of.pitch, of.bias.map(|it| it.skip(of.column)));
        let values = self.at(of.buffer) + (of.column * size) as Address;
        Products { values, bias: self.vector(bias), pitch: of.pitch as u32 }
    }
}

/// Rows of fp32.
#[derive(Clone, Copy)]
pub struct WideBuffer {
    pub buffer: Buffer,
    pub width: usize,
}

/// Some columns of rows that go into products.
#[derive(Clone, Copy)]
pub struct OperandBuffer {
    pub buffer: Buffer,
    /// Of a whole plane.
    pub width: usize,
    pub column: usize,
    /// Whether the second plane is used.
    pub split: bool,
}

impl OperandBuffer {
    pub fn skip(self, columns: usize) -> Self {
        Self { column: self.column + columns, ..self }
    }

    fn starting_at(self, values: Address) -> Operands {
        let (pitch, low) = (self.buffer.row_bytes / 2, if self.split { self.width } else { 0 });
        Operands { values, pitch: pitch as u32, low: low as u32 }.skip(0, self.column)
    }
}

/// Some columns of rows that came out of a product, with the bias that they still lack.
#[derive(Clone, Copy)]
pub struct ProductBuffer {
    pub buffer: Buffer,
    pub pitch: usize,
    pub column: usize,
    pub width: usize,
    /// For all columns.
    pub bias: Option<Vector>,
}

mirrored! {
    #[derive(Default)]
    pub struct Operands {
        pub values: Address,
        pub pitch: u32,
        pub low: u32,
    }

    #[derive(Default)]
    pub struct Products {
        pub values: Address,
        pub bias: Address,
        pub pitch: u32,
    }

    pub struct PairedRows {
        pub values: Address,
        pub bias: Address,
        pub pitch: u32,
    }
}

impl Operands {
    /// Rows of `planes` planes of `width`.
    pub fn new(values: Address, width: usize, planes: usize) -> Self {
        Self { values, pitch: (planes * width) as u32, low: ((planes - 1) * width) as u32 }
    }

    pub fn skip(self, rows: usize, columns: usize) -> Self {
        Self { values: self.values + 2 * (rows * self.pitch as usize + columns) as Address, ..self }
    }
}
