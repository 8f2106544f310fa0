// The gated delta rule on tensor cores, a step of 32 tokens at a time.
//
// Token by token, the rule is `S *= decay; u = beta (v - k S); S += kᵀ u; output = q S`. Let D[i][j]
// be the product of the decays after token j, up to token i, and `kept[i]` that of all up to i. For
// the rows Q, K and V of a step that starts from S, the rule then unrolls to
//
//     U = T (V - kept K S)       T = D ∘ (I + beta (K Kᵀ below its diagonal))⁻¹ beta
//     O = kept Q S + P U         P = D ∘ (Q Kᵀ up to its diagonal)
//     S = kept[last] S + Kᵀ D[last] U
//
// T and P don't depend on S, so all steps find theirs at once, and only the rest runs in order.
// S is kept in fp32. Decays are multiplied, since differences of summed logarithms would cancel.

#if DELTA_TAPS

constexpr int STEP = 32;
typedef SharedTile<STEP, DELTA_DIM> HeadTile;

// One block for each step and key head. Writes each token's row of T and then of P to `mixing`, and
// replaces its decay and beta with `kept` and D[last].
KERNEL(TILE_THREADS, 3) delta_steps(bf16* mixing, float2* rates, const bf16* mixed, const Tile* steps, DeltaLayout layout) {
  // K Kᵀ above Q Kᵀ. The padding keeps its writers off each other's banks.
  __shared__ __align__(16) float dots[2 * STEP][STEP + 8];
  HeadTile keys{shared_address(dynamic_shared)}, queries{keys.base + HeadTile::BYTES};
  await_previous_kernel();
  Tile step = steps[blockIdx.x];
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32, width = layout.mixed_width();
  mixed += (size_t)step.row * PLANES * width + blockIdx.y * DELTA_DIM;
  queries.fetch(mixed, width, step.rows);
  keys.fetch(mixed + layout.key_heads * DELTA_DIM, width, step.rows);
  commit_fetches();
  await_fetches<0>();

  float sums[16] = {};
  HeadTile own{warp < 2 ? keys.base : queries.base};
  UNROLL for (int d = 0; d < DELTA_DIM / 16; d++) {
    Fragment a, b;
    own.left(a, warp % 2, d);
    UNROLL for (int half = 0; half < 2; half++) {
      keys.right_transposed(b, half, d);
      multiply(sums + 8 * half, a, b);
    }
  }
  UNROLL for (int i = 0; i < 8; i++) {
    *(float2*)&dots[16 * warp + lane / 4 + i % 2 * 8][i / 2 * 8 + lane % 4 * 2] = make_float2(sums[2 * i], sums[2 * i + 1]);
  }
  __syncthreads();

  // A warp for each value head, in which a lane solves for one column by forward substitution.
  int group = layout.value_heads / layout.key_heads, mixing_width = layout.value_heads * 2 * STEP;
  for (int head = blockIdx.y * group + warp; head < (blockIdx.y + 1) * group; head += TILE_THREADS / 32) {
    float2* own_rates = rates + (size_t)(step.row + lane) * layout.value_heads + head;
    float2 given = lane < step.rows ? *own_rates : make_float2(1, 0);
    bf16* column = mixing + (size_t)step.row * PLANES * mixing_width + head * 2 * STEP + lane;
    float solved[STEP], kept = 1, faded = 1;
    UNROLL for (int i = 0; i < STEP; i++) {
      float decay = __shfl_sync(WARP, given.x, i), beta = __shfl_sync(WARP, given.y, i);
      float x = lane == i;
      UNROLL for (int j = 0; j < i; j++) x -= dots[i][j] * solved[j];
      solved[i] = beta * x;
      kept *= i <= lane ? decay : 1;
      faded *= i > lane ? decay : 1;
      float t = faded * solved[i], p = i >= lane ? faded * dots[STEP + i][lane] : 0;
      UNROLL for (int plane = 0; plane < PLANES; plane++) {
        u32 pair = take_plane(t, p);
        bf16* to = column + (i * PLANES + plane) * mixing_width;
        if (i < step.rows) to[0] = pair, to[STEP] = pair >> 16;
      }
    }
    if (lane < step.rows) *own_rates = make_float2(kept, faded);
  }
}

