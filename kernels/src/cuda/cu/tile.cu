// Products of 16 × 16 squares of operands. Under EXACT each is three: high·high, high·low and low·high.
//
// A warp holds a square of sums in eight floats for each thread. Element i lies in row
// `lane / 4 + 8 * (i / 2 % 2)` and column `i / 4 * 8 + lane % 4 * 2 + i % 2`.

// The threads that copy a tile.
constexpr int TILE_THREADS = 128;

// A thread's part of a square of operands.
typedef u32 Fragment[PLANES][4];

// Rows of operands in shared memory.
template <int ROWS, int WIDTH> struct SharedTile {
  static constexpr int CHUNKS = WIDTH / 8, BYTES = PLANES * ROWS * WIDTH * 2;
  u32 base;

  // Starts a copy of consecutive rows. Those from `rows` on become zeros.
  DEVICE void fetch(const Operands& from, long long first_row, int column, int rows) const {
    constexpr int ACROSS = CHUNKS % 16 == 0 ? 16 : CHUNKS % 8 == 0 ? 8 : 4;
    UNROLL for (int first = 0; first < ROWS; first += TILE_THREADS / ACROSS) {
      int row = first + threadIdx.x / ACROSS;
      fetch_row<ACROSS>(row, from.at(first_row + min(row, rows - 1), column), from.low, row < rows);
    }
  }

  // Starts a copy of one row, or of zeros in its place, which ACROSS neighbouring threads share.
  template <int ACROSS> DEVICE void fetch_row(int row, const bf16* from, int low, bool exists) const {
    UNROLL for (int first = 0; first < CHUNKS; first += ACROSS) {
      int chunk = first + threadIdx.x % ACROSS;
      if (CHUNKS % ACROSS != 0 && chunk >= CHUNKS) break;
      UNROLL for (int plane = 0; plane < PLANES; plane++) {
        fetch_chunk(address(plane, row, chunk), from + plane * low + chunk * 8, exists);
      }
    }
  }

  // The square that is `down` and `across` squares from the corner, as either factor of a product.
  DEVICE void left(Fragment& to, int down, int across) const { square<false, false>(to, down, across); }
  DEVICE void right(Fragment& to, int down, int across) const { square<true, false>(to, down, across); }
  DEVICE void left_transposed(Fragment& to, int down, int across) const { square<true, true>(to, down, across); }
  DEVICE void right_transposed(Fragment& to, int down, int across) const { square<false, true>(to, down, across); }

 private:
  DEVICE u32 address(int plane, int row, int chunk) const {
    return base + plane * (BYTES / PLANES) + swizzled<CHUNKS>(row, chunk);
  }

  // Loads the four quarters, each maybe TRANSPOSED, column by column or BY_ROW.
  template <bool TRANSPOSED, bool BY_ROW> DEVICE void square(Fragment& to, int down, int across) const {
    int lane = threadIdx.x % 32;
    int row = 16 * down + (BY_ROW ? lane % 8 + lane / 16 * 8 : lane % 16);
    int chunk = 2 * across + (BY_ROW ? lane / 8 % 2 : lane / 16);
    UNROLL for (int plane = 0; plane < PLANES; plane++) {
      load_fragments<TRANSPOSED>(to[plane], address(plane, row, chunk));
    }
  }
};

// Rounds a square of sums, to be the left factor of the next product.
DEVICE void as_operand(Fragment& to, const float* sums) {
  UNROLL for (int i = 0; i < 4; i++) {
    float first = sums[2 * i], second = sums[2 * i + 1];
    UNROLL for (int plane = 0; plane < PLANES; plane++) to[plane][i] = take_plane(first, second);
  }
}

DEVICE void multiply(float* sums, const Fragment& left, const Fragment& right) {
  UNROLL for (int term = 2 * PLANES - 2; term >= 0; term--) {
    mma(sums, left[term / 2], right[term % 2]);
    mma(sums + 4, left[term / 2], right[term % 2] + 2);
  }
}

// Adds `weights · values` to a square of outputs. Tensor cores truncate as they accumulate. Over
// thousands of keys that would show under EXACT, so there each block of keys is summed apart.
template <int SQUARES, typename Values>
DEVICE void add_values(float* output, const Fragment (&weights)[SQUARES], const Values& values, int across) {
  float apart[8] = {};
  UNROLL for (int key = 0; key < SQUARES; key++) {
    Fragment b;
    values.right(b, key, across);
    multiply(EXACT ? apart : output, weights[key], b);
  }
  if (EXACT) {
    UNROLL for (int i = 0; i < 8; i++) output[i] += apart[i];
  }
}
