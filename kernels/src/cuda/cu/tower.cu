// What a vision tower needs beyond a language model's kernels. It has a module of its own, in which
// HIDDEN and the heads are the tower's. The row is blockIdx.x.

#if TOWER

// Turns rows of `width` values into operands, padded with zeros to `padded`.
KERNEL(ROW_THREADS) pad_patches(bf16* out, const float* values, int width, int padded) {
  await_previous_kernel();
  const float* row = values + (size_t)blockIdx.x * width;
  for (int column = threadIdx.x * 8; column < padded; column += ROW_STEP) {
    Eight x;
    UNROLL for (int i = 0; i < 8; i++) x.at[i] = column + i < width ? row[column + i] : 0;
    store_operand(out, blockIdx.x, padded, column, x);
  }
}

// Stretches `side` × `side` learned positions bilinearly over `rows` × `columns` patches.
KERNEL(ROW_THREADS) embed_places(
    float* hidden, const float* table, const uint3* places, int side, int rows, int columns) {
  await_previous_kernel();
  uint3 place = places[blockIdx.x];
  float down = (float)(place.x * (side - 1)) / max(rows - 1, 1);
  float across = (float)(place.y * (side - 1)) / max(columns - 1, 1);
  int top = (int)down, left = (int)across;
  for (int column = threadIdx.x * 8; column < HIDDEN; column += ROW_STEP) {
    Eight sum = {};
    UNROLL for (int corner = 0; corner < 4; corner++) {
      int below = corner / 2, right = corner % 2;
      float weight = (below ? down - top : 1 - (down - top)) * (right ? across - left : 1 - (across - left));
      size_t learned = min(top + below, side - 1) * side + min(left + right, side - 1);
      Eight x = load(table + learned * HIDDEN + column);
      UNROLL for (int i = 0; i < 8; i++) sum.at[i] += weight * x.at[i];
    }
    store(hidden + (size_t)blockIdx.x * HIDDEN + column, sum);
  }
}

// `sums` has a place for each warp, and serves once.
DEVICE float sum_across_block(float x, float* sums) {
  x = sum_across<32>(x);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = x;
  __syncthreads();
  return sums[0] + sums[1] + sums[2] + sums[3];
}

// Normalizes rows of `width`. Each `joined` of them, end to end, make one row of `out`.
KERNEL(ROW_THREADS) layer_norm(
    bf16* out, const float* hidden, const float* weight, const float* bias, float eps, int width, int joined) {
  __shared__ float sums[2][ROW_THREADS / 32];
  await_previous_kernel();
  const float* row = hidden + (size_t)blockIdx.x * width;
  float sum = 0, squares = 0;
  for (int i = threadIdx.x; i < width; i += ROW_THREADS) sum += row[i];
  float mean = sum_across_block(sum, sums[0]) / width;
  for (int i = threadIdx.x; i < width; i += ROW_THREADS) squares += (row[i] - mean) * (row[i] - mean);
  float factor = rsqrtf(sum_across_block(squares, sums[1]) / width + eps);

  for (int column = threadIdx.x * 8; column < width; column += ROW_STEP) {
    Eight x = load(row + column);
    UNROLL for (int i = 0; i < 8; i++) x.at[i] -= mean;
    x.scale(factor, load(weight + column));
    x += load(bias + column);
    store_operand(out, blockIdx.x / joined, joined * width, blockIdx.x % joined * width + column, x);
  }
}

// `bias` may be null. (1 + tanh(y)) / 2 is sigmoid(2y).
KERNEL(ROW_THREADS) gelu(bf16* out, const product_t* products, const float* bias, int width, int by_tanh) {
  await_previous_kernel();
  for (int column = threadIdx.x * 8; column < width; column += ROW_STEP) {
    Eight x = load(products + (size_t)blockIdx.x * width + column);
    if (bias) x += load(bias + column);
    UNROLL for (int i = 0; i < 8; i++) {
      float y = x.at[i];
      x.at[i] *= by_tanh ? sigmoid(1.5957691216f * (y + 0.044715f * y * y * y)) : normcdff(y);
    }
    store_operand(out, blockIdx.x, width, column, x);
  }
}

KERNEL(ROW_THREADS) add_bias(float* rows, const float* bias, int width) {
  await_previous_kernel();
  for (int i = threadIdx.x; i < width; i += ROW_THREADS) rows[(size_t)blockIdx.x * width + i] += bias[i];
}

#endif
