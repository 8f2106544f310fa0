//! Where a matrix's elements lie, and which of its rows a view has.

use super::Dtype;

/// The order of a matrix's elements in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Row after row.
    RowMajor,
    /// Column after column.
    ColumnMajor,
    /// Each 32-bit word holds neighbours in a row, and the words lie column after column, as
    /// GPTQ's weights do.
    WordsAlongRows,
    /// Each word holds neighbours in a column, and the words lie row after row, as the zero points
    /// of compressed-tensors do.
    WordsAlongColumns,
    /// Column after column, with the even rows of each eight before the odd ones.
    Awq,
    /// One element stands for all.
    Repeated,
}

impl Layout {
    /// How many elements are stored for a matrix of this size, padding included.
    pub(super) fn elements(self, dtype: Dtype, [height, width]: [usize; 2]) -> Option<usize> {
        let word = per_word(dtype);
        match self {
            Self::RowMajor | Self::ColumnMajor => height.checked_mul(width),
            Self::WordsAlongRows => height.checked_mul(width.checked_next_multiple_of(word)?),
            Self::WordsAlongColumns => height.checked_next_multiple_of(word)?.checked_mul(width),
            Self::Awq => height.checked_mul(width).filter(|_| height.is_multiple_of(8)),
            Self::Repeated => height.checked_mul(width).map(|_| 1),
        }
    }

    /// Fills `out` with a row's elements from `column` on.
    pub(super) fn read(
        self,
        dtype: Dtype,
        bytes: &[u8],
        [height, width]: [usize; 2],
        [row, column]: [usize; 2],
        out: &mut [f32],
    ) {
        let (word, columns) = (per_word(dtype), column..column + out.len());
        let (first, step) = match self {
            Self::RowMajor => {
                return dtype.widen(bytes, columns.map(|column| row * width + column), out);
            }
            Self::WordsAlongRows => {
                let (shift, mask) = (word.trailing_zeros(), word - 1);
                let index =
                    |column: usize| ((column >> shift) * height + row) * word + (column & mask);
                return dtype.widen(bytes, columns.map(index), out);
            }
            Self::ColumnMajor => (row, height),
            Self::WordsAlongColumns => (row / word * word * width + row % word, word),
            Self::Awq => (row / 8 * 8 + row % 2 * 4 + row % 8 / 2, height),
            Self::Repeated => (0, 0),
        };
        dtype.widen(bytes, columns.map(|column| first + column * step), out);
    }
}

fn per_word(dtype: Dtype) -> usize {
    (32 / dtype.bits()).max(1)
}

/// The rows of a view: from `first` on, `run` of every `period`, less the first `skipped` of those.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rows {
    pub first: usize,
    pub run: usize,
    pub period: usize,
    pub skipped: usize,
}

impl Rows {
    pub(super) const ALL: Self = Self { first: 0, run: 1, period: 1, skipped: 0 };

    /// The stored row behind one of the view's.
    #[inline]
    pub fn stored(self, row: usize) -> usize {
        let row = row + self.skipped;
        if self.are_adjacent() {
            self.first + row
        } else {
            self.first + row / self.run * self.period + row % self.run
        }
    }

    #[inline]
    pub(super) fn are_adjacent(self) -> bool {
        self.run == self.period
    }
}
