// From products to attention's operands in one pass: bias, norm, RoPE and scale, for up to three
// sets of heads that are DIM wide. LANES threads hold a head.
//
// PAIRS pairs turn, from column OFFSET on, and are neighbours if INTERLEAVED. With IN_PLACE, a set is
// read from where it is written.

enum NormKind { BEFORE_ROPE, AFTER_ROPE, OVER_ALL_HEADS, CENTERED };

constexpr int THREADS = LANES > ROW_THREADS ? LANES : ROW_THREADS;

struct HeadSet {
  Operands out;
  Products from;
  const float *weight, *shift;  // of the norm, or null
  float eps, beta;
  int count;
  int out_dim;  // Heads are padded with zeros to this width.
  int rotates, period;
};

struct PrepareHeads {
  HeadSet sets[3];
  const Place* places;       // A row whose position is negative is skipped.
  const float* frequencies;  // PAIRS, and as many again for sequences longer than `short_length`
  const u32* axes;           // for each pair, or null for the first
  float attention_factor;
  int short_length;
};

// The angle is rounded to fp32, as in transformers, and only then reduced, in fp64.
DEVICE void sine_and_cosine(float angle, float* sine, float* cosine) {
  double turns = angle * 0.15915494309189535;
  sincospif(2 * (float)(turns - rint(turns)), sine, cosine);
}

// Gives each column of a head its own factor, and its partner's.
DEVICE void fill_turns(float* cosines, float* sines, const PrepareHeads& p, const Place& place) {
  for (int column = threadIdx.x; column < 8 * LANES; column += THREADS) {
    int i = column - OFFSET;
    float sine = 0, cosine = 1;
    if (i >= 0 && i < 2 * PAIRS) {
      bool is_first = INTERLEAVED ? i % 2 == 0 : i < PAIRS;
      int pair = INTERLEAVED ? i / 2 : is_first ? i : i - PAIRS, axis = p.axes ? p.axes[pair] : 0;
      float radians = p.frequencies[pair + (place.length > p.short_length ? PAIRS : 0)];
      sine_and_cosine((axis == 0 ? place.axes[0] : axis == 1 ? place.axes[1] : place.axes[2]) * radians, &sine, &cosine);
      sine *= is_first ? -p.attention_factor : p.attention_factor;
      cosine *= p.attention_factor;
    }
    sines[column] = sine;
    cosines[column] = cosine;
  }
  __syncthreads();
}

// For each element, the other one of its pair.
DEVICE Eight partners(const Eight& x, int column) {
  constexpr bool ALIGNED = PAIRS % 8 == 0 && OFFSET % 8 == 0;
  auto distance = [](int column) {
    int i = column - OFFSET;
    return i < 0 || i >= 2 * PAIRS ? 0 : INTERLEAVED ? 1 - i % 2 * 2 : i < PAIRS ? PAIRS : -PAIRS;
  };
  Eight other;
  if constexpr (INTERLEAVED && OFFSET % 2 == 0) {
    UNROLL for (int i = 0; i < 8; i++) other.at[i] = x.at[i ^ 1];
  } else if constexpr (ALIGNED && LANES <= 32) {
    int lane = threadIdx.x % 32 + distance(column) / 8;
    UNROLL for (int i = 0; i < 8; i++) other.at[i] = __shfl_sync(WARP, x.at[i], lane);
  } else {
    __shared__ __align__(16) float all[8 * THREADS];
    __syncthreads();
    store(all + 8 * threadIdx.x, x);
    __syncthreads();
    UNROLL for (int i = 0; i < 8; i++) other.at[i] = all[8 * threadIdx.x + i + distance(column + i)];
  }
  return other;
}

// Goes through one set of a row, as many heads at once as the block holds.
DEVICE void prepare_set(const HeadSet& set, Eight next, int position, const float* cosines, const float* sines) {
  int column = threadIdx.x % LANES * 8;
  float whole = 0;
  if (NORM == OVER_ALL_HEADS && set.weight) {
    for (int at = threadIdx.x * 8; at < set.count * DIM; at += THREADS * 8) whole += set.from.eight(blockIdx.x, at).sum_of_squares();
    whole = sum_across_threads<THREADS>(whole) / (set.count * DIM);
  }

  for (int first = 0; first < set.count; first += THREADS / LANES) {
    int head = first + threadIdx.x / LANES, later = head + THREADS / LANES;
    bool exists = head < set.count && column < DIM;
    Eight x = next;
    next = {};
    if (later < set.count && column < DIM) {
      next = IN_PLACE ? set.out.eight(blockIdx.x, later * DIM + column) : set.from.eight(blockIdx.x, later * DIM + column);
    }

    auto normalize = [&] {
      if (NORM == CENTERED) {
        float mean = 0;
        UNROLL for (int i = 0; i < 8; i++) mean += x.at[i];
        mean = sum_across_threads<LANES>(mean) / DIM;
        UNROLL for (int i = 0; i < 8; i++) x.at[i] -= exists ? mean : 0;
      }
      float mean_square = NORM == OVER_ALL_HEADS ? whole : sum_across_threads<LANES>(x.sum_of_squares()) / DIM;
      if (!exists) return;
      x.scale(rsqrtf(mean_square + set.eps), load(set.weight + (NORM == OVER_ALL_HEADS ? head * DIM : 0) + column));
      if (NORM == CENTERED) x += load(set.shift + column);
    };
    if (set.weight && NORM != AFTER_ROPE) normalize();
    if (PAIRS > 0 && set.rotates) {
      Eight other = partners(x, column), cosine = load(cosines + column), sine = load(sines + column);
      UNROLL for (int i = 0; i < 8; i++) x.at[i] = x.at[i] * cosine.at[i] + other.at[i] * sine.at[i];
    }
    if (set.weight && NORM == AFTER_ROPE) normalize();
    if (set.period) x.scale(1 + set.beta * log1pf(position / set.period));
    if (head < set.count && column < set.out_dim) set.out.set(blockIdx.x, head * set.out_dim + column, x);
  }
}

// One block for each row, with SETS sets.
KERNEL(THREADS, 1152 / THREADS) prepare_heads(PARAMETERS(PrepareHeads)) {
  __shared__ __align__(16) float cosines[8 * LANES], sines[8 * LANES];
  await_previous_kernel();
  int head = threadIdx.x / LANES, column = threadIdx.x % LANES * 8;
  Eight first[SETS] = {};
  UNROLL for (int i = 0; i < SETS; i++) {
    const HeadSet& set = p.sets[i];
    if (head >= set.count || column >= DIM) continue;
    first[i] = IN_PLACE ? set.out.eight(blockIdx.x, head * DIM + column) : set.from.eight(blockIdx.x, head * DIM + column);
  }
  Place place = p.places[blockIdx.x];
  if (place.position < 0) return;
  if constexpr (PAIRS > 0) fill_turns(cosines, sines, p, place);
  UNROLL for (int i = SETS - 1; i >= 0; i--) prepare_set(p.sets[i], first[i], place.position, cosines, sines);
}
