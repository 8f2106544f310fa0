// All experts' products in one launch. A block multiplies one tile of choices by 128 rows of its
// expert's weights, gathering the choices' rows as it loads them. An expert sees few tokens, so
// the time goes into reading weights, and empty groups of 16 choices are skipped.

#if HAS_EXPERTS

constexpr int EXPERT_THREADS = 128;
constexpr int EXPERT_STAGES = 3;
// 128 rows of 64 inputs. A stage has one of weights and one of activations.
constexpr int PANEL_BYTES = 128 * 128;

struct Experts {
  // The activations of choice `i` are row `i / sharing`.
  const bf16* x;
  int x_pitch, sharing;
  // `[expert][outputs][inputs]`, or if gated `[expert][gate or up][outputs][inputs]`. `low` may be null.
  const bf16 *high, *low;
  int inputs, outputs;
  const u32* order;
  const ExpertTile* tiles;
};

// Calls `write(choice, first output, values)` for each thread's run of outputs: eight of them, or
// if GATED four gates and then their four values.
template <bool GATED, typename Write> DEVICE void multiply_experts(const Experts& job, Write write) {
  constexpr int RUN = GATED ? 4 : 8;
  await_previous_kernel();
  ExpertTile tile = job.tiles[blockIdx.y];
  if (tile.count == 0) return;
  u32 panels = shared_address(dynamic_shared);
  int warp = threadIdx.x / 32, lane = threadIdx.x % 32;

  // Weight rows are shuffled on their way in, so that each thread's accumulators are neighbours.
  int weight_rows[8], x_rows[8];
  UNROLL for (int i = 0; i < 8; i++) {
    int row = 16 * i + threadIdx.x / 8, pair = row / 8 % 4;
    int output = ((blockIdx.x * 4 + row / 32) * 4 + row % 8 / 2) * RUN + 2 * pair % RUN + row % 2;
    weight_rows[i] = (GATED ? 2 * tile.expert + pair / 2 : tile.expert) * job.outputs + min(output, job.outputs - 1);
    x_rows[i] = row < tile.count ? (int)job.order[tile.first + row] / job.sharing : -1;
  }

  // Under EXACT each 64 inputs take a step for every term: high·high, low·high and maybe high·low.
  int terms = !EXACT ? 1 : job.low ? 3 : 2, steps = (job.inputs + 63) / 64 * terms;
  auto fetch = [&](int step) {
    if (step < steps) {
      int term = step % terms, input = step / terms * 64 + threadIdx.x % 8 * 8;
      bool exists = input < job.inputs;
      const bf16* weights = (term == 2 ? job.low : job.high) + (exists ? input : 0);
      const bf16* x = job.x + (term == 1 ? job.inputs : 0) + (exists ? input : 0);
      u32 to = panels + step % EXPERT_STAGES * 2 * PANEL_BYTES + swizzled<8>(threadIdx.x / 8, threadIdx.x % 8);
      UNROLL for (int i = 0; i < 8; i++, to += 16 * 128) {
        fetch_chunk(to, weights + (long long)weight_rows[i] * job.inputs, exists);
        if (x_rows[i] >= 0) fetch_chunk(to + PANEL_BYTES, x + (long long)x_rows[i] * job.x_pitch, exists);
      }
    }
    commit_fetches();
  };

  float sums[8][16] = {};
  UNROLL for (int step = 0; step < EXPERT_STAGES - 1; step++) fetch(step);
  for (int step = 0; step < steps; step++) {
    await_fetches<EXPERT_STAGES - 2>();
    fetch(step + EXPERT_STAGES - 1);
    u32 weights = panels + step % EXPERT_STAGES * 2 * PANEL_BYTES, x = weights + PANEL_BYTES;
    u32 b[4][2][4];
    UNROLL for (int k = 0; k < 4; k++) {
      UNROLL for (int half = 0; half < 2; half++) {
        int row = 32 * warp + 16 * half + lane % 8 + lane / 16 * 8;
        load_fragments<false>(b[k][half], weights + swizzled<8>(row, 2 * k + lane / 8 % 2));
      }
    }
    UNROLL for (int group = 0; group < 8; group++) {
      if (16 * group >= tile.count) break;
      u32 a[4][4];
      UNROLL for (int k = 0; k < 4; k++) {
        load_fragments<false>(a[k], x + swizzled<8>(16 * group + lane % 16, 2 * k + lane / 16));
      }
      UNROLL for (int k = 0; k < 4; k++) {
        UNROLL for (int pair = 0; pair < 4; pair++) mma(sums[group] + 4 * pair, a[k], b[k][pair / 2] + pair % 2 * 2);
      }
    }
  }

  int output = ((blockIdx.x * 4 + warp) * 4 + lane % 4) * RUN;
  u32 choices[16];
  UNROLL for (int i = 0; i < 16; i++) choices[i] = job.order[tile.first + min(8 * i + lane / 4, tile.count - 1)];
  UNROLL for (int i = 0; i < 16; i++) {
    Eight values;
    UNROLL for (int j = 0; j < 8; j++) values.at[j] = sums[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
    if (8 * i + lane / 4 < tile.count && output < job.outputs) write((size_t)choices[i], output, values);
  }
}

KERNEL(EXPERT_THREADS, 2) experts_gate_up(
    bf16* out, const bf16* x, int x_pitch, int sharing, const bf16* high, const bf16* low,
    int inputs, int outputs, const u32* order, const ExpertTile* tiles) {
  Experts job = {x, x_pitch, sharing, high, low, inputs, outputs, order, tiles};
  multiply_experts<true>(job, [=](size_t choice, int output, Eight& v) {
    UNROLL for (int i = 0; i < 4; i++) v.at[i] = silu(v.at[i]) * v.at[4 + i];
    UNROLL for (int plane = 0; plane < PLANES; plane++) {
      *(uint2*)(out + (choice * PLANES + plane) * outputs + output) =
          make_uint2(take_plane(v.at[0], v.at[1]), take_plane(v.at[2], v.at[3]));
    }
  });
}

KERNEL(EXPERT_THREADS, 2) experts_down(
    product_t* out, const bf16* x, int x_pitch, int sharing, const bf16* high, const bf16* low,
    int inputs, int outputs, const u32* order, const ExpertTile* tiles) {
  Experts job = {x, x_pitch, sharing, high, low, inputs, outputs, order, tiles};
  multiply_experts<false>(job, [=](size_t choice, int output, Eight& v) {
    store(out + choice * outputs + output, v);
  });
}

#endif
