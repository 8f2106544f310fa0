// Attention in which each token has keys of its own, so that the rows of a product are heads: HEADS
// of those that share a key-value head. Keys are gathered KEYS at a time, into STAGES buffers.
//
// PARTS warps share each 16 heads. Each takes a part of the keys' width, and of the values'. Unless
// values are SEPARATE, they are the first VALUE_DIM columns of the keys.

constexpr int THREADS = HEADS / 16 * PARTS * 32;

// One block for each row, and each HEADS of its heads.
KERNEL(THREADS) attend_sparsely(PARAMETERS(AttendSparsely)) {
  typedef SharedTile<KEYS, KEY_DIM> KeyTile;
  typedef SharedTile<KEYS, SEPARATE ? VALUE_DIM : KEY_DIM> ValueTile;
  constexpr int STAGE = KeyTile::BYTES + SEPARATE * ValueTile::BYTES;
  constexpr int KEY_SQUARES = KEY_DIM / 16 / PARTS, VALUE_SQUARES = VALUE_DIM / 16 / PARTS;
  __shared__ float4 partial[KEYS / 8][THREADS];
  SharedTile<HEADS, KEY_DIM> queries{shared_address(dynamic_shared)};
  auto stage = [&](int step) { return queries.base + queries.BYTES + step % STAGES * STAGE; };
  await_previous_kernel();

  int group = p.heads / p.kv_heads, pieces = (group + HEADS - 1) / HEADS, kv_head = blockIdx.y / pieces;
  int first_head = kv_head * group + blockIdx.y % pieces * HEADS, heads = (kv_head + 1) * group - first_head;
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32, down = warp / PARTS, part = warp % PARTS;
  int own_head = threadIdx.x / (THREADS / HEADS), own_key = threadIdx.x / (THREADS / KEYS);
  const bf16* query = p.q.at(blockIdx.x, (first_head + min(own_head, heads - 1)) * KEY_DIM);
  queries.fetch_row<THREADS / HEADS>(own_head, query, p.q.low, own_head < heads);

  Entries entries(p, blockIdx.x, kv_head);
  int next_row = entries.row(own_key);
  auto fetch = [&](int step) {
    int entry = step * KEYS + own_key;
    if (step * KEYS < entries.count) {
      const Operands& from = entry < entries.recent ? p.recent : p.keys;
      bool exists = entry < entries.count;
      KeyTile{stage(step)}.fetch_row<THREADS / KEYS>(own_key, from.at(next_row, kv_head * KEY_DIM), from.low, exists);
      if (SEPARATE) {
        const bf16* value = p.values.at(next_row, kv_head * VALUE_DIM);
        ValueTile{stage(step) + KeyTile::BYTES}.fetch_row<THREADS / KEYS>(own_key, value, p.values.low, exists);
      }
    }
    commit_fetches();
    next_row = entries.row(entry + KEYS);
  };
  UNROLL for (int step = 0; step < STAGES - 1; step++) fetch(step);

  Softmax softmax;
  UNROLL for (int half = 0; half < 2; half++) {
    if (p.sinks) softmax.add_sink(half, p.sinks[first_head + min(16 * down + lane / 4 + 8 * half, heads - 1)]);
  }
  float output[8 * VALUE_SQUARES] = {};
  for (int step = 0; step * KEYS < entries.count; step++) {
    await_fetches<(STAGES > 1 ? STAGES - 2 : 0)>();
    fetch(step + STAGES - 1);
    if (STAGES == 1) await_fetches<0>();

    KeyTile keys{stage(step)};
    float scores[KEYS / 2] = {};
    UNROLL for (int d = 0; d < KEY_SQUARES; d++) {
      Fragment a, b;
      queries.left(a, down, d * PARTS + part);
      UNROLL for (int key = 0; key < KEYS / 16; key++) {
        keys.right_transposed(b, key, d * PARTS + part);
        multiply(scores + 8 * key, a, b);
      }
    }
    UNROLL for (int i = 0; i < KEYS / 8; i++) {
      partial[i][threadIdx.x] = make_float4(scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]);
    }
    asm volatile("bar.sync %0, %1;" :: "r"(1 + down), "n"(32 * PARTS) : "memory");
    UNROLL for (int i = 0; i < KEYS / 8; i++) {
      float4 sum = {};
      UNROLL for (int other = 0; other < PARTS; other++) {
        float4 x = partial[i][(down * PARTS + other) * 32 + lane];
        sum = make_float4(sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w);
      }
      scores[4 * i] = sum.x, scores[4 * i + 1] = sum.y, scores[4 * i + 2] = sum.z, scores[4 * i + 3] = sum.w;
    }

    keep_first(scores, entries.count - step * KEYS);
    softmax.weigh(scores, p.scale);
    if (__any_sync(WARP, softmax.decay[0] != 1 || softmax.decay[1] != 1)) softmax.rescale(output);
    Fragment weights[KEYS / 16];
    UNROLL for (int key = 0; key < KEYS / 16; key++) as_operand(weights[key], scores + 8 * key);
    ValueTile values{stage(step) + SEPARATE * KeyTile::BYTES};
    UNROLL for (int d = 0; d < VALUE_SQUARES; d++) add_values(output + 8 * d, weights, values, part * VALUE_SQUARES + d);
  }

  int column = part * 16 * VALUE_SQUARES;
  Operands out = {p.out.at(blockIdx.x, (first_head + 16 * down) * p.out_dim + column), p.out_dim, p.out.low};
  softmax.finish(output, out, heads - 16 * down, p.out_dim - column);
}
