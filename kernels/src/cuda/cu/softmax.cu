// What the attention kernels share: their job, and the online softmax.
//
// A warp owns 16 queries. Scores and outputs stay in the layout of sums that tile.cu describes.

// Attention to consecutive keys. Heads are KEY_DIM wide in `q` and `k`, and VALUE_DIM in `v`.
struct DenseJob {
  Operands out, q, k, v;
  const Tile* tiles;
  const float* sinks;  // or null
  int tile_count, heads, kv_heads, out_dim;
  int first_key;  // The row of the cache with which `k` and `v` start.
  int window;
  float scale;  // with log2(e)
};

// The blocks of SIZE keys that some query of a tile can see.
template <int SIZE> struct KeyBlocks {
  int first, last;

  DEVICE KeyBlocks(const Tile& tile, int window)
      : first(max(0, tile.position - window + 1) / SIZE), last((tile.position + tile.rows - 1) / SIZE) {}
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
    if (back >= (u32)window) scores[i] = MINUS_INFINITY;
  }
}

// Hides all but a block's first `keys` keys.
template <int N> DEVICE void keep_first(float (&scores)[N], int keys) {
  UNROLL for (int i = 0; i < N; i++) {
    if (i / 4 * 8 + (int)(threadIdx.x % 4 * 2) + i % 2 >= keys) scores[i] = MINUS_INFINITY;
  }
}

// The running state of a thread's two rows, in base 2.
struct Softmax {
  // Finite, so that a block in which a row sees nothing gives weights of 0 and not NaN.
  float peak[2] = {-1e30f, -1e30f};
  float sum[2] = {0, 0};
  // What earlier outputs must be multiplied by, after the last `weigh`.
  float decay[2];

  // Starts a row with a score that has no value behind it. Four lanes share each row's sum.
  DEVICE void add_sink(int row, float sink) {
    peak[row] = at_least(sink * 1.4426950408889634f, -1e30f);
    sum[row] = 0.25f;
  }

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

  // Writes the corner of the warp's outputs that is `rows` × `columns`.
  template <int N> DEVICE void finish(float (&output)[N], const Operands& out, int rows, int columns) const {
    int lane = threadIdx.x % 32;
    bool odd = lane % 2;
    UNROLL for (int half = 0; half < 2; half++) {
      int row = lane / 4 + 8 * half;
      float factor = 1 / sum_across<4>(sum[half]);
      UNROLL for (int i = 2 * half; i < N; i += 8) {
        float x[4] = {output[i] * factor, output[i + 1] * factor, output[i + 4] * factor, output[i + 5] * factor};
        int column = i / 8 * 16 + odd * 8 + lane % 4 / 2 * 4;
        UNROLL for (int plane = 0; plane < PLANES; plane++) {
          u32 left = take_plane(x[0], x[1]), right = take_plane(x[2], x[3]);
          uint2 four = trade_pairs(left, right);
          if (row < rows && column < columns) *(uint2*)(out.at(row, column) + plane * out.low) = four;
        }
      }
    }
  }
};

// A block's work in a dense job: a tile of one head's queries, and WIDTH columns of its values. A
// head with more has its scores computed again for each such slice.
template <int WIDTH, int SLICES> struct DenseItem {
  Tile tile;
  int head, kv_head, column;

  DEVICE DenseItem(const DenseJob& job, int index)
      : tile(job.tiles[index / SLICES / job.heads]),
        head(index / SLICES % job.heads),
        kv_head(head / (job.heads / job.kv_heads)),
        column(index % SLICES * WIDTH) {}

  DEVICE Softmax start(const DenseJob& job) const {
    Softmax softmax;
    if (job.sinks) {
      UNROLL for (int row = 0; row < 2; row++) softmax.add_sink(row, job.sinks[head]);
    }
    return softmax;
  }

  // `first` is the warp's first row within the tile.
  DEVICE void finish(const DenseJob& job, const Softmax& softmax, float (&output)[WIDTH / 2], int first) const {
    Operands out = {job.out.at(tile.row + first, head * job.out_dim + column), job.out.pitch, job.out.low};
    softmax.finish(output, out, tile.rows - first, job.out_dim - column);
  }
};
