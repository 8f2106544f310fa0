// Causal attention on the tensor cores of sm_80 and later, without a score matrix in memory.
// In a TOWER it is not causal: each query sees all the keys that its tile's last one does.

#if !HOPPER_ATTENTION

// Sized so that the three tiles fit the 99 KiB that the smallest chips give a block.
constexpr int QUERIES = 64;
constexpr int KEYS = PADDED_DIM <= 128 ? 64 : 32 / PLANES;

// One block per tile and head.
KERNEL(TILE_THREADS) attention(
    bf16* out, const bf16* q, const bf16* k, const bf16* v, const Tile* tiles,
    int heads, int kv_heads, int window, float scale) {
  SharedTile<QUERIES, PADDED_DIM> queries{shared_address(dynamic_shared)};
  SharedTile<KEYS, PADDED_DIM> keys{queries.base + queries.BYTES}, values{keys.base + keys.BYTES};
  await_previous_kernel();

  Tile tile = tiles[blockIdx.x / heads];
  int head = blockIdx.x % heads, first_row = threadIdx.x / 32 * 16;
  int q_width = heads * PADDED_DIM, kv_width = kv_heads * PADDED_DIM;
  auto fetch = [&](const SharedTile<KEYS, PADDED_DIM>& to, const bf16* from, int block) {
    size_t row = tile.key_row + block * KEYS;
    from += row * PLANES * kv_width + head / (heads / kv_heads) * PADDED_DIM;
    to.fetch(from, kv_width, tile.position + tile.rows - block * KEYS);
    commit_fetches();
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
      Fragment a, b;
      queries.left(a, first_row / 16, d);
      UNROLL for (int key = 0; key < KEYS / 16; key++) {
        keys.right_transposed(b, key, d);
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
    Fragment weights[KEYS / 16];
    UNROLL for (int key = 0; key < KEYS / 16; key++) as_operand(weights[key], scores + 8 * key);

    await_fetches<0>();
    if (block < blocks.last) fetch(keys, k, block + 1);
    UNROLL for (int d = 0; d < PADDED_DIM / 16; d++) {
      // Tensor cores truncate as they accumulate. Over thousands of keys that would show under
      // EXACT, so there each block is summed apart.
      float apart[8] = {};
      UNROLL for (int key = 0; key < KEYS / 16; key++) {
        Fragment b;
        values.right(b, key, d);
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
