// A recurrence on tensor cores, a step of 32 tokens at a time.
//
// Token by token, the delta rule is `S *= decay; u = beta (v - k S); S += kᵀ u; output = q S`. Let D[i][j]
// be the product of the decays after token j, up to token i, and `kept[i]` that of all up to i. For
// the rows Q, K and V of a step that starts from S, the rule then unrolls to
//
//     U = T (V - kept K S)       T = D ∘ (I + beta (K Kᵀ below its diagonal))⁻¹ beta
//     O = kept Q S + P U         P = D ∘ (Q Kᵀ up to its diagonal)
//     S = kept[last] S + Kᵀ D[last] U
//
// T and P don't depend on S, so all steps find theirs at once, and only the rest runs in order.
// S is kept in fp32. Decays are multiplied, since differences of summed logarithms would cancel.
//
// Mamba2 has `u = beta v`. Its U is taken to be V, and beta joins P and D[last]. So does the share of
// v that passes the state by, on P's diagonal.

constexpr int STEP = 32;
// A token's rows of T and P, or of P alone.
constexpr int MIXING = DELTA ? 2 * STEP : STEP;
typedef SharedTile<STEP, KEY_DIM> HeadTile;

struct PrepareSteps {
  Mixed mixed;
  Operands mixing;
  float2* rates;
  const Tile* steps;
  const float* bypass;  // Mamba2's D
};

