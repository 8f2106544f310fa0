// What both attention kernels share: the unit of work, and the online softmax.
//
// A warp owns 16 queries. Scores and outputs stay in the layout of sums that tile.cu describes.

// Consecutive queries of one sequence. Mirrors `Tile` in tiles.rs.
struct __align__(16) Tile {
  int row;       // of the first query, in the chunk
  int rows;
  int position;  // of the first query, in its sequence
  int key_row;   // of the sequence's first key, in the batch
};

// The blocks of KEYS keys that some query of a tile can see.
template <int KEYS> struct KeyBlocks {
  int first, last;

  DEVICE KeyBlocks(const Tile& tile, int window)
      : first(max(0, tile.position - window + 1) / KEYS), last((tile.position + tile.rows - 1) / KEYS) {}
};

DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Hides keys that lie after a query or outside its window. `position` is the warp's first query's.
template <int N> DEVICE void mask(float (&scores)[N], int position, int first_key, int window) {
  int distance = position - first_key;
  if (distance >= 2 * N - 1 && distance + 15 < window) return;
  distance += (int)(threadIdx.x % 32 / 4) - (int)(threadIdx.x % 4 * 2);
  UNROLL for (int i = 0; i < N; i++) {
    u32 back = distance + 8 * (i / 2 % 2) - (i / 4 * 8 + i % 2);
    if (back >= (u32)window) scores[i] = __uint_as_float(0xff800000u);
  }
}

// Hides all but a block's first `keys` keys.
template <int N> DEVICE void keep_first(float (&scores)[N], int keys) {
  UNROLL for (int i = 0; i < N; i++) {
    if (i / 4 * 8 + (int)(threadIdx.x % 4 * 2) + i % 2 >= keys) scores[i] = __uint_as_float(0xff800000u);
  }
}

// The running state of a thread's two rows, in base 2.
struct Softmax {
  // Finite, so that a block in which a row sees nothing gives weights of 0 and not NaN.
  float peak[2] = {-1e30f, -1e30f};
  float sum[2] = {0, 0};
  // What earlier outputs must be multiplied by, after the last `weigh`.
  float decay[2];

  // Turns scores into weights, in place. `scale` includes log2(e).
  template <int N> DEVICE void weigh(float (&scores)[N], float scale) {
    UNROLL for (int row = 0; row < 2; row++) {
      float top = fmaxf(scores[2 * row], scores[2 * row + 1]);
      UNROLL for (int i = 4 + 2 * row; i < N; i += 4) top = fmaxf(top, fmaxf(scores[i], scores[i + 1]));
      top = fmaxf(peak[row], max_across<4>(top) * scale);
      decay[row] = power_of_two(peak[row] - top);
      peak[row] = top;
      sum[row] *= decay[row];
    }
    UNROLL for (int i = 0; i < N; i++) {
      scores[i] = power_of_two(fmaf(scores[i], scale, -peak[i / 2 % 2]));
      sum[i / 2 % 2] += scores[i];
    }
  }

  template <int N> DEVICE void rescale(float (&output)[N]) const {
    UNROLL for (int i = 0; i < N; i++) output[i] *= decay[i / 2 % 2];
  }

  // Writes the warp's rows, which start at `first` within the tile, as operands for o_proj.
  template <int N>
  DEVICE void finish(float (&output)[N], bf16* out, const Tile& tile, int first, int head, int heads) const {
    int lane = threadIdx.x % 32, width = heads * HEAD_DIM;
    bool odd = lane % 2;
    UNROLL for (int half = 0; half < 2; half++) {
      int row = first + lane / 4 + 8 * half;
      float factor = 1 / sum_across<4>(sum[half]);
      bf16* to = out + (size_t)(tile.row + row) * PLANES * width + head * HEAD_DIM;
      UNROLL for (int i = 2 * half; i < N; i += 8) {
        float x[4] = {output[i] * factor, output[i + 1] * factor, output[i + 4] * factor, output[i + 5] * factor};
        int column = i / 8 * 16 + odd * 8 + lane % 4 / 2 * 4;
        UNROLL for (int plane = 0; plane < PLANES; plane++) {
          u32 left = take_plane(x[0], x[1]), right = take_plane(x[2], x[3]);
          uint2 four = trade_pairs(left, right);
          if (row < tile.rows && column < HEAD_DIM) *(uint2*)(to + plane * width + column) = four;
        }
      }
    }
  }
};
