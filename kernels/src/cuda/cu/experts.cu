// All experts' products in one launch. A block multiplies one tile of choices by 128 rows of its
// expert's weights, gathering the choices' rows as it loads them. An expert sees few tokens, so
// the time goes into reading weights, and empty groups of choices are skipped.

constexpr int STAGES = 3;
// 128 rows of 64 inputs. A stage has one of weights and one of activations.
constexpr int PANEL_BYTES = 128 * 128;
// A thread has a run of this many outputs. If GATED, it has their gates and then their values.
constexpr int RUN = RESULT == GATED ? 4 : 8;

struct MultiplyExperts {
  ExpertJob job;
  ActivationConstants activation;
};

// A warp takes a quarter of the weights' rows. Its sums are in groups of 16 choices.
DEVICE void add_stage(float (&sums)[8][16], u32 weights, int count) {
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  u32 x = weights + PANEL_BYTES, b[4][2][4];
  UNROLL for (int k = 0; k < 4; k++) {
    UNROLL for (int half = 0; half < 2; half++) {
      int row = 32 * warp + 16 * half + lane % 8 + lane / 16 * 8;
      load_fragments<false>(b[k][half], weights + swizzled<8>(row, 2 * k + lane / 8 % 2));
    }
  }
  UNROLL for (int group = 0; group < 8; group++) {
    if (16 * group >= count) break;
    u32 a[4][4];
    UNROLL for (int k = 0; k < 4; k++) {
      load_fragments<false>(a[k], x + swizzled<8>(16 * group + lane % 16, 2 * k + lane / 16));
    }
    UNROLL for (int k = 0; k < 4; k++) {
      UNROLL for (int pair = 0; pair < 4; pair++) mma(sums[group] + 4 * pair, a[k], b[k][pair / 2] + pair % 2 * 2);
    }
  }
}

DEVICE void write_run(const MultiplyExperts& p, size_t row, int output, Eight& x) {
  if (RESULT == PLAIN) return store((product_t*)p.job.out + row * p.job.outputs + output, x);
  UNROLL for (int i = 0; i < RUN; i++) x.at[i] = RESULT == GATED ? p.activation(x.at[i], x.at[4 + i % 4]) : p.activation(x.at[i]);
  UNROLL for (int i = 0; i < PLANES * RUN; i += 4) {
    float* four = x.at + i % RUN;
    *(uint2*)((bf16*)p.job.out + (row * PLANES + i / RUN) * p.job.outputs + output + i % RUN) =
        make_uint2(take_plane(four[0], four[1]), take_plane(four[2], four[3]));
  }
}

KERNEL(128, 2) multiply_experts(PARAMETERS(MultiplyExperts)) {
  const ExpertJob& job = p.job;
  await_previous_kernel();
  if (blockIdx.y >= job.tiles[0].all_tiles) return;
  ExpertTile tile = job.tiles[blockIdx.y];
  int lane = threadIdx.x % 32, first_weight = (RESULT == GATED ? 2 : 1) * tile.expert * job.outputs;
  auto stage = [](int step) { return shared_address(dynamic_shared) + step % STAGES * 2 * PANEL_BYTES; };

  // Weight rows are shuffled on their way in, so that each thread's accumulators are neighbours.
  int weight_rows[8], x_rows[8];
  UNROLL for (int i = 0; i < 8; i++) {
    int row = 16 * i + threadIdx.x / 8, pair = row / 8 % 4;
    int output = ((blockIdx.x * 4 + row / 32) * 4 + row % 8 / 2) * RUN + 2 * pair % RUN + row % 2;
    weight_rows[i] = first_weight + 2 * pair / RUN * job.outputs + min(output, job.outputs - 1);
    x_rows[i] = row >= tile.count ? -1 : job.order ? (int)job.order[tile.first + row] : tile.first + row;
  }

  auto fetch = [&](int step) {
    if (step < job.steps()) {
      int term = step % job.terms(), input = step / job.terms() * 64 + threadIdx.x % 8 * 8;
      bool exists = input < job.inputs;
      const bf16* weights = (term == 2 ? job.low : job.high) + (exists ? input : 0);
      int column = (term == 1 ? job.x.low : 0) + (exists ? input : 0);
      u32 to = stage(step) + swizzled<8>(threadIdx.x / 8, threadIdx.x % 8);
      UNROLL for (int i = 0; i < 8; i++, to += 16 * 128) {
        fetch_chunk(to, weights + (long long)weight_rows[i] * job.inputs, exists);
        if (x_rows[i] >= 0) fetch_chunk(to + PANEL_BYTES, job.x.at(x_rows[i], column), exists);
      }
    }
    commit_fetches();
  };

  float sums[8][16] = {};
  UNROLL for (int step = 0; step < STAGES - 1; step++) fetch(step);
  for (int step = 0; step < job.steps(); step++) {
    await_fetches<STAGES - 2>();
    fetch(step + STAGES - 1);
    add_stage(sums, stage(step), tile.count);
  }

  int output = ((blockIdx.x * 4 + threadIdx.x / 32) * 4 + lane % 4) * RUN;
  if (output >= job.outputs) return;
  Eight bias = {};
  UNROLL for (int j = 0; j < 8 && job.bias; j++) bias.at[j] = job.bias[first_weight + j / RUN * job.outputs + output + j % RUN];
  UNROLL for (int i = 0; i < 16; i++) {
    int row = 8 * i + lane / 4;
    Eight values = bias;
    UNROLL for (int j = 0; j < 8; j++) values.at[j] += sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
    if (row < tile.count) write_run(p, tile.first + row, output, values);
  }
}
