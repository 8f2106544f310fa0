// Turns rows of a quantized matrix into bf16 planes, just before a product needs them.

// Mirrors `format` in image/packed.rs.
enum Format : u32 { BF16, F16, F32, FP8, FP4 };

// One of the tensors that are stacked into the matrix. Mirrors the words in image/packed.rs.
struct __align__(16) Packed {
  // From the stage's base.
  u64 values, grid;
  u32 first_row, rows, columns;
  Format format, grid_format;
  // No scales if `grid_columns` is 0. The tensor starts `skipped_rows` into a block.
  u32 grid_columns, block_rows, block_columns, skipped_rows;
  float multiplier, divisor;
  u32 unused;
};

// Both small formats are moved into the low end of fp32's range, denormals included, and scaled up.
DEVICE float from_fp8(u32 bits) {
  float value = __uint_as_float((bits & 0x80) << 24 | (bits & 0x7f) << 20) * 0x1p120f;
  return (bits & 0x7f) == 0x7f ? __uint_as_float(0x7fc00000u) : value;
}

DEVICE float from_fp4(u32 bits) { return __uint_as_float((bits & 8) << 28 | (bits & 7) << 22) * 0x1p126f; }

DEVICE float element(Format format, const unsigned char* data, size_t index) {
  float value;
  switch (format) {
    case BF16: return widen(((const bf16*)data)[index]);
    case F16: asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(((const unsigned short*)data)[index])); return value;
    case F32: return ((const float*)data)[index];
    case FP8: return from_fp8(data[index]);
    default: return from_fp4(data[index / 2] >> index % 2 * 4);
  }
}

// One block per row, from `first_row` on. `low` may be null. Padding becomes zeros.
KERNEL(ROW_THREADS) unpack(
    bf16* high, bf16* low, int width, u32 first_row, const unsigned char* base, const Packed* parts, int count) {
  await_previous_kernel();
  u32 row = first_row + blockIdx.x;
  while (count > 1) {
    if (parts[count / 2].first_row <= row) parts += count / 2;
    count -= count / 2;
  }
  Packed part = *parts;
  row -= part.first_row;
  const unsigned char* values = base + part.values;
  size_t grid_row = (size_t)((row + part.skipped_rows) / part.block_rows) * part.grid_columns;
  auto scale = [&](u32 column) {
    if (part.grid_columns == 0) return 1.0f;
    float factor = element(part.grid_format, base + part.grid, grid_row + column / part.block_columns);
    return factor * part.multiplier / part.divisor;
  };
  bool in_eights = part.format >= FP8 && part.columns % 8 == 0 && part.block_columns % 8 == 0 && row < part.rows;

  for (u32 column = threadIdx.x * 8; column < width; column += ROW_STEP) {
    size_t index = (size_t)row * part.columns + column;
    Eight x = {};
    if (in_eights) {
      u64 bits = part.format == FP8 ? *(const u64*)(values + index) : *(const u32*)(values + index / 2);
      float factor = scale(column);
      UNROLL for (int i = 0; i < 8; i++) {
        x.at[i] = factor * (part.format == FP8 ? from_fp8(bits >> 8 * i) : from_fp4(bits >> 4 * i));
      }
    } else if (row < part.rows) {
      UNROLL for (int i = 0; i < 8; i++) {
        if (column + i < part.columns) x.at[i] = scale(column + i) * element(part.format, values, index + i);
      }
    }
    size_t to = (size_t)blockIdx.x * width + column;
    store(high + to, x);
    if (low) store(low + to, x);
  }
}
