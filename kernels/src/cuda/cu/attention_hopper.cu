// attention.cu's twin for sm_90a, on the plan of FlashAttention-3.
//
// Each multiprocessor runs one block, which works through its share of the tiles. One thread feeds
// shared memory. Two warpgroups take 64 queries each, and take turns at the tensor cores, so that
// one's softmax runs under the other's products.

constexpr int QUERIES = 128, CONSUMER_WARPS = 8, SLICES = VALUE_DIM / SLICE;
// High times high, and under EXACT low times high and high times low.
constexpr int TERMS = 2 * PLANES - 1;

struct AttendOnHopper {
  TensorMap q, k, v;
  DenseJob job;
};

// A queue of tiles in shared memory, each in planes of boxes of 64 columns. Both sides count the
// tiles that have passed.
template <int SLOTS, int ROWS, int WIDTH> struct Queue {
  static constexpr int BOX = ROWS * 128, PLANE = WIDTH / 64 * BOX, SLOT = PLANES * PLANE, BYTES = SLOTS * SLOT;
  Barrier full[SLOTS], empty[SLOTS];

  DEVICE void init() {
    for (int slot = 0; slot < SLOTS; slot++) {
      full[slot].init(1);
      empty[slot].init(CONSUMER_WARPS);
    }
  }

  DEVICE void push(u32 slots, u32 count, const TensorMap& map, int low, int column, int row) {
    u32 slot = count % SLOTS, to = slots + slot * SLOT;
    empty[slot].wait(count / SLOTS - 1);
    full[slot].arrive_expecting(SLOT);
    UNROLL for (int box = 0; box < SLOT / BOX; box++) {
      copy_box(to + box * BOX, map, column + box / (WIDTH / 64) * low + box % (WIDTH / 64) * 64, row, full[slot]);
    }
  }

  DEVICE u32 front(u32 slots, u32 count) {
    full[count % SLOTS].wait(count / SLOTS);
    return slots + count % SLOTS * SLOT;
  }

  DEVICE void pop(u32 count) {
    if (threadIdx.x % 32 == 0) empty[count % SLOTS].arrive();
  }
};

typedef Queue<1, QUERIES, KEY_DIM> Queries;
typedef Queue<2, KEYS, KEY_DIM> Keys;
typedef Queue<2, KEYS, SLICE> Values;
typedef DenseItem<SLICE, SLICES> Item;

// Tiles come longest first, so dealing them back and forth evens out the blocks' loads.
DEVICE int dealt(int round) {
  return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
}

DEVICE void await_turn(int group) { asm volatile("bar.sync %0, 256;" :: "r"(1 + group) : "memory"); }
DEVICE void pass_turn(int group) { asm volatile("bar.arrive %0, 256;" :: "r"(2 - group) : "memory"); }

DEVICE void start_scores(float (&scores)[KEYS / 2], u32 queries, u32 keys) {
  // Without this, the compiler keeps every descriptor of the queries in a register of its own.
  asm volatile("" : "+r"(queries));
  u64 a = descriptor(queries), b = descriptor(keys);
  wgmma_begin();
  UNROLL for (int term = TERMS - 1; term >= 0; term--) {
    UNROLL for (int d = 0; d < KEY_DIM / 16; d++) {
      int in_queries = term / 2 * Queries::PLANE + d / 4 * Queries::BOX + d % 4 * 32;
      int in_keys = term % 2 * Keys::PLANE + d / 4 * Keys::BOX + d % 4 * 32;
      wgmma<KEYS>(scores, a + (in_queries >> 4), b + (in_keys >> 4), term < TERMS - 1 || d > 0);
    }
  }
  wgmma_commit();
}

// The sums of `weights · values`. Tensor cores truncate as they accumulate. Over thousands of keys
// that would show under EXACT, so there each block of keys is summed apart.
struct Output {
  float sums[SLICE / 2] = {}, apart[EXACT ? SLICE / 2 : 1];
  u32 weights[PLANES][KEYS / 4];

  DEVICE void round(float (&scores)[KEYS / 2]) {
    UNROLL for (int i = 0; i < KEYS / 4; i++) {
      UNROLL for (int plane = 0; plane < PLANES; plane++) weights[plane][i] = take_plane(scores[2 * i], scores[2 * i + 1]);
    }
  }

