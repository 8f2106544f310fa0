// From the joint QKV product to attention's operands: bias, per-head norm and RoPE in one pass.
// Heads come out PADDED_DIM wide, with zeros past HEAD_DIM.

constexpr int HEAD_LANES = PADDED_DIM / 8;

struct __align__(8) Frequency {
  float radians;
  u32 axis;
};

// The angle is rounded to fp32, as in transformers, and only then reduced, in fp64.
DEVICE void sine_and_cosine(float angle, float* sine, float* cosine) {
  double turns = angle * 0.15915494309189535;
  sincospif(2 * (float)(turns - rint(turns)), sine, cosine);
}

// For each element, the other one of its pair, which another lane holds.
DEVICE Eight partners(const Eight& x, int column) {
  int lane = threadIdx.x % 32;
  Eight other;
  UNROLL for (int i = 0; i < 8; i++) {
    bool is_first = column + i < ROTARY_PAIRS;
    if (ROTARY_PAIRS % 8 == 0) {
      other.at[i] = __shfl_sync(WARP, x.at[i], lane + (is_first ? 1 : -1) * (ROTARY_PAIRS / 8));
    } else {
      float later = __shfl_sync(WARP, x.at[(i + ROTARY_PAIRS) & 7], lane + ((i + ROTARY_PAIRS) >> 3));
      float earlier = __shfl_sync(WARP, x.at[(i - ROTARY_PAIRS) & 7], lane + ((i - ROTARY_PAIRS) >> 3));
      other.at[i] = is_first ? later : earlier;
    }
  }
  return other;
}

// One block per token. `bias`, `q_norm` and `k_norm` may be null. If `gated`, a row of `qkv` ends
// with a gate for each query head. A token has a place on three axes, and each frequency follows one.
KERNEL(ROW_THREADS, 9) split_heads(
    bf16* q, bf16* k, bf16* v, const product_t* qkv, const float* bias,
    const float* q_norm, float q_eps, const float* k_norm, float k_eps,
    const uint3* places, const Frequency* frequencies, float attention_factor, int heads, int kv_heads,
    int gated, int norm_after_rope) {
  constexpr int HEADS_AT_ONCE = ROW_THREADS / HEAD_LANES;
  __shared__ __align__(16) float cosines[PADDED_DIM], sines[PADDED_DIM];
  await_previous_kernel();
  int column = threadIdx.x % HEAD_LANES * 8, all_heads = heads + 2 * kv_heads;
  auto offset = [&](int head) { return head * HEAD_DIM; };
  const product_t* row = qkv + (size_t)blockIdx.x * offset(all_heads + gated * heads) + column;
  auto exists = [&](int head) { return head < all_heads && column < HEAD_DIM; };
  auto fetch = [&](int head) { return exists(head) ? load(row + offset(head)) : Eight{}; };
  Eight next = fetch(threadIdx.x / HEAD_LANES);

  for (int i = threadIdx.x; i < PADDED_DIM; i += ROW_THREADS) {
    float sine = 0, cosine = 1;
    if (i < 2 * ROTARY_PAIRS) {
      bool is_first = i < ROTARY_PAIRS;
      uint3 place = places[blockIdx.x];
      auto [radians, axis] = frequencies[is_first ? i : i - ROTARY_PAIRS];
      sine_and_cosine((axis == 0 ? place.x : axis == 1 ? place.y : place.z) * radians, &sine, &cosine);
      sine *= is_first ? -attention_factor : attention_factor;
      cosine *= attention_factor;
    }
    sines[i] = sine;
    cosines[i] = cosine;
  }
  __syncthreads();
  Eight sine = load(sines + column), cosine = load(cosines + column);

  for (int first = 0; first < all_heads; first += HEADS_AT_ONCE) {
    int head = first + threadIdx.x / HEAD_LANES;
    bool is_query = head < heads, is_value = head >= heads + kv_heads;
    Eight x = next;
    next = fetch(head + HEADS_AT_ONCE);
    if (bias && exists(head)) x += load(bias + offset(head) + column);

    auto normalize = [&] {
      float mean_square = sum_across<HEAD_LANES>(x.sum_of_squares()) / HEAD_DIM;
      const float* norm = is_query ? q_norm : k_norm;
      if (norm && !is_value && exists(head)) {
        x.scale(rsqrtf(mean_square + (is_query ? q_eps : k_eps)), load(norm + column));
      }
    };
    if (!norm_after_rope) normalize();
    Eight other = partners(x, column);
    if (!is_value) {
      UNROLL for (int i = 0; i < 8; i++) x.at[i] = x.at[i] * cosine.at[i] + other.at[i] * sine.at[i];
    }
    if (norm_after_rope) normalize();

    if (head >= all_heads) continue;
    int index = is_query ? head : is_value ? head - heads - kv_heads : head - heads;
    store_operand(is_query ? q : is_value ? v : k, blockIdx.x, (is_query ? heads : kv_heads) * PADDED_DIM,
                  index * PADDED_DIM + column, x);
  }
}

// Multiplies attention's output, in place, by the sigmoid of the gates in `qkv`.
KERNEL(ROW_THREADS) gate_heads(bf16* attended, const product_t* qkv, const float* bias, int heads, int kv_heads) {
  await_previous_kernel();
  int width = heads * HEAD_DIM, column = blockIdx.y * ROW_STEP + threadIdx.x * 8;
  if (column >= width) return;
  int offset = (heads + 2 * kv_heads) * HEAD_DIM + column;
  Eight gate = load(qkv + (size_t)blockIdx.x * 2 * (heads + kv_heads) * HEAD_DIM + offset);
  if (bias) gate += load(bias + offset);
  const bf16* row = attended + (size_t)blockIdx.x * PLANES * width;
  Eight x = load(row + column);
  if (EXACT) x += load(row + width + column);
  UNROLL for (int i = 0; i < 8; i++) x.at[i] *= sigmoid(gate.at[i]);
  store_operand(attended, blockIdx.x, width, column, x);
}