// The state's columns are independent, so a block takes 32 of one head's through one sequence. Four
// warps fetch steps. Two more each hold 16 columns, as rows of Sᵀ: with every product transposed, the
// sums of one are the left factor of the next, and nothing leaves the registers.
constexpr int STATE_COLUMNS = 32;

struct SharedStep {
  HeadTile queries, keys;
  SharedTile<STEP, STATE_COLUMNS> values;
  SharedTile<STEP, 2 * STEP> mixing;
  float2* rates;

  static constexpr int BYTES = STEP * (PLANES * 2 * (2 * DELTA_DIM + STATE_COLUMNS + 2 * STEP) + 8);
  // As many as fit the 99 KiB that the smallest chips give a block.
  static constexpr int STAGES = 99 * 1024 / BYTES < 4 ? 99 * 1024 / BYTES : 4;

  DEVICE SharedStep(int step)
      : queries{shared_address(dynamic_shared) + step % STAGES * BYTES},
        keys{queries.base + queries.BYTES},
        values{keys.base + keys.BYTES},
        mixing{values.base + values.BYTES},
        rates((float2*)(dynamic_shared + (step % STAGES + 1) * BYTES) - STEP) {}
};

// Takes a warp's rows of Sᵀ through a step of `rows` tokens, and adds its rows of Oᵀ to `output`.
DEVICE void advance(float (&state)[DELTA_DIM / 2], float (&output)[16], const SharedStep& step, int rows) {
  Fragment a, b, residual[2], change[2], faded[2];
  float known[16] = {};
  UNROLL for (int d = 0; d < DELTA_DIM / 16; d++) {
    as_operand(a, state + 8 * d);
    UNROLL for (int half = 0; half < 2; half++) {
      step.keys.right_transposed(b, half, d);
      multiply(known + 8 * half, a, b);
      step.queries.right_transposed(b, half, d);
      multiply(output + 8 * half, a, b);
    }
  }

  UNROLL for (int half = 0; half < 2; half++) {
    auto rates = [&](int i) { return step.rates[16 * half + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2]; };
    float x[8] = {}, u[8] = {};
    step.values.left_transposed(a, half, threadIdx.x / 32 % 2);
    UNROLL for (int i = 0; i < 8; i++) {
      x[i] = i % 2 ? second_of(a[0][i / 2]) : first_of(a[0][i / 2]);
      if (EXACT) x[i] += i % 2 ? second_of(a[PLANES - 1][i / 2]) : first_of(a[PLANES - 1][i / 2]);
      x[i] -= rates(i).x * known[8 * half + i];
      output[8 * half + i] *= rates(i).x;
    }
    as_operand(residual[half], x);
    UNROLL for (int earlier = 0; earlier <= half; earlier++) {
      step.mixing.right_transposed(b, half, earlier);
      multiply(u, residual[earlier], b);
    }
    as_operand(change[half], u);
    UNROLL for (int i = 0; i < 8; i++) u[i] *= rates(i).y;
    as_operand(faded[half], u);
    UNROLL for (int earlier = 0; earlier <= half; earlier++) {
      step.mixing.right_transposed(b, half, STEP / 16 + earlier);
      multiply(output + 8 * half, change[earlier], b);
    }
  }

  // Tensor cores truncate as they accumulate, which a long memory would show, so each step is summed apart.
  float kept = step.rates[rows - 1].x;
  UNROLL for (int d = 0; d < DELTA_DIM / 16; d++) {
    float apart[8] = {};
    UNROLL for (int half = 0; half < 2; half++) {
      step.keys.right(b, half, d);
      multiply(apart, faded[half], b);
    }
    UNROLL for (int i = 0; i < 8; i++) state[8 * d + i] = fmaf(kept, state[8 * d + i], apart[i]);
  }
}

