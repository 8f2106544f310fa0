// An indexer: a score for each key that a query may see, and then a list of the best.

constexpr int QUERIES = 64, WARP_KEYS = 32 / PLANES, KEYS = 4 * WARP_KEYS;
constexpr int SELECT_THREADS = 256;

// Row `i` of tile `t` has its scores in row `QUERIES * t + i`.
struct Ranking {
  float* scores;
  const Tile* tiles;
  int pitch;
  int rate;          // tokens for each key
  int block, top_k;  // The best `top_k` blocks of `block` keys are listed.
};

struct ScoreKeys {
  Ranking ranking;
  Operands q, k;     // in heads of DIM
  Products weights;  // If null, there is one head, whose products are the scores.
  int heads;
};

// One block for each KEYS keys and each tile. A warp keeps its keys in registers as the heads pass.
KERNEL(TILE_THREADS) score_keys(PARAMETERS(ScoreKeys)) {
  constexpr int SQUARES = WARP_KEYS / 16;
  typedef SharedTile<QUERIES, DIM> QueryTile;
  SharedTile<KEYS, DIM> keys{shared_address(dynamic_shared)};
  auto queries = [&](int head) { return QueryTile{keys.base + keys.BYTES + head % 2 * QueryTile::BYTES}; };
  await_previous_kernel();
  const Ranking& ranking = p.ranking;
  Tile tile = ranking.tiles[blockIdx.y];
  int seen = (tile.position + tile.rows) / ranking.rate, first = blockIdx.x * KEYS;
  if (first >= seen || (seen - 1) / ranking.block < ranking.top_k) return;

  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  keys.fetch(p.k, (tile.key_row + ranking.rate - 1) / ranking.rate + first, 0, seen - first);
  queries(0).fetch(p.q, tile.row, 0, tile.rows);
  commit_fetches();
  await_fetches<0>();
  Fragment own[SQUARES][DIM / 16];
  UNROLL for (int i = 0; i < SQUARES * DIM / 16; i++) {
    keys.right_transposed(own[i % SQUARES][i / SQUARES], warp * SQUARES + i % SQUARES, i / SQUARES);
  }

  float totals[QUERIES / 16][8 * SQUARES] = {};
  for (int head = 0; head < p.heads; head++) {
    if (head + 1 < p.heads) queries(head + 1).fetch(p.q, tile.row, (head + 1) * DIM, tile.rows);
    commit_fetches();
    UNROLL for (int down = 0; down < QUERIES / 16; down++) {
      float sums[8 * SQUARES] = {}, weights[2] = {};
      UNROLL for (int half = 0; half < 2; half++) {
        int row = min(16 * down + 8 * half + lane / 4, tile.rows - 1);
        if (p.weights.values) weights[half] = p.weights.one(tile.row + row, head);
      }
      UNROLL for (int d = 0; d < DIM / 16; d++) {
        Fragment a;
        queries(head).left(a, down, d);
        UNROLL for (int key = 0; key < SQUARES; key++) multiply(sums + 8 * key, a, own[key][d]);
      }
      UNROLL for (int i = 0; i < 8 * SQUARES; i++) {
        totals[down][i] += p.weights.values ? weights[i / 2 % 2] * fmaxf(sums[i], 0) : sums[i];
      }
    }
    await_fetches<0>();
  }

  UNROLL for (int down = 0; down < QUERIES / 16; down++) {
    UNROLL for (int i = 0; i < 8 * SQUARES; i += 2) {
      size_t row = blockIdx.y * QUERIES + 16 * down + i / 2 % 2 * 8 + lane / 4;
      int column = first + warp * WARP_KEYS + i / 4 * 8 + lane % 4 * 2;
      *(float2*)(ranking.scores + row * ranking.pitch + column) = make_float2(totals[down][i], totals[down][i + 1]);
    }
  }
}

struct SelectKeys {
  Ranking ranking;
  u32* lists;
  int list_pitch;
  int local_blocks;  // How many of the latest blocks rank first.
  int maxima_at;     // Where in a row of scores there is room for those of blocks. 0 if keys are listed.
};

// The `wanted`th largest of the values, found a byte at a time, and how many that equal it are wanted.
DEVICE uint2 threshold(const float* values, int count, int wanted) {
  __shared__ int bins[SELECT_THREADS];
  __shared__ uint2 found;
  u32 prefix = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    bins[threadIdx.x] = 0;
    __syncthreads();
    _Pragma("unroll 4")
    for (int i = threadIdx.x; i < count; i += SELECT_THREADS) {
      u32 rest = (ordered(values[i]) ^ prefix) >> shift;
      if (rest < 256) atomicAdd(&bins[255 - rest], 1);
    }
    __syncthreads();
    int own = bins[threadIdx.x], larger = sum_before(own).x;
    if (larger < wanted && wanted <= larger + own) found = make_uint2(prefix | (255 - threadIdx.x) << shift, wanted - larger);
    __syncthreads();
    prefix = found.x, wanted = found.y;
  }
  return make_uint2(prefix, wanted);
}

// One block for each row of each tile. A list is in ascending order, and of equals has the first.
KERNEL(SELECT_THREADS) select_keys(PARAMETERS(SelectKeys)) {
  await_previous_kernel();
  const Ranking& ranking = p.ranking;
  Tile tile = ranking.tiles[blockIdx.y];
  if (blockIdx.x >= tile.rows) return;
  int seen = (tile.position + blockIdx.x + 1) / ranking.rate, count = (seen + ranking.block - 1) / ranking.block;
  u32* list = p.lists + (size_t)(tile.row + blockIdx.x) * p.list_pitch;
  if (count <= ranking.top_k) {
    for (int i = threadIdx.x; i < count; i += SELECT_THREADS) list[i] = i;
    return;
  }

  float* scores = ranking.scores + (size_t)(blockIdx.y * QUERIES + blockIdx.x) * ranking.pitch;
  if (p.maxima_at) {
    for (int block = threadIdx.x / 32; block < count; block += SELECT_THREADS / 32) {
      float best = MINUS_INFINITY;
      for (int i = block * ranking.block + threadIdx.x % 32; i < min(seen, (block + 1) * ranking.block); i += 32) {
        best = fmaxf(best, scores[i]);
      }
      best = max_across<32>(best);
      if (threadIdx.x % 32 == 0) scores[p.maxima_at + block] = block + p.local_blocks >= count ? -MINUS_INFINITY : best;
    }
    scores += p.maxima_at;
  }

  auto [bar, ties] = threshold(scores, count, ranking.top_k);
  // Each thread takes eight neighbours. One sum counts both the larger and the equal among them.
  int larger = 0, equal = 0;
  for (int start = 0; start < count; start += 8 * SELECT_THREADS) {
    int first = start + 8 * threadIdx.x, kinds[8], own = 0;
    Eight x = first < count ? load(scores + first) : Eight{};
    UNROLL for (int i = 0; i < 8; i++) {
      own += kinds[i] = first + i >= count ? 0 : ordered(x.at[i]) > bar ? 1 : ordered(x.at[i]) == bar ? 1 << 16 : 0;
    }
    auto [before, all] = sum_before(own);
    UNROLL for (int i = 0; i < 8; i++) {
      u32 earlier_ties = equal + (before >> 16);
      if (kinds[i] == 1 || (kinds[i] && earlier_ties < ties)) list[larger + (before & 0xffff) + min(earlier_ties, ties)] = first + i;
      before += kinds[i];
    }
    larger += all & 0xffff, equal += all >> 16;
  }
}
