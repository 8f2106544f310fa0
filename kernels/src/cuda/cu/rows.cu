// Kernels that work on each token's row alone. The row is blockIdx.x.

constexpr int ROW_THREADS = 128;
constexpr int ROW_STEP = ROW_THREADS * 8;

// `low` is the table's second plane, or null.
KERNEL(ROW_THREADS) embed(float* hidden, const u32* tokens, const bf16* high, const bf16* low) {
  await_previous_kernel();
  size_t from = (size_t)tokens[blockIdx.x] * HIDDEN;
  for (int column = threadIdx.x * 8; column < HIDDEN; column += ROW_STEP) {
    Eight x = load(high + from + column);
    if (low) x += load(low + from + column);
    store(hidden + (size_t)blockIdx.x * HIDDEN + column, x);
  }
}

// With a `pitch` of 0, `terms` is a bias.
KERNEL(ROW_THREADS) add_rows(float* hidden, const float* terms, int pitch) {
  await_previous_kernel();
  float* row = hidden + (size_t)blockIdx.x * HIDDEN;
  for (int column = threadIdx.x * 8; column < HIDDEN; column += ROW_STEP) {
    Eight x = load(row + column);
    x += load(terms + (size_t)blockIdx.x * pitch + column);
    store(row + column, x);
  }
}

// `rows` picks the rows to read, unless it is null.
KERNEL(ROW_THREADS) rms_norm(
    bf16* out, int planes, const float* hidden, const u32* rows, const float* weight, float eps) {
  constexpr int STEPS = (HIDDEN + ROW_STEP - 1) / ROW_STEP;
  __shared__ float sums[ROW_THREADS / 32];
  await_previous_kernel();
  const float* row = hidden + (size_t)(rows ? rows[blockIdx.x] : blockIdx.x) * HIDDEN;

  Eight x[STEPS];
  float sum = 0;
  UNROLL for (int step = 0; step < STEPS; step++) {
    int column = step * ROW_STEP + threadIdx.x * 8;
    x[step] = column < HIDDEN ? load(row + column) : Eight{};
  }
  UNROLL for (int step = 0; step < STEPS; step++) sum += x[step].sum_of_squares();
  sum = sum_across<32>(sum);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
  __syncthreads();
  float factor = rsqrtf((sums[0] + sums[1] + sums[2] + sums[3]) / HIDDEN + eps);

  UNROLL for (int step = 0; step < STEPS; step++) {
    int column = step * ROW_STEP + threadIdx.x * 8;
    if (column >= HIDDEN) break;
    x[step].scale(factor, load(weight + column));
    store_operand(out, blockIdx.x, HIDDEN, column, x[step], planes);
  }
}

// A row of `gate_up`, like `bias` (which may be null), is `width` gates and then `width` values.
KERNEL(ROW_THREADS) silu_gate(bf16* out, const product_t* gate_up, const float* bias, int width) {
  await_previous_kernel();
  const product_t* row = gate_up + (size_t)blockIdx.x * 2 * width;
  _Pragma("unroll 2")
  for (int column = blockIdx.y * ROW_STEP + threadIdx.x * 8; column < width; column += gridDim.y * ROW_STEP) {
    Eight gate = load(row + column), up = load(row + width + column);
    if (bias) {
      gate += load(bias + column);
      up += load(bias + width + column);
    }
    UNROLL for (int i = 0; i < 8; i++) up.at[i] *= silu(gate.at[i]);
    store_operand(out, blockIdx.x, width, column, up);
  }
}
