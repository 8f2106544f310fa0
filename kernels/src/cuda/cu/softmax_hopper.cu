// Attention's two products on sm_90a. A warpgroup has 64 queries, and SLICE columns of the values.

// High times high, and under EXACT low times high and high times low.
constexpr int TERMS = 2 * PLANES - 1;
constexpr int CONSUMER_WARPS = 8;

// A queue of tiles in shared memory, each in planes of boxes of 64 columns. Both sides count the
// tiles that have passed.
template <int SLOTS, int ROWS, int WIDTH> struct Queue {
  static constexpr int BOX = ROWS * 128, PLANE = WIDTH / 64 * BOX, SLOT = PLANES * PLANE, BYTES = SLOTS * SLOT;
  Barrier full[SLOTS], empty[SLOTS];

  // `arrivals` is how many threads fill a slot.
  DEVICE void init(int arrivals = 1) {
    for (int slot = 0; slot < SLOTS; slot++) {
      full[slot].init(arrivals);
      empty[slot].init(CONSUMER_WARPS);
    }
  }

  DEVICE void push(u32 slots, u32 count, const TensorMap& map, int low, int column, int row) {
    u32 slot = count % SLOTS, to = slots + slot * SLOT;
    empty[slot].wait(count / SLOTS - 1);
    full[slot].arrive_expecting(SLOT);
    UNROLL for (int box = 0; box < SLOT / BOX; box++) {
      copy_box(to + box * BOX, map, column + box / (WIDTH / 64) * low + box % (WIDTH / 64) * 64, row, full[slot]);
    }
  }

  DEVICE u32 front(u32 slots, u32 count) {
    full[count % SLOTS].wait(count / SLOTS);
    return slots + count % SLOTS * SLOT;
  }

  DEVICE void pop(u32 count) {
    if (threadIdx.x % 32 == 0) empty[count % SLOTS].arrive();
  }
};

template <typename Queries, typename Keys> DEVICE void start_scores(float (&scores)[KEYS / 2], u32 queries, u32 keys) {
  // Without this, the compiler keeps every descriptor of the queries in a register of its own.
  asm volatile("" : "+r"(queries));
  u64 a = descriptor(queries), b = descriptor(keys);
  wgmma_begin();
  UNROLL for (int term = TERMS - 1; term >= 0; term--) {
    UNROLL for (int d = 0; d < KEY_DIM / 16; d++) {
      int in_queries = term / 2 * Queries::PLANE + d / 4 * Queries::BOX + d % 4 * 32;
      int in_keys = term % 2 * Keys::PLANE + d / 4 * Keys::BOX + d % 4 * 32;
      wgmma<KEYS>(scores, a + (in_queries >> 4), b + (in_keys >> 4), term < TERMS - 1 || d > 0);
    }
  }
  wgmma_commit();
}

// The sums of `weights · values`. Tensor cores truncate as they accumulate. Over thousands of keys
// that would show under EXACT, so there each block of keys is summed apart.
template <typename Values> struct Output {
  float sums[SLICE / 2] = {}, apart[EXACT ? SLICE / 2 : 1];
  u32 weights[PLANES][KEYS / 4];

  DEVICE void round(float (&scores)[KEYS / 2]) {
    UNROLL for (int i = 0; i < KEYS / 4; i++) {
      UNROLL for (int plane = 0; plane < PLANES; plane++) weights[plane][i] = take_plane(scores[2 * i], scores[2 * i + 1]);
    }
  }

  DEVICE void start(u32 values) {
    constexpr int WIDTH = SLICE < 128 ? SLICE : 128;
    u64 b = descriptor(values, Values::BOX);
    wgmma_begin();
    UNROLL for (int term = TERMS - 1; term >= 0; term--) {
      UNROLL for (int key = 0; key < KEYS / 16; key++) {
        UNROLL for (int column = 0; column < SLICE; column += WIDTH) {
          int offset = term % 2 * Values::PLANE + column / 64 * Values::BOX + key * 16 * 128;
          wgmma<WIDTH>((EXACT ? apart : sums) + column / 2, weights[term / 2] + 4 * key, b + (offset >> 4),
                       !EXACT || term < TERMS - 1 || key > 0);
        }
      }
    }
    wgmma_commit();
  }

  DEVICE void wait() {
    if constexpr (EXACT) {
      wgmma_wait<0>(apart);
      UNROLL for (int i = 0; i < SLICE / 2; i++) sums[i] += apart[EXACT * i];
    } else {
      wgmma_wait<0>(sums);
    }
  }
};
