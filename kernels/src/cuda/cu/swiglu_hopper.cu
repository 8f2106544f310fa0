// `silu(x · gateᵀ) * (x · upᵀ)` in one kernel, for sm_90a in bf16. Its twin is cuBLASLt followed by
// `silu_gate`, which writes both products to memory and reads them back.
//
// Weights are wgmma's tall operand and tokens its wide one, which can be any multiple of 8 and so
// fits a prompt of any length closely. A block multiplies 128 gates and their 128 values by one tile
// of tokens. The two blocks of a cluster take neighbouring tiles, and each loads half of the weights
// for both.

#if HOPPER_PRODUCTS

constexpr int SWIGLU_STAGES = 4;
constexpr int MIN_TOKENS = 96, MAX_TOKENS = 160;
constexpr int WEIGHT_BOX = 128 * 128, SWIGLU_STAGE = 2 * WEIGHT_BOX + MAX_TOKENS * 128;
constexpr int INPUT_STEPS = (HIDDEN + 63) / 64;
// All weights pass over this many pairs of tiles before the next ones, which thus stay in L2.
constexpr int PAIRS_AT_ONCE = 6;

struct Pipeline {
  Barrier full[SWIGLU_STAGES], empty[SWIGLU_STAGES];

  // A stage is free once every consumer warp of both blocks has said so.
  DEVICE void release(u32 count) {
    if (threadIdx.x % 32 < 2) empty[count % SWIGLU_STAGES].arrive_in_block(threadIdx.x % 32);
  }
};

#define SUMS_80(s) SUMS_64(s), SUMS_8(s, 64), SUMS_8(s, 72)
#define WGMMA_CASE(n) \
  if (TOKENS == n) asm volatile("{ .reg .pred add; setp.ne.b32 add, %82, 0;\n" WGMMA(n) "%80, %81, add, 1, 1, 0, 0; }" \
                                : SUMS_80(sum) : "l"(a), "l"(b), "r"((int)accumulate));

template <int TOKENS> DEVICE void wgmma_tokens(float (&sum)[80], u64 a, u64 b, bool accumulate) {
  WGMMA_CASE(96) WGMMA_CASE(104) WGMMA_CASE(112) WGMMA_CASE(120) WGMMA_CASE(128)
  WGMMA_CASE(136) WGMMA_CASE(144) WGMMA_CASE(152) WGMMA_CASE(160)
}

// Multiplies with the narrowest instruction that covers `tokens`.
template <int TOKENS = MIN_TOKENS>
DEVICE void multiply_tile(
    float (&gate)[80], float (&up)[80], int tokens, Pipeline& pipeline, u32 stages, u32 count, int group) {
  if constexpr (TOKENS < MAX_TOKENS) {
    if (tokens > TOKENS) return multiply_tile<TOKENS + 8>(gate, up, tokens, pipeline, stages, count, group);
  }
  _Pragma("unroll 1")
  for (int step = 0; step < INPUT_STEPS; step++, count++) {
    u32 stage = stages + count % SWIGLU_STAGES * SWIGLU_STAGE;
    u64 weights = descriptor(stage + group * 64 * 128), x = descriptor(stage + 2 * WEIGHT_BOX);
    pipeline.full[count % SWIGLU_STAGES].wait(count / SWIGLU_STAGES);
    wgmma_begin();
    UNROLL for (int k = 0; k < 4; k++) {
      wgmma_tokens<TOKENS>(gate, weights + 2 * k, x + 2 * k, step + k > 0);
      wgmma_tokens<TOKENS>(up, weights + (WEIGHT_BOX >> 4) + 2 * k, x + 2 * k, step + k > 0);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) pipeline.release(count - 1);
  }
  wgmma_wait<0>(gate);
  pin(up);
  pipeline.release(count - 1);
}

// One special-function instruction instead of two. Its error is below that of rounding x to bf16.
DEVICE float quick_silu(float x) {
  float tangent;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tangent) : "f"(0.5f * x));
  return fmaf(0.5f * x, tangent, 0.5f * x);
}

DEVICE u32 transposed(u32 fragment) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(fragment));
  return fragment;
}

// `weights` is `width` gates and then `width` values. There are `2 * pairs` tiles of `tile_tokens`.
KERNEL(384, 1) __cluster_dims__(2, 1, 1) swiglu(
    bf16* out, const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weights,
    int rows, int width, int tile_tokens, int pairs) {
  __shared__ Pipeline pipeline;
  u32 stages = (shared_address(dynamic_shared) + 1023) & ~1023u;
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < SWIGLU_STAGES; stage++) {
      pipeline.full[stage].init(1);
      pipeline.empty[stage].init(16);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  await_previous_kernel();

  int rank = blockIdx.x % 2, group = __shfl_sync(WARP, threadIdx.x / 128, 0);
  int slices = (width + 127) / 128, items = slices * pairs;
  // An item's first output and first token.
  auto corner = [&](int item) {
    int first_pair = item / (slices * PAIRS_AT_ONCE) * PAIRS_AT_ONCE, at_once = min(PAIRS_AT_ONCE, pairs - first_pair);
    item -= first_pair * slices;
    return make_int2(item / at_once * 128, (2 * (first_pair + item % at_once) + rank) * tile_tokens);
  };

  u32 count = 0;
  if (group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x % 128 != 0) return;
    auto await_free = [&] { pipeline.empty[count % SWIGLU_STAGES].wait(count / SWIGLU_STAGES - 1); };
    for (int item = blockIdx.x / 2; item < items; item += gridDim.x / 2) {
      int2 first = corner(item);
      _Pragma("unroll 1")
      for (int step = 0; step < INPUT_STEPS; step++, count++) {
        u32 stage = stages + count % SWIGLU_STAGES * SWIGLU_STAGE;
        Barrier& full = pipeline.full[count % SWIGLU_STAGES];
        await_free();
        full.arrive_expecting(2 * WEIGHT_BOX + tile_tokens * 128);
        copy_box_to_both(stage + rank * WEIGHT_BOX, weights, 64 * step, rank * width + first.x, full);
        copy_box(stage + 2 * WEIGHT_BOX, x, 64 * step, first.y, full);
      }
    }
    // The block must outlive the other one's last arrivals at its barriers.
    for (int stage = 0; stage < SWIGLU_STAGES; stage++, count++) await_free();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    int lane = threadIdx.x % 32;
    bool odd = lane % 2;
    float gate[80] = {}, up[80] = {};
    for (int item = blockIdx.x / 2; item < items; item += gridDim.x / 2, count += INPUT_STEPS) {
      int2 first = corner(item);
      int tokens = min(tile_tokens, rows - first.y);
      multiply_tile(gate, up, tokens, pipeline, stages, count, group);

      int output = first.x + threadIdx.x / 32 * 16 + odd * 8 + lane % 4 / 2 * 4;
      bf16* to = out + (size_t)(first.y + lane / 4) * width + output;
      int own_tokens = output < width ? tokens - lane / 4 : 0;
      UNROLL for (int i = 0; i < 80; i += 4) {
        auto pair = [&](int at) {
          return transposed(pack(quick_silu(gate[at]) * up[at], quick_silu(gate[at + 1]) * up[at + 1]));
        };
        uint2 four = trade_pairs(pair(i), pair(i + 2));
        if (2 * i < own_tokens) *(uint2*)(to + (size_t)(2 * i) * width) = four;
      }
    }
  }
}

#endif
