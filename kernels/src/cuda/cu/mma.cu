// The tensor cores of sm_80 and later, and the way to them through shared memory.

extern __shared__ __align__(128) char dynamic_shared[];

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Starts a copy of 16 bytes, or of zeros in their place.
DEVICE void fetch_chunk(u32 to, const void* from, bool exists = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(to), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

DEVICE void commit_fetches() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for the whole block's copies, except for the last PENDING commits.
template <int PENDING> DEVICE void await_fetches() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
  __syncthreads();
}

// Where a 16-byte chunk lies in a tile. The swizzle keeps ldmatrix off bank conflicts.
template <int CHUNKS> DEVICE u32 swizzled(int row, int chunk) {
  return (row * CHUNKS + (chunk ^ (CHUNKS == 4 ? row >> 1 & 3 : row & 7))) * 16;
}

// Four 8 × 8 matrices. Each lane gives the address of one row.
template <bool TRANSPOSED> DEVICE void load_fragments(u32 (&r)[4], u32 address) {
  if (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address));
  }
}

DEVICE void mma(float* sum, const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, "
      "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Given its pairs from two neighbouring 8 × 8 matrices, an even lane gets four columns of the left
// one and an odd lane four of the right, so that four lanes can write a whole 32-byte sector.
DEVICE uint2 trade_pairs(u32 left, u32 right) {
  bool odd = threadIdx.x % 2;
  u32 traded = __shfl_xor_sync(WARP, odd ? left : right, 1);
  return odd ? make_uint2(traded, right) : make_uint2(left, traded);
}

// Of an 8 × 8 matrix, of which each lane holds a pair.
DEVICE u32 transposed(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}
