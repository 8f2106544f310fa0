// attention.cu's twin for sm_90a, for bf16 heads of 128, on the plan of FlashAttention-3.
//
// Each multiprocessor runs one block, which works through its share of the tiles. One thread feeds
// shared memory. Two warpgroups take 64 queries each, and take turns at the tensor cores, so that
// one's softmax runs under the other's products.

#if HOPPER_ATTENTION

constexpr int QUERIES = 128, KEYS = 128;
constexpr int BOX_BYTES = 128 * 128, SLOT_BYTES = 2 * BOX_BYTES;
constexpr int CONSUMER_WARPS = 8;

// A queue of 128 × 128 tiles in shared memory. Both sides count the tiles that have passed.
template <int SLOTS> struct Queue {
  Barrier full[SLOTS], empty[SLOTS];

  DEVICE void init() {
    for (int slot = 0; slot < SLOTS; slot++) {
      full[slot].init(1);
      empty[slot].init(CONSUMER_WARPS);
    }
  }

  DEVICE void push(u32 slots, u32 count, const TensorMap& map, int head, int row) {
    u32 slot = count % SLOTS, to = slots + slot * SLOT_BYTES;
    empty[slot].wait(count / SLOTS - 1);
    full[slot].arrive_expecting(SLOT_BYTES);
    copy_box(to, map, head * 128, row, full[slot]);
    copy_box(to + BOX_BYTES, map, head * 128 + 64, row, full[slot]);
  }

  DEVICE u32 front(u32 slots, u32 count) {
    full[count % SLOTS].wait(count / SLOTS);
    return slots + count % SLOTS * SLOT_BYTES;
  }

  DEVICE void pop(u32 count) {
    if (threadIdx.x % 32 == 0) empty[count % SLOTS].arrive();
  }
};

// Tiles come longest first, so dealing them back and forth evens out the blocks' loads.
DEVICE int dealt(int round) {
  return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

DEVICE void await_turn(int group) { asm volatile("bar.sync %0, 256;" :: "r"(1 + group) : "memory"); }
DEVICE void pass_turn(int group) { asm volatile("bar.arrive %0, 256;" :: "r"(2 - group) : "memory"); }

DEVICE void start_scores(float (&scores)[64], u32 queries, u32 keys) {
  u64 a = descriptor(queries), b = descriptor(keys);
  wgmma_begin();
  UNROLL for (int d = 0; d < 8; d++) {
    int offset = (d / 4 * BOX_BYTES + d % 4 * 32) >> 4;
    wgmma(scores, a + offset, b + offset, d > 0);
  }
  wgmma_commit();
}

DEVICE void start_output(float (&output)[64], const u32 (&weights)[32], u32 values) {
  u64 b = descriptor(values, BOX_BYTES);
  wgmma_begin();
  UNROLL for (int key = 0; key < 8; key++) wgmma(output, weights + 4 * key, b + (key * 16 * 128 >> 4));
  wgmma_commit();
}

DEVICE void round_weights(u32 (&weights)[32], const float (&scores)[64]) {
  UNROLL for (int i = 0; i < 32; i++) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
}

KERNEL(384, 1) attention(
    bf16* out, const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
    const __grid_constant__ TensorMap v, const Tile* tiles, int tile_count,
    int heads, int kv_heads, int window, float scale) {
  __shared__ Queue<1> queries;
  __shared__ Queue<2> keys, values;
  // The swizzle repeats every 1024 bytes.
  u32 q_slots = (shared_address(dynamic_shared) + 1023) & ~1023u;
  u32 k_slots = q_slots + SLOT_BYTES, v_slots = k_slots + 2 * SLOT_BYTES;
  if (threadIdx.x == 0) {
    queries.init();
    keys.init();
    values.init();
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();
  await_previous_kernel();

  int items = tile_count * heads, group = __shfl_sync(WARP, threadIdx.x / 128, 0);
  u32 count = 0;
  if (group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x % 128 != 0) return;
    for (int round = 0; dealt(round) < items; round++) {
      Tile tile = tiles[dealt(round) / heads];
      int head = dealt(round) % heads, kv_head = head / (heads / kv_heads);
      KeyBlocks<KEYS> blocks(tile, window);
      _Pragma("unroll 1")
      for (int block = blocks.first; block <= blocks.last; block++, count++) {
        keys.push(k_slots, count, k, kv_head, tile.key_row + block * KEYS);
        if (block == blocks.first) queries.push(q_slots, round, q, head, tile.row);
        values.push(v_slots, count, v, kv_head, tile.key_row + block * KEYS);
      }
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    int first_row = __shfl_sync(WARP, threadIdx.x / 32 * 16, 0);
    if (group == 1) pass_turn(group);
    for (int round = 0; dealt(round) < items; round++, count++) {
      Tile tile = tiles[dealt(round) / heads];
      KeyBlocks<KEYS> blocks(tile, window);
      Softmax softmax;
      float scores[64], output[64] = {};
      u32 weights[32];

      u32 own_queries = queries.front(q_slots, round) + group * 64 * 128;
      start_scores(scores, own_queries, keys.front(k_slots, count));
      wgmma_wait<0>(scores);
      keys.pop(count);
      mask(scores, tile.position + first_row, blocks.first * KEYS, window);
      softmax.weigh(scores, scale);
      round_weights(weights, scores);
      u32 next_values = values.front(v_slots, count);

      // Each block's softmax overlaps the product of the block before it with its values.
      for (int block = blocks.first + 1; block <= blocks.last; block++, count++) {
        u32 next_keys = keys.front(k_slots, count + 1);
        await_turn(group);
        start_scores(scores, own_queries, next_keys);
        start_output(output, weights, next_values);
        pass_turn(group);
        wgmma_wait<1>(scores);
        keys.pop(count + 1);
        mask(scores, tile.position + first_row, block * KEYS, window);
        softmax.weigh(scores, scale);
        // This wait is a loop, which keeps ptxas from hoisting the next one above the softmax.
        pin(scores);
        next_values = values.front(v_slots, count + 1);
        wgmma_wait<0>(output);
        values.pop(count);
        softmax.rescale(output);
        round_weights(weights, scores);
      }

      queries.pop(round);
      start_output(output, weights, next_values);
      wgmma_wait<0>(output);
      values.pop(count);
      softmax.finish(output, out, tile, first_row, dealt(round) % heads, heads);
    }
    if (group == 0) await_turn(group);
  }
}

#endif
