// A compressor's weighted means.
//
// A summary belongs in row `key row / rate` of its cache, by the token that completes it. Such tokens
// are at least `rate` apart, so no two share a row, wherever their sequences start.

struct Summarize {
  product_t* out;
  Place* out_places;
  Products values, gates;  // The rows before the first are the end of the chunk before.
  const float* position_bias;
  const Place* places;
  int rows, first_key, rate, dim, width;
};

// One block for each row of the cache that the chunk may complete.
KERNEL(ROW_THREADS) summarize(PARAMETERS(Summarize)) {
  await_previous_kernel();
  int start = (p.first_key / p.rate + blockIdx.x) * p.rate - p.first_key, row = -1;
  for (int i = max(start, 0); i < min(start + p.rate, p.rows); i++) {
    if ((p.places[i].position + 1) % p.rate == 0) row = i;
  }
  Place place = p.places[max(row, 0)];
  int position = place.position, first = row < 0 ? -1 : position + 1 - p.rate;
  if (threadIdx.x == 0) p.out_places[blockIdx.x] = {first, place.length, place.key_row, {first, first, first}};

  int tokens = row < 0 ? 0 : min(p.width / p.dim * p.rate, position + 1);
  for (int element = threadIdx.x; element < p.dim; element += ROW_THREADS) {
    auto column = [&](int age) { return element + (age < p.rate ? p.width - p.dim : 0); };
    auto gate = [&](int age) {
      return p.gates.one(row - age, column(age)) + p.position_bias[(position - age) % p.rate * p.width + column(age)];
    };
    float peak = -3e38f, sum = 0, total = tokens == 0;
    for (int age = 0; age < tokens; age++) peak = fmaxf(peak, gate(age));
    for (int age = 0; age < tokens; age++) {
      float weight = expf(gate(age) - peak);
      sum += weight * p.values.one(row - age, column(age));
      total += weight;
    }
    p.out[(size_t)blockIdx.x * p.dim + element] = EXACT ? (product_t)(sum / total) : (product_t)(pack(sum / total, 0) & 0xffff);
  }
}
