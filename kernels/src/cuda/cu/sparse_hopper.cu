// sparse.cu's twin for sm_90a in bf16, for one key-value head whose values are part of its keys.
//
// Each multiprocessor runs one block, which takes 64 heads of a token at a time. One warpgroup gathers
// keys. Two more each take half of the values. The first computes the softmax for both.

constexpr int HEADS = 64;
typedef Queue<1, HEADS, KEY_DIM> Queries;
typedef Queue<2, KEYS, KEY_DIM> Keys;

struct AttendSparselyOnHopper {
  AttendSparsely job;
};

// Fills a queue's next slot. Eight threads share a row, and `from(i)` is a thread's `i`th, or null.
template <int SLOTS, typename From>
DEVICE void gather(Queue<SLOTS, 64, KEY_DIM>& queue, u32 slots, u32 count, const bf16* any, From from) {
  int thread = threadIdx.x % 128;
  queue.empty[count % SLOTS].wait(count / SLOTS - 1);
  u32 to = slots + count % SLOTS * queue.SLOT + swizzled<8>(thread / 8, thread % 8);
  UNROLL for (int i = 0; i < 4; i++) {
    const bf16* row = from(i);
    const bf16* own = (row ? row : any) + thread % 8 * 8;
    UNROLL for (int box = 0; box < KEY_DIM / 64; box++) fetch_chunk(to + box * queue.BOX + i * 16 * 128, own + 64 * box, row);
  }
  queue.full[count % SLOTS].arrive_after_fetches();
}

// A block of keys' weights, on their way from each thread of the first warpgroup to its twin in the second.
struct Handover {
  uint4 weights[KEYS / 16][128];
  float2 decays[128];
  Barrier full, empty;

  DEVICE void give(u32 count, const u32* own, const Softmax& softmax) {
    empty.wait(count - 1);
    UNROLL for (int i = 0; i < KEYS / 4; i += 4) weights[i / 4][threadIdx.x] = make_uint4(own[i], own[i + 1], own[i + 2], own[i + 3]);
    decays[threadIdx.x] = make_float2(softmax.decay[0], softmax.decay[1]);
    full.arrive();
  }

  DEVICE void take(u32 count, u32* own, Softmax& softmax) {
    full.wait(count);
    UNROLL for (int i = 0; i < KEYS / 4; i += 4) {
      uint4 four = weights[i / 4][threadIdx.x - 128];
      own[i] = four.x, own[i + 1] = four.y, own[i + 2] = four.z, own[i + 3] = four.w;
    }
    float2 decay = decays[threadIdx.x - 128];
    empty.arrive();
    softmax.sum[0] *= softmax.decay[0] = decay.x;
    softmax.sum[1] *= softmax.decay[1] = decay.y;
    UNROLL for (int i = 0; i < KEYS / 4; i++) softmax.sum[i % 2] += first_of(own[i]) + second_of(own[i]);
  }
};

KERNEL(384, 1) attend_sparsely_on_hopper(PARAMETERS(AttendSparselyOnHopper)) {
  __shared__ Queries queries;
  __shared__ Keys keys;
  __shared__ Handover handover;
  u32 q_slots = swizzled_shared(), k_slots = q_slots + Queries::BYTES;
  if (threadIdx.x == 0) {
    queries.init(128);
    keys.init(128);
    handover.full.init(128);
    handover.empty.init(128);
  }
  __syncthreads();
  await_previous_kernel();

  const AttendSparsely& job = p.job;
  int pieces = (job.heads + HEADS - 1) / HEADS, group = __shfl_sync(WARP, threadIdx.x / 128, 0);
  u32 count = 0, round = 0;
  if (group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    int own = threadIdx.x % 128 / 8;
    for (int item = blockIdx.x; item < job.rows * pieces; item += gridDim.x, round++) {
      int token = item / pieces, head = item % pieces * HEADS + own;
      Entries entries(job, token, 0);
      _Pragma("unroll 1")
      for (int first = 0; first < entries.count; first += KEYS, count++) {
        int rows[4];
        UNROLL for (int i = 0; i < 4; i++) rows[i] = entries.row(first + own + 16 * i);
        gather(keys, k_slots, count, job.q.values, [&](int i) {
          int entry = first + own + 16 * i;
          return entry >= entries.count ? nullptr : (entry < entries.recent ? job.recent : job.keys).at(rows[i], 0);
        });
        if (first > 0) continue;
        gather(queries, q_slots, round, job.q.values, [&](int i) {
          return head + 16 * i < job.heads ? job.q.at(token, (head + 16 * i) * KEY_DIM) : nullptr;
        });
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    for (int item = blockIdx.x; item < job.rows * pieces; item += gridDim.x, round++) {
      int token = item / pieces, head = item % pieces * HEADS + threadIdx.x % 128 / 32 * 16;
      int entries = __shfl_sync(WARP, Entries(job, token, 0).count, 0);
      Softmax softmax;
      UNROLL for (int half = 0; half < 2; half++) {
        if (job.sinks) softmax.add_sink(half, job.sinks[min(head + (int)threadIdx.x % 32 / 4 + 8 * half, job.heads - 1)]);
      }
      Output<Keys> output;
      u32 own_queries = queries.front(q_slots, round);
      for (int first = 0; first < entries; first += KEYS, count++) {
        u32 own_keys = keys.front(k_slots, count);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        if (group == 0) {
          float scores[KEYS / 2];
          start_scores<Queries, Keys>(scores, own_queries, own_keys);
          wgmma_wait<0>(scores);
          if (first + KEYS >= entries) {
            queries.pop(round);
            keep_first(scores, entries - first);
          }
          softmax.weigh(scores, job.scale);
          output.round(scores);
          handover.give(count, output.weights[0], softmax);
        } else {
          if (first == 0) queries.pop(round);
          handover.take(count, output.weights[0], softmax);
        }
        softmax.rescale(output.sums);
        output.start(own_keys + group * (SLICE / 64) * Keys::BOX);
        output.wait();
        keys.pop(count);
      }
      Operands out = {job.out.at(token, head * job.out_dim + group * SLICE), job.out_dim, 0};
      softmax.finish(output.sums, out, job.heads - head, job.out_dim - group * SLICE);
    }
  }
}
