// What the kernels for sparse attention share: which keys each token sees.

struct AttendSparsely {
  Operands out, q;
  // The caches: keys for a window of tokens, keys for each `rate` tokens, and values for the latter.
  Operands recent, keys, values;
  const Place* places;
  // For each row and key-value head, up to `top_k` blocks of `block` keys, in ascending order. If it
  // is null, all keys are seen.
  const u32* lists;
  const float* sinks;  // or null
  int rows, heads, kv_heads, out_dim, window, rate, block, top_k;
  float scale;  // with log2(e)
};

// The rows of the caches that a token sees: `recent` in its window, and then the others.
struct Entries {
  const AttendSparsely& p;
  const u32* list;
  int own_row, first_key, recent, count;

  DEVICE Entries(const AttendSparsely& p, size_t token, int kv_head) : p(p) {
    Place place = p.places[token];
    list = p.lists ? p.lists + (token * p.kv_heads + kv_head) * p.top_k : nullptr;
    own_row = place.key_row + place.position;
    first_key = (place.key_row + p.rate - 1) / p.rate;
    recent = min(p.window, place.position + 1);
    int seen = (place.position + 1) / p.rate, listed = min((seen + p.block - 1) / p.block, p.top_k);
    // Only the last block can be cut short.
    if (list && listed > 0) seen = (listed - 1) * p.block + min(p.block, seen - (int)list[listed - 1] * p.block);
    count = recent + seen;
  }

  DEVICE int row(int entry) const {
    if (entry >= count) return 0;
    if (entry < recent) return own_row - entry;
    entry -= recent;
    if (list && p.block == 1) return first_key + list[entry];
    return first_key + (list ? list[entry / p.block] * p.block + entry % p.block : entry);
  }
};
