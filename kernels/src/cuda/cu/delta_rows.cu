// What comes before and after the gated delta rule.
//
// A row of `products` is q, k and v, then z, then b and a. A row of `mixed` is every head of q, k
// and v as operands, each DELTA_DIM wide with zeros past its own width.

#if DELTA_TAPS

constexpr int DELTA_LANES = DELTA_DIM / 8;
constexpr int CONVOLVED_ROWS = 8;

// Mirrors `Layout` in blocks/delta.rs.
struct DeltaLayout {
  int key_heads, value_heads, key_dim, value_dim;
  // In a row of products.
  int z, b, a, pitch;

  DEVICE int heads() const { return 2 * key_heads + value_heads; }
  DEVICE int mixed_width() const { return heads() * DELTA_DIM; }
};

// The convolution and its SiLU, the unit norms of q and k, and each value head's decay and beta.
// The DELTA_TAPS - 1 rows before `products` are the end of the chunk before.
KERNEL(ROW_THREADS) convolve(
    bf16* mixed, float2* rates, const product_t* products, const u32* positions, int rows,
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
    if (head < layout.heads()) store_operand(mixed, row, layout.mixed_width(), head * DELTA_DIM + column, x);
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

// `norm(output) * silu(z)` for each value head, as operands for out_proj.
KERNEL(ROW_THREADS) gate_outputs(
    bf16* out, const bf16* mixed, const product_t* products, const float* weight, float eps, DeltaLayout layout) {
  await_previous_kernel();
  size_t row = blockIdx.x;
  int head = (blockIdx.y * ROW_THREADS + threadIdx.x) / DELTA_LANES, column = threadIdx.x % DELTA_LANES * 8;
  bool exists = head < layout.value_heads && column < layout.value_dim;
  Eight x = {}, z = {};
  if (exists) {
    const bf16* from = mixed + row * PLANES * layout.mixed_width() + (2 * layout.key_heads + head) * DELTA_DIM + column;
    x = load(from);
    if (EXACT) x += load(from + layout.mixed_width());
    z = load(products + row * layout.pitch + layout.z + head * layout.value_dim + column);
  }
  float factor = rsqrtf(sum_across<DELTA_LANES>(x.sum_of_squares()) / layout.value_dim + eps);
  if (!exists) return;
  x.scale(factor, load(weight + column));
  UNROLL for (int i = 0; i < 8; i++) x.at[i] *= silu(z.at[i]);
  store_operand(out, row, layout.value_heads * layout.value_dim, head * layout.value_dim + column, x);
}

#endif
