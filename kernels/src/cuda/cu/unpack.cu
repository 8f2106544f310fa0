// Turns rows of a quantized matrix into bf16 planes, just before a product needs them.

// These mirror `Dtype` and `Layout` in tensor/.
enum Format : u32 { BF16, F16, F32, FP8, FP4, E8M0, U4, U8, I8, I32, I64 };
enum Layout : u32 { ROW_MAJOR, COLUMN_MAJOR, WORDS_ALONG_ROWS, WORDS_ALONG_COLUMNS, AWQ, REPEATED };

// A view of a stored matrix, or all zeros where there is none. Mirrors `source` in blob/packed.rs.
struct Source {
  // From the stage's base to where the matrix's first row would lie.
  u64 at;
  Format format;
  Layout layout;
  u32 height, width, first, run, period, skipped;
};

// One of the tensors that are stacked into the matrix. Mirrors `describe` in blob/packed.rs.
struct __align__(16) Packed {
  Source values, grid, zeros, groups;
  u32 first_row, rows, block_rows, block_columns;
  float multiplier, divisor, zero;
  u32 unused;
};

// Both small floats are moved into the low end of fp32's range, denormals included, and scaled up.
DEVICE float from_fp8(u32 bits) {
  float value = __uint_as_float((bits & 0x80) << 24 | (bits & 0x7f) << 20) * 0x1p120f;
  return (bits & 0x7f) == 0x7f ? __uint_as_float(0x7fc00000u) : value;
}

DEVICE float from_fp4(u32 bits) { return __uint_as_float((bits & 8) << 28 | (bits & 7) << 22) * 0x1p126f; }

DEVICE bool has_nibbles(Format format) { return format == FP4 || format == U4; }

DEVICE bool has_bytes(Format format) { return format == FP8 || format == E8M0 || format == U8 || format == I8; }

// An element of four or eight bits, from the low end of `bits`.
DEVICE float from_bits(Format format, u32 bits) {
  switch (format) {
    case FP8: return from_fp8(bits);
    case FP4: return from_fp4(bits);
    case U4: return bits & 15;
    case U8: return bits & 255;
    case I8: return (signed char)bits;
    default: bits &= 255; return __uint_as_float(bits == 255 ? 0x7fc00000u : bits ? bits << 23 : 1 << 22);
  }
}

DEVICE u32 stored_row(const Source& source, u32 row) {
  row += source.skipped;
  return source.first + (source.run == source.period ? row : row / source.run * source.period + row % source.run);
}

DEVICE size_t index_of(const Source& source, u32 row, u32 column) {
  size_t height = source.height, width = source.width;
  u32 shift = has_nibbles(source.format) ? 3 : 2, mask = (1 << shift) - 1;
  switch (source.layout) {
    case ROW_MAJOR: return row * width + column;
    case COLUMN_MAJOR: return column * height + row;
    case WORDS_ALONG_ROWS: return (((column >> shift) * height + row) << shift) + (column & mask);
    case WORDS_ALONG_COLUMNS: return (((row >> shift) * width + column) << shift) + (row & mask);
    case AWQ: return column * height + row / 8 * 8 + row % 2 * 4 + row % 8 / 2;
    default: return 0;
  }
}

// `row` is a stored one.
DEVICE float element(const Source& source, const unsigned char* base, u32 row, u32 column) {
  const unsigned char* data = base + source.at;
  size_t index = index_of(source, row, column);
  float value;
  switch (source.format) {
    case BF16: return widen(((const bf16*)data)[index]);
    case F16: asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(((const unsigned short*)data)[index])); return value;
    case F32: return ((const float*)data)[index];
    case I32: return ((const int*)data)[index];
    case I64: return ((const long long*)data)[index];
    default: return from_bits(source.format, has_nibbles(source.format) ? data[index / 2] >> index % 2 * 4 : data[index]);
  }
}

struct Unpack {
  bf16 *high, *low;  // The second plane may be null.
  const unsigned char* base;
  const Packed* parts;
  int count, width;
  u32 first_row;
};

// One block per row. Padding becomes zeros.
KERNEL(ROW_THREADS) unpack(PARAMETERS(Unpack)) {
  await_previous_kernel();
  const unsigned char* base = p.base;
  const Packed* parts = p.parts;
  int count = p.count, width = p.width;
  u32 row = p.first_row + blockIdx.x;
  while (count > 1) {
    if (parts[count / 2].first_row <= row) parts += count / 2;
    count -= count / 2;
  }
  const Packed part = *parts;
  const Source& values = part.values;
  bool exists = row - part.first_row < part.rows;
  row = stored_row(values, row - part.first_row);
  // A column's zero and its factor.
  auto scales = [&](u32 column) {
    if (!part.grid.width) return make_float2(0, 1);
    u32 block = row / part.block_rows;
    u32 group = part.groups.width ? (u32)element(part.groups, base, stored_row(part.groups, 0), column)
                                  : column / part.block_columns;
    float zero = part.zeros.width ? element(part.zeros, base, stored_row(part.zeros, block), group) : 0;
    float factor = element(part.grid, base, stored_row(part.grid, block), group);
    return make_float2(zero + part.zero, factor * part.multiplier / part.divisor);
  };
  bool nibbles = has_nibbles(values.format);
  bool together = values.layout == ROW_MAJOR ? nibbles || has_bytes(values.format)
                                             : nibbles && values.layout == WORDS_ALONG_ROWS;
  bool in_eights = together && values.width % 8 == 0 && part.block_columns % 8 == 0 && !part.groups.width;

  for (u32 column = threadIdx.x * 8; column < width; column += ROW_STEP) {
    Eight x = {};
    if (exists && in_eights) {
      size_t index = index_of(values, row, column);
      const unsigned char* data = base + values.at;
      u64 bits = nibbles ? *(const u32*)(data + index / 2) : *(const u64*)(data + index);
      auto [zero, factor] = scales(column);
      UNROLL for (int i = 0; i < 8; i++) x.at[i] = (from_bits(values.format, bits >> (nibbles ? 4 : 8) * i) - zero) * factor;
    } else if (exists) {
      for (int i = 0; i < 8 && column + i < values.width; i++) {
        auto [zero, factor] = scales(column + i);
        float value = (element(values, base, row, column + i) - zero) * factor;
        UNROLL for (int j = 0; j < 8; j++) x.at[j] = j == i ? value : x.at[j];
      }
    }
    size_t to = (size_t)blockIdx.x * width + column;
    store(p.high + to, x);
    if (p.low) store(p.low + to, x);
  }
}
