// Attention on the tensor cores of sm_80 and later, without a score matrix in memory. Unless it is
// CAUSAL, each query sees all the keys that its tile's last one does.
//
// A block takes KEYS keys at a time. Heads too wide for shared memory pass it SLAB columns at a time.

constexpr int QUERIES = 64, SLABS = KEY_DIM / SLAB;

struct Attend {
  DenseJob job;
};

KERNEL(TILE_THREADS) attend(PARAMETERS(Attend)) {
  SharedTile<QUERIES, SLAB> queries{shared_address(dynamic_shared)};
  SharedTile<KEYS, SLAB> keys{queries.base + queries.BYTES};
  SharedTile<KEYS, SLICE> values{keys.base + keys.BYTES};
  await_previous_kernel();

  const DenseJob& job = p.job;
  DenseItem<SLICE, VALUE_DIM / SLICE> item(job, blockIdx.x);
  const Tile& tile = item.tile;
  int first_row = threadIdx.x / 32 * 16, end = tile.position + tile.rows;
  auto fetch = [&](auto& to, const Operands& from, int column, int block) {
    to.fetch(from, tile.key_row - job.first_key + block * KEYS, column, end - block * KEYS);
    commit_fetches();
  };
  auto fetch_slab = [&](int slab, int block) {
    queries.fetch(job.q, tile.row, item.head * KEY_DIM + slab * SLAB, tile.rows);
    fetch(keys, job.k, item.kv_head * KEY_DIM + slab * SLAB, block);
  };
  KeyBlocks<KEYS> blocks(tile, job.window);
  fetch_slab(0, blocks.first);

  Softmax softmax = item.start(job);
  float output[SLICE / 2] = {};
  for (int block = blocks.first; block <= blocks.last; block++) {
    float scores[KEYS / 2] = {};
    for (int slab = 0; slab < SLABS; slab++) {
      if (slab > 0) {
        __syncthreads();
        fetch_slab(slab, block);
      }
      await_fetches<0>();
      if (slab == 0) fetch(values, job.v, item.kv_head * VALUE_DIM + item.column, block);
      UNROLL for (int d = 0; d < SLAB / 16; d++) {
        Fragment a, b;
        queries.left(a, first_row / 16, d);
        UNROLL for (int key = 0; key < KEYS / 16; key++) {
          keys.right_transposed(b, key, d);
          multiply(scores + 8 * key, a, b);
        }
      }
    }
    if (CAUSAL) {
      mask(scores, tile.position + first_row, block * KEYS, job.window);
    } else {
      keep_first(scores, end - block * KEYS);
    }
    softmax.weigh(scores, job.scale);
    softmax.rescale(output);
    Fragment weights[KEYS / 16];
    UNROLL for (int key = 0; key < KEYS / 16; key++) as_operand(weights[key], scores + 8 * key);

    await_fetches<0>();
    if (block < blocks.last && SLABS > 1) fetch_slab(0, block + 1);
    if (block < blocks.last && SLABS == 1) fetch(keys, job.k, item.kv_head * KEY_DIM, block + 1);
    UNROLL for (int d = 0; d < SLICE / 16; d++) add_values(output + 8 * d, weights, values, d);
  }
  item.finish(job, softmax, output, first_row);
}
