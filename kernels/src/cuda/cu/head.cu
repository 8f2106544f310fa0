// Folds a slice of each readout's logits into its running summary, so that no whole row is stored.

constexpr int HEAD_THREADS = 1024;
constexpr int MAX_CANDIDATES = 2 * HEAD_THREADS;
constexpr float LOWEST = -3.0e38f;

struct __align__(16) Query {
  u32 first_chosen, end_chosen;
  float inverse_temperature;
  u32 unused;
};

// Σ exp(logit - peak), as it is and tempered.
struct __align__(16) Sums {
  float peak, plain, tempered, unused;

  DEVICE void raise(float higher, float inverse_temperature) {
    plain *= expf(peak - higher);
    tempered *= expf((peak - higher) * inverse_temperature);
    peak = higher;
  }

  DEVICE void merge_across_warp(float inverse_temperature) {
    raise(max_across<32>(peak), inverse_temperature);
    plain = sum_across<32>(plain);
    tempered = sum_across<32>(tempered);
  }
};

// A bitonic sort, best first, by the whole block. Pads with zeros to a power of two.
DEVICE void sort(u64* ranks, int count) {
  int size = 2;
  while (size < count) size *= 2;
  for (int i = count + threadIdx.x; i < size; i += HEAD_THREADS) ranks[i] = 0;
  __syncthreads();
  for (int run = 2; run <= size; run *= 2) {
    for (int gap = run / 2; gap > 0; gap /= 2) {
      int i = 2 * threadIdx.x - (threadIdx.x & (gap - 1));
      if (i < size) {
        u64 a = ranks[i], b = ranks[i + gap];
        if ((a < b) == ((i & run) == 0)) {
          ranks[i] = b;
          ranks[i + gap] = a;
        }
      }
      __syncthreads();
    }
  }
}

struct FoldLogits {
  Sums* sums;
  u64* best;
  float* chosen_logits;
  // Those of `columns` tokens from `first_id` on. The slice that starts at id 0 comes first.
  const float* logits;
  const Query* queries;
  const u32* chosen_ids;
  int pitch, columns, top;
  u32 first_id;
  float softcap;  // or 0
};

// Each readout has gridDim.y blocks, each with a summary of its own share of the logits.
KERNEL(HEAD_THREADS) fold_logits(PARAMETERS(FoldLogits)) {
  auto [all_sums, all_best, chosen_logits, logits, queries, chosen_ids, pitch, columns, top, first_id, softcap] = p;
  __shared__ u64 candidates[MAX_CANDIDATES];
  __shared__ Sums warp_sums[32];
  __shared__ int next_free;
  await_previous_kernel();
  size_t summary = blockIdx.x * gridDim.y + blockIdx.y;
  int share = (columns + gridDim.y - 1) / gridDim.y, first_column = blockIdx.y * share, end = min(columns, first_column + share);
  const float* row = logits + (size_t)blockIdx.x * pitch;
  auto logit = [&](int column) { return p.softcap ? p.softcap * tanhf(row[column] / p.softcap) : row[column]; };
  u64* best = all_best + summary * top;
  Query query = queries[blockIdx.x];

  for (u32 i = query.first_chosen + threadIdx.x; i < query.end_chosen; i += HEAD_THREADS) {
    u32 column = chosen_ids[i] - first_id;
    if (column >= first_column && column < end) chosen_logits[i] = logit(column);
  }

  Sums sums = first_id > 0 && threadIdx.x == 0 ? all_sums[summary] : Sums{LOWEST, 0, 0, 0};
  if (threadIdx.x < top) candidates[threadIdx.x] = first_id > 0 ? best[threadIdx.x] : 0;
  if (threadIdx.x == 0) next_free = top;
  __syncthreads();
  // A token is a candidate if it beats the worst of the best at the last sort. Few do.
  u64 bar = top > 0 ? candidates[top - 1] : ~0ull;
  int count = top;

  for (int start = first_column; start < end; start += 8 * HEAD_THREADS) {
    float x[8], peak = sums.peak;
    UNROLL for (int i = 0; i < 8; i++) {
      int column = start + i * HEAD_THREADS + threadIdx.x;
      x[i] = column < end ? logit(column) : MINUS_INFINITY;
    }
    UNROLL for (int i = 0; i < 8; i++) peak = fmaxf(peak, x[i]);
    sums.raise(peak, query.inverse_temperature);
    bool has_candidates = false;
    UNROLL for (int i = 0; i < 8; i++) {
      sums.plain += __expf(x[i] - peak);
      sums.tempered += __expf((x[i] - peak) * query.inverse_temperature);
      has_candidates |= ordered(x[i]) >= bar >> 32;
    }
    if (!__syncthreads_or(has_candidates)) continue;

    UNROLL for (int i = 0; i < 8; i++) {
      int column = start + i * HEAD_THREADS + threadIdx.x;
      u64 rank = rank_of(x[i], first_id + column);
      bool is_candidate = column < end && rank > bar;
      if (is_candidate) candidates[atomicAdd(&next_free, 1)] = rank;
      count += __syncthreads_count(is_candidate);
      if (count > MAX_CANDIDATES - HEAD_THREADS) {
        if (threadIdx.x == 0) next_free = top;
        sort(candidates, count);
        bar = candidates[top - 1];
        count = top;
      }
    }
  }
  if (count > top) sort(candidates, count);
  if (threadIdx.x < top) best[threadIdx.x] = candidates[threadIdx.x];

  sums.merge_across_warp(query.inverse_temperature);
  if (threadIdx.x % 32 == 0) warp_sums[threadIdx.x / 32] = sums;
  __syncthreads();
  if (threadIdx.x < 32) {
    sums = warp_sums[threadIdx.x];
    sums.merge_across_warp(query.inverse_temperature);
    if (threadIdx.x == 0) all_sums[summary] = sums;
  }
}
