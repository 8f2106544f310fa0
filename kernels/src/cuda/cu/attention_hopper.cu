// attention.cu's twin for sm_90a, on the plan of FlashAttention-3.
//
// Each multiprocessor runs one block, which works through its share of the tiles. One thread feeds
// shared memory. Two warpgroups take 64 queries each, and take turns at the tensor cores, so that
// one's softmax runs under the other's products.

constexpr int QUERIES = 128, SLICES = VALUE_DIM / SLICE;

struct AttendOnHopper {
  TensorMap q, k, v;
  DenseJob job;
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
      Output<Values> output;

      u32 own_queries = queries.front(q_slots, round) + group * 64 * 128;
      start_scores<Queries, Keys>(scores, own_queries, keys.front(k_slots, count));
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
        start_scores<Queries, Keys>(scores, own_queries, next_keys);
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