// One block for each step and key head. Writes each token's row of T and then of P to `mixing`, and
// replaces its decay and beta with `kept` and D[last].
KERNEL(TILE_THREADS, 3) prepare_steps(PARAMETERS(PrepareSteps)) {
  // K Kᵀ above Q Kᵀ. The padding keeps its writers off each other's banks.
  __shared__ __align__(16) float dots[2 * STEP][STEP + 8];
  HeadTile keys{shared_address(dynamic_shared)}, queries{keys.base + HeadTile::BYTES};
  await_previous_kernel();
  const Mixed& mixed = p.mixed;
  Tile step = p.steps[blockIdx.x];
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  queries.fetch(mixed.rows, step.row, blockIdx.y * KEY_DIM, step.rows);
  keys.fetch(mixed.rows, step.row, mixed.key_column(blockIdx.y), step.rows);
  commit_fetches();
  await_fetches<0>();

  float sums[16] = {};
  HeadTile own{warp < 2 ? keys.base : queries.base};
  UNROLL for (int d = 0; d < KEY_DIM / 16; d++) {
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
  int group = mixed.value_heads / mixed.key_heads;
  for (int head = blockIdx.y * group + warp; head < (blockIdx.y + 1) * group; head += TILE_THREADS / 32) {
    float2* own_rates = p.rates + (size_t)(step.row + lane) * mixed.value_heads + head;
    float2 given = lane < step.rows ? *own_rates : make_float2(1, 0);
    float solved[STEP], kept = 1, faded = DELTA ? 1 : given.y, bypass = DELTA ? 0 : p.bypass[head];
    UNROLL for (int i = 0; i < STEP; i++) {
      float decay = __shfl_sync(WARP, given.x, i), beta = __shfl_sync(WARP, given.y, i);
      float x = lane == i;
      UNROLL for (int j = 0; j < i && DELTA; j++) x -= dots[i][j] * solved[j];
      solved[i] = beta * x;
      kept *= i <= lane ? decay : 1;
      faded *= i > lane ? decay : 1;
      float of_t = faded * solved[i], of_p = (i >= lane ? faded * dots[STEP + i][lane] : 0) + (i == lane ? bypass : 0);
      UNROLL for (int plane = 0; plane < PLANES; plane++) {
        u32 pair = take_plane(of_t, of_p);
        bf16* to = p.mixing.at(step.row + i, plane * p.mixing.low + head * MIXING + lane);
        if (i < step.rows && DELTA) to[0] = pair;
        if (i < step.rows) to[MIXING - STEP] = pair >> 16;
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
  SharedTile<STEP, MIXING> mixing;
  float2* rates;

  static constexpr int BYTES = STEP * (PLANES * 2 * (2 * KEY_DIM + STATE_COLUMNS + MIXING) + 8);

  DEVICE SharedStep(int step)
      : queries{shared_address(dynamic_shared) + step % STAGES * BYTES},
        keys{queries.base + queries.BYTES},
        values{keys.base + keys.BYTES},
        mixing{values.base + values.BYTES},
        rates((float2*)(dynamic_shared + (step % STAGES + 1) * BYTES) - STEP) {}
};

// Takes a warp's rows of Sᵀ through a step of `rows` tokens, and adds its rows of Oᵀ to `output`.
DEVICE void advance(float (&state)[KEY_DIM / 2], float (&output)[16], const SharedStep& step, int rows) {
  Fragment a, b, residual[2], change[2], faded[2];
  float known[16] = {};
  UNROLL for (int d = 0; d < KEY_DIM / 16; d++) {
    as_operand(a, state + 8 * d);
    UNROLL for (int half = 0; half < 2; half++) {
      if (DELTA) {
        step.keys.right_transposed(b, half, d);
        multiply(known + 8 * half, a, b);
      }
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
      if (DELTA) x[i] -= rates(i).x * known[8 * half + i];
      if (!DELTA) u[i] = x[i];
      output[8 * half + i] *= rates(i).x;
    }
    as_operand(residual[half], x);
    UNROLL for (int earlier = 0; earlier <= half && DELTA; earlier++) {
      step.mixing.right_transposed(b, half, earlier);
      multiply(u, residual[earlier], b);
    }
    as_operand(change[half], u);
    UNROLL for (int i = 0; i < 8; i++) u[i] *= rates(i).y;
    as_operand(faded[half], u);
    UNROLL for (int earlier = 0; earlier <= half; earlier++) {
      step.mixing.right_transposed(b, half, (MIXING - STEP) / 16 + earlier);
      multiply(output + 8 * half, change[earlier], b);
    }
  }

  // Tensor cores truncate as they accumulate, which a long memory would show, so each step is summed apart.
  float kept = step.rates[rows - 1].x;
  UNROLL for (int d = 0; d < KEY_DIM / 16; d++) {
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
struct Recur {
  Mixed mixed;
  Operands mixing;
  const float2* rates;
  const Tile* runs;
  const float* carried;
  float* to_carry;
  int rows;
};

KERNEL(TILE_THREADS + 64) recur(PARAMETERS(Recur)) {
  await_previous_kernel();
  const Mixed& mixed = p.mixed;
  Tile run = p.runs[blockIdx.y];
  int head = blockIdx.x / (VALUE_DIM / STATE_COLUMNS), key_head = head / (mixed.value_heads / mixed.key_heads);
  int v_column = mixed.value_column(0) + blockIdx.x * STATE_COLUMNS;
  bool fetches = threadIdx.x < TILE_THREADS;

  // Past the run's end come zeros, which leave the state alone.
  auto fetch = [&](int step) {
    int left = run.rows - step * STEP, token = threadIdx.x;
    if (fetches && left > 0) {
      SharedStep to(step);
      size_t row = run.row + step * STEP;
      to.queries.fetch(mixed.rows, row, key_head * KEY_DIM, left);
      to.keys.fetch(mixed.rows, row, mixed.key_column(key_head), left);
      to.values.fetch(mixed.rows, row, v_column, left);
      to.mixing.fetch(p.mixing, row, head * MIXING, left);
      if (token < STEP) {
        const float2* own = p.rates + (row + min(token, left - 1)) * mixed.value_heads + head;
        asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" :: "r"(shared_address(to.rates + token)), "l"(own) : "memory");
      }
    }
    commit_fetches();
  };
  UNROLL for (int step = 0; step < STAGES - 1; step++) fetch(step);

  float state[KEY_DIM / 2];
  size_t saved = (size_t)blockIdx.x * STATE_COLUMNS * KEY_DIM + threadIdx.x % 64;
  UNROLL for (int i = 0; i < KEY_DIM / 2; i++) state[i] = !fetches && run.position > 0 ? p.carried[saved + 64 * i] : 0;

  for (int step = 0; step * STEP < run.rows; step++) {
    await_fetches<(STAGES > 1 ? STAGES - 2 : 0)>();
    fetch(step + STAGES - 1);
    if (STAGES == 1) await_fetches<0>();
    if (fetches) continue;
    int own_rows = min(STEP, run.rows - step * STEP);
    float output[16] = {};
    advance(state, output, SharedStep(step), own_rows);
    bf16* to = mixed.rows.at(run.row + step * STEP, v_column + threadIdx.x / 32 % 2 * 16);
    store_transposed(to, mixed.rows.pitch / PLANES, own_rows, output);
  }
  if (!fetches && run.row + run.rows == p.rows) {
    UNROLL for (int i = 0; i < KEY_DIM / 2; i++) p.to_carry[saved + 64 * i] = state[i];
  }
}
