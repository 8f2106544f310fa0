// A mixture of experts, around its products: choosing, sorting by expert, and adding up.

// Mirrors `Scoring` in network/moe.rs.
enum Scoring { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };

struct Route {
  Choice* choices;
  Choice* shared;  // The shared expert's weight, whose logit is in column `gate`. Or null.
  PairedRows logits;
  // Each may be null. `listed` has each token's experts, and `favoured` a server's choice of them.
  const float *correction, *expert_scales, *listed, *favoured;
  float scale;
  int experts, top_k, scoring, normalize, groups, kept_groups, gate;
};

// Puts the experts out of reach whose groups' best two add up to too little.
DEVICE void keep_best_groups(float* ranks, float* group_ranks, const Route& p) {
  int size = p.experts / p.groups;
  for (int group = threadIdx.x; group < p.groups; group += 32) {
    float best = MINUS_INFINITY, second = best;
    for (int i = 0; i < size; i++) {
      second = fmaxf(second, fminf(best, ranks[group * size + i]));
      best = fmaxf(best, ranks[group * size + i]);
    }
    group_ranks[group] = best + second;
  }
  __syncwarp();
  for (int group = threadIdx.x; group < p.groups; group += 32) {
    int better = 0;
    for (int i = 0; i < p.groups; i++) better += rank_of(group_ranks[i], i) > rank_of(group_ranks[group], group);
    for (int i = 0; i < size && better >= p.kept_groups; i++) ranks[group * size + i] = MINUS_INFINITY;
  }
  __syncwarp();
}

// The twin of `favour` in routes.rs.
DEVICE void favour(float* ranks, const float* chosen, const Route& p) {
  constexpr float NEAR_TIE = 0.1f;
  float mean = 0, variance = 0;
  for (int i = threadIdx.x; i < p.experts; i += 32) mean += ranks[i];
  mean = sum_across<32>(mean) / p.experts;
  for (int i = threadIdx.x; i < p.experts; i += 32) variance += (ranks[i] - mean) * (ranks[i] - mean);
  float gain = NEAR_TIE * sqrtf(sum_across<32>(variance) / p.experts);
  for (int i = threadIdx.x; i < p.experts; i += 32) {
    bool is_chosen = false;
    for (int k = 0; k < p.top_k; k++) is_chosen |= chosen[k] == i;
    if (is_chosen) ranks[i] += gain;
  }
}

// Gives lane `i` the expert that ranks `i`th.
DEVICE u32 choose(const float* ranks, const Route& p) {
  u32 chosen = 0;
  u64 last = ~0ull;
  for (int rank = 0; rank < p.top_k; rank++) {
    u64 best = 0;
    for (int expert = threadIdx.x; expert < p.experts; expert += 32) {
      u64 candidate = rank_of(ranks[expert], expert);
      if (rank == 0 || candidate < last) best = max(best, candidate);
    }
    u32 high = __reduce_max_sync(WARP, (u32)(best >> 32));
    u32 low = __reduce_max_sync(WARP, best >> 32 == high ? (u32)best : 0);
    last = (u64)high << 32 | low;
    if (threadIdx.x == rank) chosen = ~low;
  }
  return chosen;
}

// One warp for each token.
KERNEL(32) route(PARAMETERS(Route)) {
  extern __shared__ float scores[];
  float* ranks = scores + p.experts;
  await_previous_kernel();
  size_t token = blockIdx.x;
  int lane = threadIdx.x;
  float peak = -3e38f, total = 0;
  _Pragma("unroll 4")
  for (int i = lane; i < p.experts; i += 32) peak = fmaxf(peak, ranks[i] = p.logits.one(token, i));
  peak = max_across<32>(peak);
  for (int i = lane; i < p.experts; i += 32) {
    float x = ranks[i];
    total += scores[i] = p.scoring == SOFTMAX ? expf(x - peak) : p.scoring == SIGMOID ? 1 / (1 + expf(-x)) : sqrtf(softplus(x));
  }
  total = sum_across<32>(total);
  for (int i = lane; i < p.experts; i += 32) {
    if (p.scoring == SOFTMAX) scores[i] /= total;
    if (p.correction) ranks[i] = scores[i] + p.correction[i];
  }
  if (p.favoured) favour(ranks, p.favoured + token * p.top_k, p);
  __syncwarp();
  if (p.groups) keep_best_groups(ranks, ranks + p.experts, p);

  u32 expert = !p.listed ? choose(ranks, p) : (u32)p.listed[token * p.top_k + min(lane, p.top_k - 1)];
  float weight = lane < p.top_k ? scores[expert] : 0, chosen = sum_across<32>(weight) + 1e-20f;
  // A NaN among the scores must not go unnoticed.
  weight = weight / (p.normalize ? chosen : 1) * (total == total ? p.scale : total);
  if (p.expert_scales) weight *= p.expert_scales[expert];
  if (lane < p.top_k) p.choices[token * p.top_k + lane] = {expert, weight};
  if (p.shared && lane == 0) p.shared[token] = {0, sigmoid(p.logits.one(token, p.gate))};
}

