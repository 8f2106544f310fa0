// What the products of our own for sm_90a share.
//
// Weights are wgmma's tall operand and tokens its wide one, which can be any multiple of 8 and so
// fits any number of tokens closely. A block multiplies two boxes of 128 weight rows by a tile of
// MIN_TOKENS to MAX_TOKENS, in steps of TOKEN_STEP. Each of two warpgroups takes half of both boxes.

constexpr int STAGES = 4, MAX_TOKENS = 160;
constexpr int WEIGHT_BOX = 128 * 128, STAGE_BYTES = 2 * WEIGHT_BOX + MAX_TOKENS * 128;

// A thread's sums of each box. Element `i` is of token `i / 4 * 8 + lane % 4 * 2 + i % 2`, and of the
// warp's output `lane / 4 + 8 * (i / 2 % 2)`.
typedef float Sums[2][MAX_TOKENS / 2];

DEVICE u32 stage_at(u32 count) { return swizzled_shared() + count % STAGES * STAGE_BYTES; }

#define WGMMA_CASE(n) \
  if constexpr (TOKENS == n) asm volatile(WGMMA(n, "%80, %81", "%82", "1, 1, 0, 0") \
                                          : SUMS_64(sum), SUMS_16(sum, 64) : "l"(a), "l"(b), "r"((int)add));

template <int TOKENS> DEVICE void wgmma_tokens(float* sum, u64 a, u64 b, bool add) {
  WGMMA_CASE(16) WGMMA_CASE(32) WGMMA_CASE(48) WGMMA_CASE(64) WGMMA_CASE(80) WGMMA_CASE(96) WGMMA_CASE(104)
  WGMMA_CASE(112) WGMMA_CASE(120) WGMMA_CASE(128) WGMMA_CASE(136) WGMMA_CASE(144) WGMMA_CASE(152) WGMMA_CASE(160)
}

// Multiplies `steps` stages from `count` on, with the narrowest instruction that covers `tokens`.
template <int TOKENS = MIN_TOKENS, typename Pipeline>
DEVICE void multiply_tile(Sums& sums, int tokens, Pipeline& pipeline, u32 count, int steps, int group) {
  if constexpr (TOKENS < MAX_TOKENS) {
    if (tokens > TOKENS) return multiply_tile<TOKENS + TOKEN_STEP>(sums, tokens, pipeline, count, steps, group);
  }
  _Pragma("unroll 1")
  for (int step = 0; step < steps; step++, count++) {
    u64 weights = descriptor(stage_at(count) + group * 64 * 128), x = descriptor(stage_at(count) + 2 * WEIGHT_BOX);
    pipeline.acquire(count);
    wgmma_begin();
    UNROLL for (int k = 0; k < 4; k++) {
      wgmma_tokens<TOKENS>(sums[0], weights + 2 * k, x + 2 * k, step + k > 0);
      wgmma_tokens<TOKENS>(sums[1], weights + (WEIGHT_BOX >> 4) + 2 * k, x + 2 * k, step + k > 0);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) pipeline.release(count - 1);
  }
  wgmma_wait<0>(sums[0]);
  pin(sums[1]);
  pipeline.release(count - 1);
}

// Writes `value(i)` of each element as operands, to rows of `width` from a box's first output on.
template <typename Value> DEVICE void write_operands(bf16* first_row, int width, int first_output, int tokens, Value value) {
  int lane = threadIdx.x % 32, output = first_output + threadIdx.x / 32 * 16 + lane % 2 * 8 + lane % 4 / 2 * 4;
  UNROLL for (int i = 0; i < MAX_TOKENS / 2; i += 4) {
    if (i % 16 == 0 && 2 * i >= tokens) break;
    float x[4] = {value(i), value(i + 1), value(i + 2), value(i + 3)};
    int token = 2 * i + lane / 4;
    UNROLL for (int plane = 0; plane < PLANES; plane++) {
      u32 left = transposed(take_plane(x[0], x[1]));
      uint2 four = trade_pairs(left, transposed(take_plane(x[2], x[3])));
      if (token < tokens && output < width) *(uint2*)(first_row + (token * PLANES + plane) * width + output) = four;
    }
  }
}