// Writes a warp's rows of Oᵀ as 16 columns of operands.
DEVICE void store_transposed(bf16* to, int width, int rows, float (&output)[16]) {
  auto transposed = [](u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
  };
  int lane = threadIdx.x % 32;
  UNROLL for (int i = 0; i < 16; i += 4) {
    int row = 2 * i + lane / 4;
    UNROLL for (int plane = 0; plane < PLANES; plane++) {
      u32 left = transposed(take_plane(output[i], output[i + 1]));
      uint2 four = trade_pairs(left, transposed(take_plane(output[i + 2], output[i + 3])));
      if (row < rows) *(uint2*)(to + (row * PLANES + plane) * width + lane % 2 * 8 + lane % 4 / 2 * 4) = four;
    }
  }
}

// A run is the part of a sequence in this chunk. One that began earlier starts from `carried`, and
// the chunk's last leaves its state in `to_carry`. Outputs replace `v`.
KERNEL(TILE_THREADS + 64) delta_rule(
    bf16* mixed, const bf16* mixing, const float2* rates, const Tile* runs, int rows,
    const float* carried, float* to_carry, DeltaLayout layout) {
  constexpr int STAGES = SharedStep::STAGES;
  await_previous_kernel();
  Tile run = runs[blockIdx.y];
  int head = blockIdx.x / (DELTA_DIM / STATE_COLUMNS), key_head = head / (layout.value_heads / layout.key_heads);
  int v_offset = 2 * layout.key_heads * DELTA_DIM + blockIdx.x * STATE_COLUMNS;
  int width = layout.mixed_width(), mixing_width = layout.value_heads * 2 * STEP;
  bool fetches = threadIdx.x < TILE_THREADS;

  // Past the run's end come zeros, which leave the state alone.
  auto fetch = [&](int step) {
    int left = run.rows - step * STEP, token = threadIdx.x;
    if (fetches && left > 0) {
      SharedStep to(step);
      size_t row = run.row + step * STEP;
      const bf16* from = mixed + row * PLANES * width;
      to.queries.fetch(from + key_head * DELTA_DIM, width, left);
      to.keys.fetch(from + (layout.key_heads + key_head) * DELTA_DIM, width, left);
      to.values.fetch(from + v_offset, width, left);
      to.mixing.fetch(mixing + row * PLANES * mixing_width + head * 2 * STEP, mixing_width, left);
      if (token < STEP) {
        const float2* own = rates + (row + min(token, left - 1)) * layout.value_heads + head;
        asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" :: "r"(shared_address(to.rates + token)), "l"(own) : "memory");
      }
    }
    commit_fetches();
  };
  UNROLL for (int step = 0; step < STAGES - 1; step++) fetch(step);

  float state[DELTA_DIM / 2];
  size_t saved = (size_t)blockIdx.x * STATE_COLUMNS * DELTA_DIM + threadIdx.x % 64;
  UNROLL for (int i = 0; i < DELTA_DIM / 2; i++) state[i] = !fetches && run.position > 0 ? carried[saved + 64 * i] : 0;

  for (int step = 0; step * STEP < run.rows; step++) {
    await_fetches<(STAGES > 1 ? STAGES - 2 : 0)>();
    fetch(step + STAGES - 1);
    if (STAGES == 1) await_fetches<0>();
    if (fetches) continue;
    int own_rows = min(STEP, run.rows - step * STEP);
    float output[16] = {};
    advance(state, output, SharedStep(step), own_rows);
    bf16* to = mixed + (size_t)(run.row + step * STEP) * PLANES * width + v_offset + threadIdx.x / 32 % 2 * 16;
    store_transposed(to, width, own_rows, output);
  }
  if (!fetches && run.row + run.rows == rows) {
    UNROLL for (int i = 0; i < DELTA_DIM / 2; i++) to_carry[saved + 64 * i] = state[i];
  }
}

#endif
