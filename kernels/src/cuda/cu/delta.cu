// The gated delta rule, in fp32 at both precisions.
//
// A row of `products` is q, k and v, then z, then b and a. A row of `mixed` is every head of q, k
// and v, each DELTA_DIM wide with zeros past its own width.

#if DELTA_TAPS

constexpr int DELTA_LANES = DELTA_DIM / 8;
constexpr int CONVOLVED_ROWS = 8;

// Mirrors `Layout` in blocks/delta.rs.
struct DeltaLayout {
  int key_heads, value_heads, key_dim, value_dim;
  // In a row of products.
  int z, b, a, pitch;

  DEVICE int heads() const { return 2 * key_heads + value_heads; }
};

// The convolution and its SiLU, the unit norms of q and k, and each value head's decay and beta.
// The DELTA_TAPS - 1 rows before `products` are the end of the chunk before.
KERNEL(ROW_THREADS) convolve(
    float* mixed, float2* rates, const product_t* products, const u32* positions, int rows,
    const float* conv, const float* a_log, const float* dt_bias, DeltaLayout layout) {
  await_previous_kernel();
  int head = (blockIdx.y * ROW_THREADS + threadIdx.x) / DELTA_LANES, column = threadIdx.x % DELTA_LANES * 8;
  int value_head = head - 2 * layout.key_heads, first = blockIdx.x * CONVOLVED_ROWS;
  bool exists = head < layout.heads() && column < (value_head < 0 ? layout.key_dim : layout.value_dim);
  int channel = min(head, 2 * layout.key_heads) * layout.key_dim + max(value_head, 0) * layout.value_dim + column;

  Eight weights[DELTA_TAPS], inputs[DELTA_TAPS - 1 + CONVOLVED_ROWS];
  int earliest = first - (int)positions[first];
  UNROLL for (int i = 0; i < DELTA_TAPS; i++) weights[i] = exists ? load(conv + channel * DELTA_TAPS + 8 * i) : Eight{};
  UNROLL for (int i = 0; i < DELTA_TAPS - 1 + CONVOLVED_ROWS; i++) {
    long long row = first + i - (DELTA_TAPS - 1);
    inputs[i] = exists && row >= earliest && row < rows ? load(products + row * layout.pitch + channel) : Eight{};
  }

  UNROLL for (int i = 0; i < CONVOLVED_ROWS; i++) {
    size_t row = first + i;
    if (row >= rows) break;
    int position = positions[row];
    Eight x = {};
    UNROLL for (int tap = 0; tap < DELTA_TAPS; tap++) {
      if (position < DELTA_TAPS - 1 - tap) continue;
      UNROLL for (int j = 0; j < 8; j++) {
        int at = j * DELTA_TAPS + tap;
        x.at[j] += weights[at / 8].at[at % 8] * inputs[i + tap].at[j];
      }
    }
    UNROLL for (int j = 0; j < 8; j++) x.at[j] = silu(x.at[j]);
    float unit = rsqrtf(sum_across<DELTA_LANES>(x.sum_of_squares()) + 1e-6f);
    float factor = value_head >= 0 ? 1 : head < layout.key_heads ? unit * rsqrtf(layout.key_dim) : unit;
    UNROLL for (int j = 0; j < 8; j++) x.at[j] *= factor;
    if (head < layout.heads()) store(mixed + (row * layout.heads() + head) * DELTA_DIM + column, x);
  }

  if (value_head < 0 || value_head >= layout.value_heads) return;
  for (size_t row = first + column / 8; row < min(first + CONVOLVED_ROWS, rows); row += DELTA_LANES) {
    const product_t* own = products + row * layout.pitch + value_head;
    float step = widen(own[layout.a]) + dt_bias[value_head];
    step = step > 20 ? step : log1pf(expf(step));
    float decay = expf(-expf(a_log[value_head]) * step);
    rates[row * layout.value_heads + value_head] = make_float2(decay, sigmoid(widen(own[layout.b])));
  }
}

// The state's columns are independent, so a block takes 32 of one head's through one sequence, token
// by token, with the state in registers. Sixteen lanes share two columns. Outputs replace `v`.
constexpr int STATE_COLUMNS = 32, STATE_ROWS = DELTA_DIM / 16;
constexpr int DELTA_THREADS = 256, DELTA_TOKENS = 16;

struct __align__(16) DeltaToken {
  float q[DELTA_DIM], k[DELTA_DIM], v[STATE_COLUMNS];
  float2 rates;
};

