// Causal attention on the tensor cores of sm_80 and later, without a score matrix in memory.
// Under EXACT each product is three: high·high, high·low and low·high.
// In a TOWER it is not causal: each query sees all the keys that its tile's last one does.

#if !HOPPER_ATTENTION

// Sized so that the three tiles fit the 99 KiB that the smallest chips give a block.
constexpr int QUERIES = 64;
constexpr int KEYS = PADDED_DIM <= 128 ? 64 : 32 / PLANES;
constexpr int ATTENTION_THREADS = 128;
constexpr int CHUNKS = PADDED_DIM / 8;

// Rows of one head in shared memory.
template <int ROWS> struct SharedTile {
  static constexpr int BYTES = PLANES * ROWS * CHUNKS * 16;
  u32 base;

  DEVICE u32 address(int plane, int row, int chunk) const {
    return base + plane * (BYTES / PLANES) + swizzled<CHUNKS>(row, chunk);
  }

  // Starts a copy. Rows from `rows` on become zeros.
  DEVICE void fetch(const bf16* from, int width, int rows) const {
    int chunk = threadIdx.x % CHUNKS;
    UNROLL for (int first = 0; first < ROWS; first += ATTENTION_THREADS / CHUNKS) {
      int row = first + threadIdx.x / CHUNKS;
      UNROLL for (int plane = 0; plane < PLANES; plane++) {
        const bf16* source = from + (min(row, rows - 1) * PLANES + plane) * width + chunk * 8;
        fetch_chunk(address(plane, row, chunk), source, row < rows);
      }
    }
    commit_fetches();
  }

  template <bool TRANSPOSED> DEVICE void fragments(u32 (&to)[PLANES][4], int row, int chunk) const {
    UNROLL for (int plane = 0; plane < PLANES; plane++) {
      load_fragments<TRANSPOSED>(to[plane], address(plane, row, chunk));
    }
  }
};

// Adds a 16 × 16 × 16 product to eight accumulators.
DEVICE void multiply(float* sum, const u32 (&a)[PLANES][4], const u32 (&b)[PLANES][4]) {
  UNROLL for (int term = 2 * PLANES - 2; term >= 0; term--) {
    mma(sum, a[term / 2], b[term % 2]);
    mma(sum + 4, a[term / 2], b[term % 2] + 2);
  }
}

// One block per tile and head.
KERNEL(ATTENTION_THREADS) attention(
    bf16* out, const bf16* q, const bf16* k, const bf16* v, const Tile* tiles,
    int heads, int kv_heads, int window, float scale) {
  SharedTile<QUERIES> queries{shared_address(dynamic_shared)};
  SharedTile<KEYS> keys{queries.base + queries.BYTES}, values{keys.base + keys.BYTES};
  await_previous_kernel();

  Tile tile = tiles[blockIdx.x / heads];
  int head = blockIdx.x % heads, lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * 16;
  int q_width = heads * PADDED_DIM, kv_width = kv_heads * PADDED_DIM;
  auto fetch = [&](const SharedTile<KEYS>& to, const bf16* from, int block) {
    size_t row = tile.key_row + block * KEYS;
    from += row * PLANES * kv_width + head / (heads / kv_heads) * PADDED_DIM;
    to.fetch(from, kv_width, tile.position + tile.rows - block * KEYS);
  };
  KeyBlocks<KEYS> blocks(tile, window);
  queries.fetch(q + (size_t)tile.row * PLANES * q_width + head * PADDED_DIM, q_width, tile.rows);
  fetch(keys, k, blocks.first);

  Softmax softmax;
  float output[PADDED_DIM / 2] = {};
  for (int block = blocks.first; block <= blocks.last; block++) {
    await_fetches<0>();
    fetch(values, v, block);
    float scores[KEYS / 2] = {};
    UNROLL for (int d = 0; d < PADDED_DIM / 16; d++) {
      u32 a[PLANES][4], b[PLANES][4];
      queries.fragments<false>(a, first_row + lane % 16, 2 * d + lane / 16);
      UNROLL for (int key = 0; key < KEYS / 16; key++) {
        keys.fragments<false>(b, 16 * key + lane % 8 + lane / 16 * 8, 2 * d + lane / 8 % 2);
        multiply(scores + 8 * key, a, b);
      }
    }
#if TOWER
    keep_first(scores, tile.position + tile.rows - block * KEYS);
#else
    mask(scores, tile.position + first_row, block * KEYS, window);
#endif
    softmax.weigh(scores, scale);
    softmax.rescale(output);
    u32 weights[KEYS / 16][PLANES][4];
    UNROLL for (int i = 0; i < KEYS / 4; i++) {
      UNROLL for (int plane = 0; plane < PLANES; plane++) {
        weights[i / 4][plane][i % 4] = take_plane(scores[2 * i], scores[2 * i + 1]);
      }
    }

    await_fetches<0>();
    if (block < blocks.last) fetch(keys, k, block + 1);
    UNROLL for (int d = 0; d < PADDED_DIM / 16; d++) {
      // Tensor cores truncate as they accumulate. Over thousands of keys that would show under
      // EXACT, so there each block is summed apart.
      float apart[8] = {};
      UNROLL for (int key = 0; key < KEYS / 16; key++) {
        u32 b[PLANES][4];
        values.fragments<true>(b, 16 * key + lane % 16, 2 * d + lane / 16);
        multiply(EXACT ? apart : output + 8 * d, weights[key], b);
      }
      if (EXACT) {
        UNROLL for (int i = 0; i < 8; i++) output[8 * d + i] += apart[i];
      }
    }
  }
  softmax.finish(output, out, tile, first_row, head, heads);
}

#endif
