// A mixture of experts, around its products: choosing, sorting by expert, and adding up.
// A token's choices are numbered `token * top_k + rank`.

#if HAS_EXPERTS

constexpr int MAX_EXPERTS = 1024;
constexpr int TILE_CHOICES = 128;

struct __align__(8) Choice {
  u32 expert;
  float weight;
};

// Choices of one expert that are multiplied together: `count` entries of the order, from `first` on.
struct __align__(16) ExpertTile {
  int expert, first, count, unused;
};

// One warp per token. The logit in column `gate`, unless that is 0, gates the shared expert.
KERNEL(32) route(
    Choice* choices, float* shared_weights, const float* logits, const float* bias,
    int pitch, int experts, int gate, int top_k, int normalize) {
  await_previous_kernel();
  auto logit = [&](int column) { return logits[(size_t)blockIdx.x * pitch + column] + (bias ? bias[column] : 0); };
  int lane = threadIdx.x;
  u32 chosen = 0;
  u64 last = ~0ull;
  for (int rank = 0; rank < top_k; rank++) {
    u64 best = 0;
    for (int expert = lane; expert < experts; expert += 32) {
      u64 candidate = rank_of(logit(expert), expert);
      if (rank == 0 || candidate < last) best = max(best, candidate);
    }
    u32 high = __reduce_max_sync(WARP, (u32)(best >> 32));
    u32 low = __reduce_max_sync(WARP, best >> 32 == high ? (u32)best : 0);
    last = (u64)high << 32 | low;
    if (lane == rank) chosen = ~low;
  }

  float own = logit(chosen), peak = __shfl_sync(WARP, own, 0);
  float weight = lane < top_k ? expf(own - peak) : 0, all = 0;
  for (int expert = lane; expert < experts; expert += 32) all += expf(logit(expert) - peak);
  weight /= sum_across<32>(normalize ? weight : all);
  if (lane < top_k) choices[(size_t)blockIdx.x * top_k + lane] = {chosen, weight};
  if (lane == 0) shared_weights[blockIdx.x] = gate ? sigmoid(logit(gate)) : 1;
}

// The sum of `x` over all earlier threads of a block of 1024.
DEVICE int sum_before(int x, int (&warp_sums)[32]) {
  int lane = threadIdx.x % 32, through = x;
  UNROLL for (int step = 1; step < 32; step *= 2) {
    int earlier = __shfl_up_sync(WARP, through, step);
    if (lane >= step) through += earlier;
  }
  if (lane == 31) warp_sums[threadIdx.x / 32] = through;
  __syncthreads();
  return through - x + __reduce_add_sync(WARP, lane < threadIdx.x / 32 ? warp_sums[lane] : 0);
}

// One block. Sorts the choices of `experts` experts, from `first_expert` on, and cuts them into
// tiles, with empty ones up to `max_tiles`. The order within an expert varies, and changes no result.
KERNEL(MAX_EXPERTS) sort_choices(
    u32* order, ExpertTile* tiles, int max_tiles, const Choice* choices, int count, u32 first_expert, u32 experts) {
  __shared__ int cursors[MAX_EXPERTS], choice_sums[32], tile_sums[32], all_tiles;
  cursors[threadIdx.x] = 0;
  __syncthreads();
  await_previous_kernel();
  _Pragma("unroll 4")
  for (int i = threadIdx.x; i < count; i += MAX_EXPERTS) {
    u32 expert = choices[i].expert - first_expert;
    if (expert < experts) atomicAdd(&cursors[expert], 1);
  }
  __syncthreads();

  int own = cursors[threadIdx.x], own_tiles = (own + TILE_CHOICES - 1) / TILE_CHOICES;
  int first = sum_before(own, choice_sums), first_tile = sum_before(own_tiles, tile_sums);
  cursors[threadIdx.x] = first;
  for (int tile = 0; tile < own_tiles; tile++) {
    int done = tile * TILE_CHOICES;
    tiles[first_tile + tile] = {(int)threadIdx.x, first + done, min(own - done, TILE_CHOICES), 0};
  }
  if (threadIdx.x == MAX_EXPERTS - 1) all_tiles = first_tile + own_tiles;
  __syncthreads();

  for (int tile = all_tiles + threadIdx.x; tile < max_tiles; tile += MAX_EXPERTS) tiles[tile] = {};
  _Pragma("unroll 4")
  for (int i = threadIdx.x; i < count; i += MAX_EXPERTS) {
    u32 expert = choices[i].expert - first_expert;
    if (expert < experts) order[atomicAdd(&cursors[expert], 1)] = i;
  }
}

// Adds the outputs of those same experts, and unless it is null the shared one's, in a fixed order.
KERNEL(ROW_THREADS) add_experts(
    float* hidden, const product_t* outputs, const Choice* choices, int top_k, u32 first_expert, u32 experts,
    const product_t* shared, const float* shared_weights) {
  await_previous_kernel();
  size_t token = blockIdx.x;
  int column = blockIdx.y * ROW_STEP + threadIdx.x * 8;
  if (column >= HIDDEN) return;
  Eight sum = load(hidden + token * HIDDEN + column);
  auto add = [&](const product_t* row, float weight) {
    Eight x = load(row + column);
    UNROLL for (int i = 0; i < 8; i++) sum.at[i] += weight * x.at[i];
  };
  for (size_t i = token * top_k; i < (token + 1) * top_k; i++) {
    if (choices[i].expert - first_expert < experts) add(outputs + i * HIDDEN, choices[i].weight);
  }
  if (shared) add(shared + token * HIDDEN, shared_weights[token]);
  store(hidden + token * HIDDEN + column, sum);
}

#endif
