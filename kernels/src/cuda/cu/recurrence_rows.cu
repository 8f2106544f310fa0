// What comes before and after a recurrence: the gated DELTA rule, or else Mamba2, whose C, B and u
// are the former's q, k and v.

constexpr int KEY_LANES = KEY_DIM / 8, VALUE_LANES = VALUE_DIM / 8;
constexpr int CONVOLVED_ROWS = 8;

// Every head of q, k and v, padded with zeros to KEY_DIM or VALUE_DIM.
struct Mixed {
  Operands rows;
  int key_heads, value_heads, key_dim, value_dim;

  DEVICE int key_column(int head) const { return (key_heads + head) * KEY_DIM; }
  DEVICE int value_column(int head) const { return 2 * key_heads * KEY_DIM + head * VALUE_DIM; }
};

struct Convolve {
  Mixed mixed;
  float2* rates;
  // The TAPS - 1 rows before the first are the end of the chunk before.
  Products channels;
  Products steps, betas;
  const Place* places;
  const float *weight, *bias, *a_log, *dt_bias;  // The bias may be null.
  int rows;
  int first_channels[3];  // of q, k and v
};

// The convolution and its SiLU, the unit norms of q and k, and each value head's decay and beta.
KERNEL(ROW_THREADS) convolve(PARAMETERS(Convolve)) {
  await_previous_kernel();
  const Mixed& mixed = p.mixed;
  int at = blockIdx.y * ROW_STEP + threadIdx.x * 8, first = blockIdx.x * CONVOLVED_ROWS;
  bool is_query = at < mixed.key_column(0), is_value = at >= mixed.value_column(0);
  int head = is_value ? (at - mixed.value_column(0)) / VALUE_DIM : at / KEY_DIM - (is_query ? 0 : mixed.key_heads);
  int column = is_value ? (at - mixed.value_column(0)) % VALUE_DIM : at % KEY_DIM;
  int dim = is_value ? mixed.value_dim : mixed.key_dim;
  bool is_inside = at < mixed.value_column(mixed.value_heads), exists = is_inside && column < dim;
  int channel = p.first_channels[is_value ? 2 : !is_query] + head * dim + column;

  Eight weights[TAPS], inputs[TAPS - 1 + CONVOLVED_ROWS], bias = exists && p.bias ? load(p.bias + channel) : Eight{};
  int earliest = first - p.places[first].position;
  UNROLL for (int i = 0; i < TAPS; i++) weights[i] = exists ? load(p.weight + channel * TAPS + 8 * i) : Eight{};
  UNROLL for (int i = 0; i < TAPS - 1 + CONVOLVED_ROWS; i++) {
    int row = first + i - (TAPS - 1);
    inputs[i] = exists && row >= earliest && row < p.rows ? p.channels.eight(row, channel) : Eight{};
  }

  UNROLL for (int i = 0; i < CONVOLVED_ROWS; i++) {
    int row = first + i;
    if (row >= p.rows) break;
    int position = p.places[row].position;
    Eight x = bias;
    UNROLL for (int tap = 0; tap < TAPS; tap++) {
      if (position < TAPS - 1 - tap) continue;
      UNROLL for (int j = 0; j < 8; j++) {
        int index = j * TAPS + tap;
        x.at[j] += weights[index / 8].at[index % 8] * inputs[i + tap].at[j];
      }
    }
    UNROLL for (int j = 0; j < 8; j++) x.at[j] = silu(x.at[j]);
    if (DELTA) {
      float unit = rsqrtf(sum_across<KEY_LANES>(x.sum_of_squares()) + 1e-6f);
      x.scale(is_value ? 1 : is_query ? unit * rsqrtf(mixed.key_dim) : unit);
    }
    if (is_inside) mixed.rows.set(row, at, x);
  }

  if (!is_value || !is_inside) return;
  for (size_t row = first + column / 8; row < min(first + CONVOLVED_ROWS, p.rows); row += VALUE_LANES) {
    float step = softplus(p.steps.one(row, head) + p.dt_bias[head]), decay = expf(-expf(p.a_log[head]) * step);
    p.rates[row * mixed.value_heads + head] = make_float2(decay, DELTA ? sigmoid(p.betas.one(row, head)) : step);
  }
}

struct GateOutputs {
  Operands out;
  Mixed mixed;
  Products z;
  const float* weight;
  float eps;
  int group_heads;  // How many heads share a norm.
};

// `norm(output) * silu(z)`, or for Mamba2 `norm(output * silu(z))`. GATE_LANES threads take a group.
KERNEL(ROW_THREADS) gate_outputs(PARAMETERS(GateOutputs)) {
  await_previous_kernel();
  const Mixed& mixed = p.mixed;
  int first_head = (blockIdx.y * ROW_THREADS + threadIdx.x) / GATE_LANES * p.group_heads;
  auto for_each_eight = [&](auto use) {
    if (first_head >= mixed.value_heads) return;
    for (int at = threadIdx.x % GATE_LANES * 8; at < p.group_heads * VALUE_DIM; at += GATE_LANES * 8) {
      int head = first_head + at / VALUE_DIM, within = at % VALUE_DIM, column = head * mixed.value_dim + within;
      if (within >= mixed.value_dim) continue;
      Eight x = mixed.rows.eight(blockIdx.x, mixed.value_column(head) + within), gated = p.z.eight(blockIdx.x, column);
      UNROLL for (int i = 0; i < 8; i++) gated.at[i] = x.at[i] * silu(gated.at[i]);
      use(DELTA ? x : gated, gated, column, DELTA ? within : column);
    }
  };
  float squares = 0;
  for_each_eight([&](Eight normed, Eight, int, int) { squares += normed.sum_of_squares(); });
  float factor = rsqrtf(sum_across<GATE_LANES>(squares) / (p.group_heads * mixed.value_dim) + p.eps);
  for_each_eight([&](Eight, Eight gated, int column, int weight_at) {
    gated.scale(factor, load(p.weight + weight_at));
    p.out.set(blockIdx.x, column, gated);
  });
}
