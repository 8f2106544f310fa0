// All experts' products in one launch. A block multiplies one tile of choices by 128 rows of its
// expert's weights, gathering the choices' rows as it loads them. An expert sees few tokens, so
// the time goes into reading weights, and empty groups of choices are skipped.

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

// A thread's sums are eight parts, each for a group of 16 choices and a quarter of the weights' rows.
#if HOPPER_PRODUCTS

DEVICE int group_of(int part) { return part / 4 * 4 + threadIdx.x / 32; }
DEVICE int quarter_of(int part) { return part % 4; }

// Waits for a stage, and adds its product to `sums`. Once the stage before is free, it calls `refill`.
template <typename Refill> DEVICE void add_stage(float (&sums)[2][64], u32 weights, int count, Refill refill) {
  asm volatile("cp.async.wait_group %0; fence.proxy.async.shared::cta;" :: "n"(EXPERT_STAGES - 2) : "memory");
  __syncthreads();
  u64 x = descriptor(weights + PANEL_BYTES);
  wgmma_begin();
  UNROLL for (int k = 0; k < 8; k += 2) wgmma(sums[0], x + k, descriptor(weights) + k, true);
  wgmma_commit();
  if (count > 64) {
    wgmma_begin();
    UNROLL for (int k = 0; k < 8; k += 2) wgmma(sums[1], x + (PANEL_BYTES / 2 >> 4) + k, descriptor(weights) + k, true);
    wgmma_commit();
  }
  refill();
  wgmma_wait<0>(sums[0]);
  pin(sums[1]);
}

#else

DEVICE int group_of(int part) { return part; }
DEVICE int quarter_of(int) { return threadIdx.x / 32; }

template <typename Refill> DEVICE void add_stage(float (&sums)[2][64], u32 weights, int count, Refill refill) {
  await_fetches<EXPERT_STAGES - 2>();
  refill();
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
    float* part = sums[group / 4] + group % 4 * 16;
    UNROLL for (int k = 0; k < 4; k++) {
      UNROLL for (int pair = 0; pair < 4; pair++) mma(part + 4 * pair, a[k], b[k][pair / 2] + pair % 2 * 2);
    }
  }
}

#endif

// Calls `write(choice, first output, values)` for each thread's run of outputs: eight of them, or
// if GATED four gates and then their four values.
template <bool GATED, typename Write> DEVICE void multiply_experts(const Experts& job, Write write) {
  constexpr int RUN = GATED ? 4 : 8;
  await_previous_kernel();
  ExpertTile tile = job.tiles[blockIdx.y];
  if (tile.count == 0) return;
  // The swizzle repeats every 1024 bytes.
  u32 panels = (shared_address(dynamic_shared) + 1023) & ~1023u;
  int lane = threadIdx.x % 32;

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

  float sums[2][64] = {};
  UNROLL for (int step = 0; step < EXPERT_STAGES - 1; step++) fetch(step);
  for (int step = 0; step < steps; step++) {
    add_stage(sums, panels + step % EXPERT_STAGES * 2 * PANEL_BYTES, tile.count, [&] { fetch(step + EXPERT_STAGES - 1); });
  }

  auto row = [&](int i) { return 16 * group_of(i / 2) + i % 2 * 8 + lane / 4; };
  u32 choices[16];
  UNROLL for (int i = 0; i < 16; i++) choices[i] = job.order[tile.first + min(row(i), tile.count - 1)];
  UNROLL for (int i = 0; i < 16; i++) {
    int output = ((blockIdx.x * 4 + quarter_of(i / 2)) * 4 + lane % 4) * RUN;
    Eight values;
    UNROLL for (int j = 0; j < 8; j++) values.at[j] = sums[i / 8][i / 2 % 4 * 16 + j / 2 * 4 + i % 2 * 2 + j % 2];
    if (row(i) < tile.count && output < job.outputs) write((size_t)choices[i], output, values);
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
