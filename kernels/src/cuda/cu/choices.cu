// What the kernels of a mixture of experts share. A token's choices are numbered `token * top_k + rank`.

constexpr int MAX_EXPERTS = 1024;

struct __align__(8) Choice {
  u32 expert;
  float weight;
};

// Choices of one expert that are multiplied together: `count` of the sorted ones, from `first` on.
struct __align__(16) ExpertTile {
  int expert, first, count;
  int all_tiles;  // Always present in the first.
};

// What a product of experts gives.
enum ExpertResult { GATED, ACTIVATED, PLAIN };

// One product of each of a group's experts. Its results are in the choices' sorted order.
struct ExpertJob {
  void* out;  // products if PLAIN, or else operands
  Operands x;
  const u32* order;  // The row of `x` for each sorted choice, or null if `x` is sorted.
  const ExpertTile* tiles;
  // `[expert][outputs][inputs]`, or if GATED `[expert][gate or up][outputs][inputs]`.
  const bf16 *high, *low;  // The second plane may be null.
  const float* bias;       // or null
  int inputs, outputs;

  // Under EXACT each 64 inputs take a step for every term: high·high, low·high and maybe high·low.
  DEVICE int terms() const { return !EXACT ? 1 : low ? 3 : 2; }
  DEVICE int steps() const { return (inputs + 63) / 64 * terms(); }
};
