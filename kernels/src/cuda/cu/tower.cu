// What a vision tower needs beyond a language model's kernels.

struct PadPatches {
  Operands out;
  const float* values;
  int width, padded;
};

// Turns rows of `width` values into operands, padded with zeros to `padded`.
KERNEL(ROW_THREADS) pad_patches(PARAMETERS(PadPatches)) {
  await_previous_kernel();
  const float* row = p.values + (size_t)blockIdx.x * p.width;
  for (int column = threadIdx.x * 8; column < p.padded; column += ROW_STEP) {
    Eight x;
    UNROLL for (int i = 0; i < 8; i++) x.at[i] = column + i < p.width ? row[column + i] : 0;
    p.out.set(blockIdx.x, column, x);
  }
}

struct EmbedPlaces {
  float* out;
  const float* table;
  const Place* places;  // The axes are a patch's row and column, and the length is the image's area.
  int width, side;
};

// Stretches `side` × `side` learned positions bilinearly over an image. The third axis is its width.
KERNEL(ROW_THREADS) embed_places(PARAMETERS(EmbedPlaces)) {
  await_previous_kernel();
  Place place = p.places[blockIdx.x];
  int columns = place.axes[2], rows = place.length / columns;
  float down = (float)(place.axes[0] * (p.side - 1)) / max(rows - 1, 1);
  float across = (float)(place.axes[1] * (p.side - 1)) / max(columns - 1, 1);
  int top = (int)down, left = (int)across;
  for (int column = threadIdx.x * 8; column < p.width; column += ROW_STEP) {
    Eight sum = {};
    UNROLL for (int corner = 0; corner < 4; corner++) {
      int below = corner / 2, right = corner % 2;
      float weight = (below ? down - top : 1 - (down - top)) * (right ? across - left : 1 - (across - left));
      size_t learned = min(top + below, p.side - 1) * p.side + min(left + right, p.side - 1);
      sum.add_scaled(weight, load(p.table + learned * p.width + column));
    }
    store(p.out + (size_t)blockIdx.x * p.width + column, sum);
  }
}

struct LayerNormRows {
  Operands out;
  const float *rows, *weight, *bias;
  float eps;
  int width;
};

// Normalizes runs of `width`. Each gridDim.y of them, end to end, make one row.
KERNEL(ROW_THREADS) layer_norm_rows(PARAMETERS(LayerNormRows)) {
  await_previous_kernel();
  const float* run = p.rows + ((size_t)blockIdx.x * gridDim.y + blockIdx.y) * p.width;
  float sum = 0, squares = 0;
  for (int i = threadIdx.x; i < p.width; i += ROW_THREADS) sum += run[i];
  float mean = sum_across_threads<ROW_THREADS>(sum) / p.width;
  for (int i = threadIdx.x; i < p.width; i += ROW_THREADS) squares += (run[i] - mean) * (run[i] - mean);
  float factor = rsqrtf(sum_across_threads<ROW_THREADS>(squares) / p.width + p.eps);

  for (int column = threadIdx.x * 8; column < p.width; column += ROW_STEP) {
    Eight x = load(run + column);
    UNROLL for (int i = 0; i < 8; i++) x.at[i] -= mean;
    x.scale(factor, load(p.weight + column));
    x += load(p.bias + column);
    p.out.set(blockIdx.x, blockIdx.y * p.width + column, x);
  }
}
