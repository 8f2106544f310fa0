// An MLP's gates, values and activation in one kernel, for sm_90a in bf16. Its twin is cuBLASLt
// followed by `activate`, which writes both products to memory and reads them back.
//
// The two blocks of a cluster take neighbouring tiles, and each loads half of the weights for both.

// All weights pass over this many pairs of tiles before the next ones, which thus stay in L2.
constexpr int PAIRS_AT_ONCE = 6;

struct MultiplyAndGate {
  TensorMap x;
  TensorMap weights;  // `width` gates, and then `width` values
  bf16* out;
  ActivationConstants activation;
  int rows, inputs, width;
  int tile_tokens, pairs;  // There are `2 * pairs` tiles.
};

struct Pipeline {
  Barrier full[STAGES], empty[STAGES];

  DEVICE void acquire(u32 count) { full[count % STAGES].wait(count / STAGES); }

  // A stage is free once every consumer warp of both blocks has said so.
  DEVICE void release(u32 count) {
    if (threadIdx.x % 32 < 2) empty[count % STAGES].arrive_in_block(threadIdx.x % 32);
  }
};

KERNEL(384, 1) __cluster_dims__(2, 1, 1) multiply_and_gate(PARAMETERS(MultiplyAndGate)) {
  __shared__ Pipeline pipeline;
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; stage++) {
      pipeline.full[stage].init(1);
      pipeline.empty[stage].init(16);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  await_previous_kernel();

  int rank = blockIdx.x % 2, group = __shfl_sync(WARP, threadIdx.x / 128, 0);
  int slices = (p.width + 127) / 128, items = slices * p.pairs, steps = (p.inputs + 63) / 64;
  // An item's first output and first token.
  auto corner = [&](int item) {
    int first_pair = item / (slices * PAIRS_AT_ONCE) * PAIRS_AT_ONCE, at_once = min(PAIRS_AT_ONCE, p.pairs - first_pair);
    item -= first_pair * slices;
    return make_int2(item / at_once * 128, (2 * (first_pair + item % at_once) + rank) * p.tile_tokens);
  };

  u32 count = 0;
  if (group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x % 128 != 0) return;
    auto await_free = [&] { pipeline.empty[count % STAGES].wait(count / STAGES - 1); };
    for (int item = blockIdx.x / 2; item < items; item += gridDim.x / 2) {
      int2 first = corner(item);
      _Pragma("unroll 1")
      for (int step = 0; step < steps; step++, count++) {
        Barrier& full = pipeline.full[count % STAGES];
        await_free();
        full.arrive_expecting(2 * WEIGHT_BOX + p.tile_tokens * 128);
        copy_box_to_both(stage_at(count) + rank * WEIGHT_BOX, p.weights, 64 * step, rank * p.width + first.x, full);
        copy_box(stage_at(count) + 2 * WEIGHT_BOX, p.x, 64 * step, first.y, full);
      }
    }
    // The block must outlive the other one's last arrivals at its barriers.
    for (int stage = 0; stage < STAGES; stage++, count++) await_free();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Sums sums = {};
    for (int item = blockIdx.x / 2; item < items; item += gridDim.x / 2, count += steps) {
      int2 first = corner(item);
      int tokens = min(p.tile_tokens, p.rows - first.y);
      multiply_tile(sums, tokens, pipeline, count, steps, group);
      write_operands(p.out + (size_t)first.y * p.width, p.width, first.x, tokens,
                     [&](int i) { return p.activation(sums[0][i], sums[1][i]); });
    }
  }
}
