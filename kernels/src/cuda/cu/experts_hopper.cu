// experts.cu's twin for sm_90a. Each multiprocessor runs one block, which takes every so many items.
// The copy engine brings the weights, while a warpgroup gathers the choices' rows.

// The outputs of an item. If GATED, its second box has the values for the gates in its first.
constexpr int OUTPUTS = RESULT == GATED ? 128 : 256;

struct MultiplyExpertsOnHopper {
  TensorMap high, low;
  ExpertJob job;
  ActivationConstants activation;
  int has_single_tiles;  // Whether most weights are read only once.
};

struct Pipeline {
  Barrier full[STAGES], empty[STAGES];

  DEVICE void acquire(u32 count) {
    full[count % STAGES].wait(count / STAGES);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  DEVICE void release(u32 count) {
    if (threadIdx.x % 32 == 0) empty[count % STAGES].arrive();
  }
};

struct Item {
  ExpertTile tile;
  int output;

  DEVICE Item(const ExpertJob& job, int index, int slices) : tile(job.tiles[index / slices]), output(index % slices * OUTPUTS) {}

  DEVICE int first_output(int box) const { return output + (RESULT == GATED ? 0 : 128 * box); }

  DEVICE int weight_row(const ExpertJob& job, int box) const {
    return (RESULT == GATED ? 2 * tile.expert + box : tile.expert) * job.outputs + first_output(box);
  }
};

DEVICE void feed(const MultiplyExpertsOnHopper& p, const Item& item, Pipeline& pipeline, u32& count) {
  const ExpertJob& job = p.job;
  int thread = threadIdx.x % 128, rows[MAX_TOKENS / 16];
  UNROLL for (int i = 0; i < MAX_TOKENS / 16; i++) {
    int row = 16 * i + thread / 8, choice = item.tile.first + row;
    rows[i] = row >= item.tile.count ? -1 : job.order ? (int)job.order[choice] : choice;
  }
  _Pragma("unroll 1")
  for (int input = 0; input < job.inputs; input += 64) {
    _Pragma("unroll 1")
    for (int term = 0; term < job.terms(); term++, count++) {
      Barrier& full = pipeline.full[count % STAGES];
      pipeline.empty[count % STAGES].wait(count / STAGES - 1);
      if (thread == 0) {
        full.arrive_expecting(2 * WEIGHT_BOX);
        UNROLL for (int box = 0; box < 2; box++) {
          copy_box(stage_at(count) + box * WEIGHT_BOX, term == 2 ? p.low : p.high, input, item.weight_row(job, box), full,
                   p.has_single_tiles);
        }
      }
      int column = input + thread % 8 * 8;
      bool exists = column < job.inputs;
      const bf16* x = job.x.at(0, (term == 1 ? job.x.low : 0) + (exists ? column : 0));
      u32 to = stage_at(count) + 2 * WEIGHT_BOX + swizzled<8>(thread / 8, thread % 8);
      UNROLL for (int i = 0; i < MAX_TOKENS / 16; i++) {
        if (rows[i] >= 0) fetch_chunk(to + i * 16 * 128, x + (long long)rows[i] * job.x.pitch, exists);
      }
      full.arrive_after_fetches();
    }
  }
}

DEVICE void finish(const MultiplyExpertsOnHopper& p, const Item& item, Sums& sums) {
  const ExpertJob& job = p.job;
  int lane = threadIdx.x % 32, own = threadIdx.x / 32 * 16 + lane / 4, tokens = item.tile.count;
  float bias[2][2] = {};
  UNROLL for (int i = 0; i < 4 && job.bias; i++) {
    int box = i / 2, row = own + i % 2 * 8;
    if (item.first_output(box) + row < job.outputs) bias[box][i % 2] = job.bias[item.weight_row(job, box) + row];
  }
  auto sum = [&](int box, int i) { return sums[box][i] + bias[box][i / 2 % 2]; };

  size_t start = (size_t)item.tile.first * job.outputs;
  UNROLL for (int box = 0; box < OUTPUTS / 128; box++) {
    if constexpr (RESULT == PLAIN && EXACT) {
      UNROLL for (int i = 0; i < MAX_TOKENS / 2; i++) {
        int token = i / 4 * 8 + lane % 4 * 2 + i % 2, output = item.first_output(box) + own + i / 2 % 2 * 8;
        if (token < tokens && output < job.outputs) ((float*)job.out)[start + token * job.outputs + output] = sum(box, i);
      }
    } else {
      write_operands((bf16*)job.out + PLANES * start, job.outputs, item.first_output(box), tokens, [&](int i) {
        return RESULT == GATED ? p.activation(sum(0, i), sum(1, i)) : RESULT == ACTIVATED ? p.activation(sum(box, i)) : sum(box, i);
      });
    }
  }
}

KERNEL(384, 1) multiply_experts_on_hopper(PARAMETERS(MultiplyExpertsOnHopper)) {
  __shared__ Pipeline pipeline;
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; stage++) {
      pipeline.full[stage].init(1 + 128);
      pipeline.empty[stage].init(8);
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();
  await_previous_kernel();

  const ExpertJob& job = p.job;
  int group = __shfl_sync(WARP, threadIdx.x / 128, 0);
  int slices = (job.outputs + OUTPUTS - 1) / OUTPUTS, items = slices * __shfl_sync(WARP, job.tiles[0].all_tiles, 0);
  u32 count = 0;
  if (group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    for (int index = blockIdx.x; index < items; index += gridDim.x) feed(p, Item(job, index, slices), pipeline, count);
    asm volatile("cp.async.wait_all;" ::: "memory");
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    Sums sums = {};
    for (int index = blockIdx.x; index < items; index += gridDim.x, count += job.steps()) {
      Item item(job, index, slices);
      multiply_tile(sums, __shfl_sync(WARP, item.tile.count, 0), pipeline, count, job.steps(), group);
      finish(p, item, sums);
    }
  }
}