// The choices, and the group of experts whose turn it is.
struct ExpertGroup {
  const Choice* choices;
  u32* ranks;  // Each of the group's choices' place among the sorted ones. If null, its own number.
  int top_k;
  u32 first, experts;
};

struct SortChoices {
  ExpertGroup group;
  u32* order;
  ExpertTile* tiles;
  int rows, tile_size;
};

// Sorts a group's choices by expert, and cuts each expert's into even tiles. Every block counts them
// all, and places those of some experts. The order within an expert varies, and changes no result.
KERNEL(MAX_EXPERTS) sort_choices(PARAMETERS(SortChoices)) {
  __shared__ int cursors[MAX_EXPERTS];
  const ExpertGroup& group = p.group;
  cursors[threadIdx.x] = 0;
  __syncthreads();
  await_previous_kernel();
  auto for_each_choice = [&](auto use) {
    int count = p.rows * group.top_k;
    for (int first = threadIdx.x; first < count; first += 10 * MAX_EXPERTS) {
      u32 experts[10];
      UNROLL for (int i = 0; i < 10; i++) {
        experts[i] = first + i * MAX_EXPERTS < count ? group.choices[first + i * MAX_EXPERTS].expert - group.first : ~0u;
      }
      UNROLL for (int i = 0; i < 10; i++) {
        if (experts[i] < group.experts) use(first + i * MAX_EXPERTS, experts[i]);
      }
    }
  };
  for_each_choice([&](int, u32 expert) { atomicAdd(&cursors[expert], 1); });
  __syncthreads();

  int own = cursors[threadIdx.x], own_tiles = (own + p.tile_size - 1) / p.tile_size, first = sum_before(own).x;
  auto [first_tile, all_tiles] = sum_before(own_tiles);
  cursors[threadIdx.x] = first;
  for (int tile = 0; tile < own_tiles && threadIdx.x % gridDim.x == blockIdx.x; tile++) {
    int size = (own + 16 * own_tiles - 1) / (16 * own_tiles) * 16, done = tile * size;
    p.tiles[first_tile + tile] = {(int)threadIdx.x, first + done, min(own - done, size), all_tiles};
  }
  if (all_tiles == 0 && threadIdx.x + blockIdx.x == 0) p.tiles[0] = {};
  __syncthreads();

  for_each_choice([&](int choice, u32 expert) {
    if ((expert & (gridDim.x - 1)) != blockIdx.x) return;
    int rank = atomicAdd(&cursors[expert], 1);
    group.ranks[choice] = rank;
    p.order[rank] = choice / group.top_k;
  });
}

// `out += factor * Σ weight * output`, or without `accumulate` only the latter.
struct AddExperts {
  float* out;
  Products outputs;
  ExpertGroup group;
  float factor;
  int width, accumulate;
};

// Adds in a fixed order.
KERNEL(ROW_THREADS) add_experts(PARAMETERS(AddExperts)) {
  const ExpertGroup& group = p.group;
  await_previous_kernel();
  size_t token = blockIdx.x, own = token * group.top_k + threadIdx.x % 32;
  Choice choice = threadIdx.x % 32 < group.top_k ? group.choices[own] : Choice{~0u, 0};
  bool is_ours = choice.expert - group.first < group.experts;
  u32 rank = !is_ours ? 0 : group.ranks ? group.ranks[own] : own, ours = __ballot_sync(WARP, is_ours);
  if (!ours && p.accumulate) return;

  int column = blockIdx.y * ROW_STEP + threadIdx.x * 8, read = min(column, p.width - 8);
  Eight sum = p.accumulate && column == read ? load(p.out + token * p.width + column) : Eight{};
  for (int first = 0; first < group.top_k; first += 4) {
    Eight x[4] = {};
    UNROLL for (int i = 0; i < 4; i++) {
      u32 row = __shfl_sync(WARP, rank, first + i);
      if (ours >> (first + i) & 1) x[i] = p.outputs.eight(row, read);
    }
    UNROLL for (int i = 0; i < 4; i++) sum.add_scaled(p.factor * __shfl_sync(WARP, choice.weight, first + i), x[i]);
  }
  if (column == read) store(p.out + token * p.width + column, sum);
}
