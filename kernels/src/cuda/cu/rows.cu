// Kernels that work on each token's row alone.

struct Embed {
  float* out;
  const u32* tokens;
  const bf16 *high, *low;  // The second plane may be null.
  int width, streams;
  float scale;
};

KERNEL(ROW_THREADS) embed(PARAMETERS(Embed)) {
  await_previous_kernel();
  size_t from = (size_t)p.tokens[blockIdx.x] * p.width;
  for (int column = threadIdx.x * 8; column < p.width; column += ROW_STEP) {
    Eight x = load(p.high + from + column);
    if (p.low) x += load(p.low + from + column);
    x.scale(p.scale);
    for (int stream = 0; stream < p.streams; stream++) {
      store(p.out + ((size_t)blockIdx.x * p.streams + stream) * p.width + column, x);
    }
  }
}

// Rows of fp32, after an RMSNorm unless its weight is null.
struct NormedRows {
  const float* values;
  const float* weight;
  float eps;
  int pitch, width;

  // Calls `use(column, values)` for this thread's share of a row. The second reading finds it in L1.
  template <typename Use> DEVICE void each(size_t row, Use use) const {
    const float* own = values + row * pitch;
    float factor = 0;
    if (weight) {
      _Pragma("unroll 4")
      for (int column = threadIdx.x * 8; column < width; column += ROW_STEP) factor += load(own + column).sum_of_squares();
      factor = rsqrtf(sum_across_threads<ROW_THREADS>(factor) / width + eps);
    }
    _Pragma("unroll 2")
    for (int column = threadIdx.x * 8; column < width; column += ROW_STEP) {
      Eight x = load(own + column);
      if (weight) x.scale(factor, load(weight + column));
      use(column, x);
    }
  }
};

struct RoundRows {
  Operands out;
  NormedRows from;
  const u32* picks;  // The rows to read, or null for consecutive ones.
};

KERNEL(ROW_THREADS) round_rows(PARAMETERS(RoundRows)) {
  await_previous_kernel();
  p.from.each(p.picks ? p.picks[blockIdx.x] : blockIdx.x, [&](int column, Eight x) { p.out.set(blockIdx.x, column, x); });
}

struct CoarsenRows {
  Operands rows;
  int width;
  float step;
};

// The twin of `coarsen` in rounding.rs.
KERNEL(ROW_THREADS) coarsen_rows(PARAMETERS(CoarsenRows)) {
  await_previous_kernel();
  for (int column = threadIdx.x * 8; column < p.width; column += ROW_STEP) {
    Eight x = p.rows.eight(blockIdx.x, column);
    UNROLL for (int i = 0; i < 8; i++) {
      float unit = __uint_as_float(__float_as_uint(x.at[i]) & 0x7f800000) * p.step;
      if (unit > 0) x.at[i] = rintf(x.at[i] / unit) * unit;
    }
    p.rows.set(blockIdx.x, column, x);
  }
}

// `out = kept * out + factor * from`. If `kept` is 0, `out` is not read.
struct AddRows {
  float* out;
  NormedRows from;
  float kept, factor;
};

KERNEL(ROW_THREADS) add_rows(PARAMETERS(AddRows)) {
  await_previous_kernel();
  float* row = p.out + (size_t)blockIdx.x * p.from.width;
  p.from.each(blockIdx.x, [&](int column, Eight x) {
    x.scale(p.factor);
    if (p.kept != 0) x.add_scaled(p.kept, load(row + column));
    store(row + column, x);
  });
}

struct GateRows {
  Operands rows;
  Products gates;
  int width;
};

// Multiplies by the gates' sigmoids, in place.
KERNEL(ROW_THREADS) gate_rows(PARAMETERS(GateRows)) {
  await_previous_kernel();
  int column = blockIdx.y * ROW_STEP + threadIdx.x * 8;
  if (column >= p.width) return;
  Eight x = p.rows.eight(blockIdx.x, column), gate = p.gates.eight(blockIdx.x, column);
  UNROLL for (int i = 0; i < 8; i++) x.at[i] *= sigmoid(gate.at[i]);
  p.rows.set(blockIdx.x, column, x);
}

// Each head of `out` starts with `first_dim` products, has `second_dim` operands from `second_at`
// on, and is zeros elsewhere. A stride is the way from one head's part to the next one's.
struct JoinHeads {
  Operands out;
  Products first;
  Operands second;
  int heads, dim, first_dim, first_stride, second_at, second_dim, second_stride;
};

KERNEL(ROW_THREADS) join_heads(PARAMETERS(JoinHeads)) {
  await_previous_kernel();
  _Pragma("unroll 4")
  for (int at = blockIdx.y * ROW_STEP + threadIdx.x * 8; at < p.heads * p.dim; at += gridDim.y * ROW_STEP) {
    int head = at / p.dim, column = at % p.dim;
    Eight x = {};
    if (column < p.first_dim) {
      x = p.first.eight(blockIdx.x, head * p.first_stride + column);
    } else if ((u32)(column - p.second_at) < p.second_dim) {
      x = p.second.eight(blockIdx.x, head * p.second_stride + column - p.second_at);
    }
    p.out.set(blockIdx.x, at, x);
  }
}
