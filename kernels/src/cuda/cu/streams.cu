// Hyper-connections, between STREAMS residual streams.

struct ReadStreams {
  float* out;  // This may be the first stream.
  const float* streams;
  // For each row, the branch's weight in each stream and then each stream's in each. Or null.
  float* mixing;
  PairedRows products;
  const float *scales, *base;
  float eps;
  int width, out_pitch, iterations;
};

// Makes the rows and the columns of `exp(mix)` add up to about 1. A lane takes one line of either.
DEVICE void sinkhorn(float* mix, float eps, int iterations) {
  int line = threadIdx.x;
  auto divide = [&](int between_lines, int within_line) {
    __syncwarp();
    if (line >= STREAMS) return;
    float total = 0, *cells = mix + line * between_lines;
    UNROLL for (int i = 0; i < STREAMS; i++) total += cells[i * within_line];
    UNROLL for (int i = 0; i < STREAMS; i++) cells[i * within_line] /= total + eps;
  };
  if (line < STREAMS) {
    float peak = -3e38f, total = 0, *row = mix + line * STREAMS;
    UNROLL for (int i = 0; i < STREAMS; i++) peak = fmaxf(peak, row[i]);
    UNROLL for (int i = 0; i < STREAMS; i++) total += expf(row[i] - peak);
    UNROLL for (int i = 0; i < STREAMS; i++) row[i] = expf(row[i] - peak) / total + eps;
  }
  divide(1, STREAMS);
  for (int i = 1; i < iterations; i++) {
    divide(STREAMS, 1);
    divide(1, STREAMS);
  }
  __syncwarp();
}

// Writes the streams' weighted sum, and how they are to be mixed afterwards.
KERNEL(ROW_THREADS) read_streams(PARAMETERS(ReadStreams)) {
  __shared__ float values[STREAMS * (STREAMS + 2)];
  await_previous_kernel();
  size_t row = blockIdx.x;
  int own = threadIdx.x;
  if (own < (p.mixing ? STREAMS * (STREAMS + 2) : STREAMS)) {
    float value = p.products.one(row, own) * p.scales[own] + p.base[own];
    values[own] = own < STREAMS ? sigmoid(value) + p.eps : own < 2 * STREAMS ? 2 * sigmoid(value) : value;
  }
  __syncthreads();
  if (p.mixing && own < 32) {
    constexpr int COUNT = STREAMS * (STREAMS + 1);
    sinkhorn(values + 2 * STREAMS, p.eps, p.iterations);
    for (int i = own; i < COUNT; i += 32) p.mixing[row * COUNT + i] = values[STREAMS + i];
  }
  for (int column = own * 8; column < p.width; column += ROW_STEP) {
    Eight sum = {};
    UNROLL for (int i = 0; i < STREAMS; i++) sum.add_scaled(values[i], load(p.streams + (row * STREAMS + i) * p.width + column));
    store(p.out + row * p.out_pitch + column, sum);
  }
}

struct WriteStreams {
  float* streams;
  const float *branch, *mixing;
  int width;
};

KERNEL(ROW_THREADS) write_streams(PARAMETERS(WriteStreams)) {
  await_previous_kernel();
  size_t row = blockIdx.x;
  int column = blockIdx.y * ROW_STEP + threadIdx.x * 8;
  if (column >= p.width) return;
  const float* mixing = p.mixing + row * STREAMS * (STREAMS + 1);
  float* streams = p.streams + row * STREAMS * p.width + column;
  Eight terms[1 + STREAMS] = {load(p.branch + row * p.width + column)};
  UNROLL for (int from = 0; from < STREAMS; from++) terms[1 + from] = load(streams + from * p.width);
  UNROLL for (int to = 0; to < STREAMS; to++) {
    Eight sum = {};
    UNROLL for (int from = 0; from <= STREAMS; from++) sum.add_scaled(mixing[from * STREAMS + to], terms[from]);
    store(streams + to * p.width, sum);
  }
}