// A run is the part of a sequence in this chunk. One that began earlier starts from `carried`, and
// the chunk's last leaves its state in `to_carry`.
KERNEL(DELTA_THREADS) delta_rule(
    float* mixed, const float2* rates, const Tile* runs, int rows,
    const float2* carried, float2* to_carry, DeltaLayout layout) {
  auto tokens = (DeltaToken (*)[DELTA_TOKENS])dynamic_shared;
  await_previous_kernel();
  Tile run = runs[blockIdx.y];
  int head = blockIdx.x / (DELTA_DIM / STATE_COLUMNS), key_head = head / (layout.value_heads / layout.key_heads);
  int v_offset = 2 * layout.key_heads * DELTA_DIM + blockIdx.x * STATE_COLUMNS;
  size_t pitch = layout.heads() * DELTA_DIM;
  mixed += run.row * pitch;
  rates += (size_t)run.row * layout.value_heads + head;
  int part = threadIdx.x % 16, pair = threadIdx.x / 16;

  // Past the run's end come tokens that leave the state alone.
  auto fetch = [&](int first, DeltaToken* to) {
    bool exists = first + pair < run.rows;
    size_t row = exists ? first + pair : 0;
    const float* from = mixed + row * pitch + 4 * part;
    UNROLL for (int i = 0; i < DELTA_DIM; i += 64) {
      const float* q = from + key_head * DELTA_DIM + i;
      fetch_chunk(shared_address(to[pair].q + i + 4 * part), q, exists);
      fetch_chunk(shared_address(to[pair].k + i + 4 * part), q + layout.key_heads * DELTA_DIM, exists);
    }
    if (4 * part < STATE_COLUMNS) fetch_chunk(shared_address(to[pair].v + 4 * part), from + v_offset, exists);
    if (part == 0 && !exists) to[pair].rates = make_float2(1, 0);
    if (part == 0 && exists) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 8;"
                   :: "r"(shared_address(&to[pair].rates)), "l"(rates + row * layout.value_heads) : "memory");
    }
    commit_fetches();
  };
  auto own_rows = [&](const float* vector, float (&to)[STATE_ROWS]) {
    UNROLL for (int i = 0; i < STATE_ROWS; i += 4) *(float4*)&to[i] = *(const float4*)&vector[16 * i + 4 * part];
  };

  float2 state[STATE_ROWS];
  size_t saved = (size_t)blockIdx.x * STATE_ROWS * DELTA_THREADS + threadIdx.x;
  UNROLL for (int i = 0; i < STATE_ROWS; i++) {
    state[i] = run.position > 0 ? carried[saved + DELTA_THREADS * i] : make_float2(0, 0);
  }
  auto dot = [&](const float (&vector)[STATE_ROWS]) {
    float2 sum = {};
    UNROLL for (int i = 0; i < STATE_ROWS; i++) {
      sum = make_float2(fmaf(vector[i], state[i].x, sum.x), fmaf(vector[i], state[i].y, sum.y));
    }
    return sum;
  };
  // The upper eight lanes sum for the second column, and the lower for the first.
  bool upper = part >= 8;
  auto halve = [&](float2 sums) {
    return (upper ? sums.y : sums.x) + __shfl_xor_sync(WARP, upper ? sums.x : sums.y, 8);
  };

  fetch(0, tokens[0]);
  for (int first = 0; first < run.rows; first += DELTA_TOKENS) {
    await_fetches<0>();
    const DeltaToken* batch = tokens[first / DELTA_TOKENS % 2];
    fetch(first + DELTA_TOKENS, tokens[(first / DELTA_TOKENS + 1) % 2]);
    UNROLL for (int eight = 0; eight < DELTA_TOKENS; eight += 8) {
      float outputs[8];
      UNROLL for (int t = 0; t < 8; t++) {
        const DeltaToken& token = batch[eight + t];
        __align__(16) float q[STATE_ROWS], k[STATE_ROWS];
        own_rows(token.k, k);
        own_rows(token.q, q);
        float decay = token.rates.x, beta = token.rates.y;
        float2 v = *(const float2*)&token.v[2 * pair], known = dot(k);
        float2 change = make_float2(beta * (v.x - decay * sum_across<16>(known.x)),
                                    beta * (v.y - decay * sum_across<16>(known.y)));
        UNROLL for (int i = 0; i < STATE_ROWS; i++) {
          state[i] = make_float2(fmaf(k[i], change.x, decay * state[i].x), fmaf(k[i], change.y, decay * state[i].y));
        }
        outputs[t] = halve(dot(q));
      }
      // Sums over eight lanes for eight tokens at once, leaving each lane with one token's.
      UNROLL for (int half = 4; half > 0; half /= 2) {
        UNROLL for (int t = 0; t < half; t++) {
          float kept = part & half ? outputs[t + half] : outputs[t];
          float sent = part & half ? outputs[t] : outputs[t + half];
          outputs[t] = kept + __shfl_xor_sync(WARP, sent, half);
        }
      }
      int row = first + eight + part % 8;
      if (row < run.rows) mixed[row * pitch + v_offset + 2 * pair + upper] = outputs[0];
    }
  }
  await_fetches<0>();
  if (run.row + run.rows == rows) {
    UNROLL for (int i = 0; i < STATE_ROWS; i++) to_carry[saved + DELTA_THREADS * i] = state[i];
  }
}

// `norm(output) * silu(z)` for each value head, as operands for out_proj.
KERNEL(ROW_THREADS) gate_outputs(
    bf16* out, const float* mixed, const product_t* products, const float* weight, float eps, DeltaLayout layout) {
  await_previous_kernel();
  size_t row = blockIdx.x;
  int head = (blockIdx.y * ROW_THREADS + threadIdx.x) / DELTA_LANES, column = threadIdx.x % DELTA_LANES * 8;
  bool exists = head < layout.value_heads && column < layout.value_dim;
  Eight x = {}, z = {};
  if (exists) {
    x = load(mixed + (row * layout.heads() + 2 * layout.key_heads + head) * DELTA_DIM + column);
    z = load(products + row * layout.pitch + layout.z + head * layout.value_dim + column);
  }
  float factor = rsqrtf(sum_across<DELTA_LANES>(x.sum_of_squares()) / layout.value_dim + eps);
  if (!exists) return;
  x.scale(factor, load(weight + column));
  UNROLL for (int i = 0; i < 8; i++) x.at[i] *= silu(z.at[i]);
  store_operand(out, row, layout.value_heads * layout.value_dim, head * layout.value_dim + column, x);
}

#endif