  DEVICE void start(u32 values) {
    constexpr int WIDTH = SLICE < 128 ? SLICE : 128;
    u64 b = descriptor(values, Values::BOX);
    wgmma_begin();
    UNROLL for (int term = TERMS - 1; term >= 0; term--) {
      UNROLL for (int key = 0; key < KEYS / 16; key++) {
        UNROLL for (int column = 0; column < SLICE; column += WIDTH) {
          int offset = term % 2 * Values::PLANE + column / 64 * Values::BOX + key * 16 * 128;
          wgmma<WIDTH>((EXACT ? apart : sums) + column / 2, weights[term / 2] + 4 * key, b + (offset >> 4),
                       !EXACT || term < TERMS - 1 || key > 0);
        }
      }
    }
    wgmma_commit();
  }

  DEVICE void wait() {
    if constexpr (EXACT) {
      wgmma_wait<0>(apart);
      UNROLL for (int i = 0; i < SLICE / 2; i++) sums[i] += apart[EXACT * i];
    } else {
      wgmma_wait<0>(sums);
    }
  }
};

KERNEL(384, 1) attend_on_hopper(PARAMETERS(AttendOnHopper)) {
  __shared__ Queries queries;
  __shared__ Keys keys;
  __shared__ Values values;
  u32 q_slots = swizzled_shared(), k_slots = q_slots + Queries::BYTES, v_slots = k_slots + Keys::BYTES;
  if (threadIdx.x == 0) {
    queries.init();
    keys.init();
    values.init();
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();
  await_previous_kernel();

  const DenseJob& job = p.job;
  int items = job.tile_count * job.heads * SLICES, group = __shfl_sync(WARP, threadIdx.x / 128, 0);
  u32 count = 0;
  if (group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    if (threadIdx.x % 128 != 0) return;
    for (int round = 0; dealt(round) < items; round++) {
      Item item(job, dealt(round));
      KeyBlocks<KEYS> blocks(item.tile, job.window);
      _Pragma("unroll 1")
      for (int block = blocks.first; block <= blocks.last; block++, count++) {
        int row = item.tile.key_row - job.first_key + block * KEYS;
        keys.push(k_slots, count, p.k, job.k.low, item.kv_head * KEY_DIM, row);
        if (block == blocks.first) queries.push(q_slots, round, p.q, job.q.low, item.head * KEY_DIM, item.tile.row);
        values.push(v_slots, count, p.v, job.v.low, item.kv_head * VALUE_DIM + item.column, row);
      }
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    int first_row = __shfl_sync(WARP, threadIdx.x / 32 * 16, 0);
    if (group == 1) pass_turn(group);
    for (int round = 0; dealt(round) < items; round++, count++) {
      Item item(job, dealt(round));
      KeyBlocks<KEYS> blocks(item.tile, job.window);
      Softmax softmax = item.start(job);
      int position = item.tile.position + first_row;
      float scores[KEYS / 2];
      Output output;

      u32 own_queries = queries.front(q_slots, round) + group * 64 * 128;
      start_scores(scores, own_queries, keys.front(k_slots, count));
      wgmma_wait<0>(scores);
      keys.pop(count);
      mask(scores, position, blocks.first * KEYS, job.window);
      softmax.weigh(scores, job.scale);
      output.round(scores);
      u32 next_values = values.front(v_slots, count);

      // Each block's softmax overlaps the product of the block before it with its values.
      for (int block = blocks.first + 1; block <= blocks.last; block++, count++) {
        u32 next_keys = keys.front(k_slots, count + 1);
        await_turn(group);
        start_scores(scores, own_queries, next_keys);
        output.start(next_values);
        pass_turn(group);
        wgmma_wait<1>(scores);
        keys.pop(count + 1);
        mask(scores, position, block * KEYS, job.window);
        softmax.weigh(scores, job.scale);
        // This wait is a loop, which keeps ptxas from hoisting the next one above the softmax.
        pin(scores);
        next_values = values.front(v_slots, count + 1);
        output.wait();
        values.pop(count);
        softmax.rescale(output.sums);
        output.round(scores);
      }

      queries.pop(round);
      output.start(next_values);
      output.wait();
      values.pop(count);
      item.finish(job, softmax, output.sums, first_row);
    }
    if (group == 0) await_turn(group);
  }
}
