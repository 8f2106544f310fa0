// sm_90a's asynchronous machinery: barriers in shared memory, the tensor copy engine and wgmma.

struct __align__(64) TensorMap {
  u64 opaque[16];
};

struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(this)), "r"(arrivals));
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(this)) : "memory");
  }

  // Arrives at this barrier's twin in a block of the cluster.
  DEVICE void arrive_in_block(int rank) {
    asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [twin]; }"
                 :: "r"(shared_address(this)), "r"(rank) : "memory");
  }

  // Arrives once this thread's `fetch_chunk`s have landed.
  DEVICE void arrive_after_fetches() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(shared_address(this)) : "memory");
  }

  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(shared_address(this)), "r"(bytes) : "memory");
  }

  // Returns once phase `phase` is complete. Phase -1 always is.
  DEVICE void wait(int phase) {
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again; }"
                 :: "r"(shared_address(this)), "r"(phase & 1) : "memory");
  }
};

// Copies one box of a matrix to shared memory. Rows past the matrix's end become zeros.
DEVICE void copy_box(u32 to, const TensorMap& map, int column, int row, Barrier& landed) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :: "r"(to), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&landed)) : "memory");
}

// Likewise, but what is read only `once` leaves L2 first.
DEVICE void copy_box(u32 to, const TensorMap& map, int column, int row, Barrier& landed, bool once) {
  constexpr u64 EVICT_FIRST = 0x12f0000000000000, EVICT_NORMALLY = 0x1000000000000000;
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3}], [%4], %5;"
               :: "r"(to), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&landed)),
                  "l"(once ? EVICT_FIRST : EVICT_NORMALLY) : "memory");
}

// Likewise, to the same place in both blocks of a cluster.
DEVICE void copy_box_to_both(u32 to, const TensorMap& map, int column, int row, Barrier& landed) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3}], [%4], %5;"
               :: "r"(to), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&landed)), "h"((short)3) : "memory");
}

// Describes rows of 128 swizzled bytes to wgmma. `next_box` is the way to the next 64 columns, which
// only a transposed operand needs.
DEVICE u64 descriptor(u32 address, u32 next_box = 16) {
  constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = 1024;
  return SWIZZLE_128 | EIGHT_ROWS >> 4 << 32 | (u64)(next_box >> 4) << 16 | (address & 0x3ffff) >> 4;
}

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving work on these registers across this point.
template <int N> DEVICE void pin(float (&values)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(values[i]) :: "memory");
}

// Waits until at most PENDING groups are in flight.
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Likewise, after which `sum` may be read.
template <int PENDING, int N> DEVICE void wgmma_wait(float (&sum)[N]) {
  wgmma_wait<PENDING>();
  pin(sum);
}

#define SUMS_8(s, i) "+f"(s[i]), "+f"(s[i + 1]), "+f"(s[i + 2]), "+f"(s[i + 3]), \
                     "+f"(s[i + 4]), "+f"(s[i + 5]), "+f"(s[i + 6]), "+f"(s[i + 7])
#define SUMS_16(s, i) SUMS_8(s, i), SUMS_8(s, i + 8)
#define SUMS_32(s, i) SUMS_16(s, i), SUMS_16(s, i + 16)
#define SUMS_64(s) SUMS_32(s, 0), SUMS_32(s, 32)

// The operands that hold a result of each width.
#define RESULT_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define RESULT_24 RESULT_16 ", %8, %9, %10, %11"
#define RESULT_32 RESULT_24 ", %12, %13, %14, %15"
#define RESULT_40 RESULT_32 ", %16, %17, %18, %19"
#define RESULT_48 RESULT_40 ", %20, %21, %22, %23"
#define RESULT_56 RESULT_48 ", %24, %25, %26, %27"
#define RESULT_64 RESULT_56 ", %28, %29, %30, %31"
#define RESULT_72 RESULT_64 ", %32, %33, %34, %35"
#define RESULT_80 RESULT_72 ", %36, %37, %38, %39"
#define RESULT_88 RESULT_80 ", %40, %41, %42, %43"
#define RESULT_96 RESULT_88 ", %44, %45, %46, %47"
#define RESULT_104 RESULT_96 ", %48, %49, %50, %51"
#define RESULT_112 RESULT_104 ", %52, %53, %54, %55"
#define RESULT_120 RESULT_112 ", %56, %57, %58, %59"
#define RESULT_128 RESULT_120 ", %60, %61, %62, %63"
#define RESULT_136 RESULT_128 ", %64, %65, %66, %67"
#define RESULT_144 RESULT_136 ", %68, %69, %70, %71"
#define RESULT_152 RESULT_144 ", %72, %73, %74, %75"
#define RESULT_160 RESULT_152 ", %76, %77, %78, %79"

// `add` is the operand that says whether to add to the result, and `rest` what follows that flag.
#define WGMMA(n, factors, add, rest) \
  "{ .reg .pred add; setp.ne.b32 add, " add ", 0;\n" \
  "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {" RESULT_##n "}, " factors ", add, " rest "; }"

// sum = a · bᵀ, N wide, plus sum if `add`.
template <int N> DEVICE void wgmma(float* sum, u64 a, u64 b, bool add) {
#define INPUTS "l"(a), "l"(b), "r"((int)add)
  if constexpr (N == 32) asm volatile(WGMMA(32, "%16, %17", "%18", "1, 1, 0, 0") : SUMS_16(sum, 0) : INPUTS);
  if constexpr (N == 64) asm volatile(WGMMA(64, "%32, %33", "%34", "1, 1, 0, 0") : SUMS_32(sum, 0) : INPUTS);
  if constexpr (N == 128) asm volatile(WGMMA(128, "%64, %65", "%66", "1, 1, 0, 0") : SUMS_64(sum) : INPUTS);
#undef INPUTS
}

// The same for a · b, with `a` in registers.
template <int N> DEVICE void wgmma(float* sum, const u32* a, u64 b, bool add) {
#define INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"((int)add)
  if constexpr (N == 64) asm volatile(WGMMA(64, "{%32, %33, %34, %35}, %36", "%37", "1, 1, 1") : SUMS_32(sum, 0) : INPUTS);
  if constexpr (N == 128) asm volatile(WGMMA(128, "{%64, %65, %66, %67}, %68", "%69", "1, 1, 1") : SUMS_64(sum) : INPUTS);
#undef INPUTS
}

// The start of the dynamic shared memory, for a swizzle that repeats every 1024 bytes.
DEVICE u32 swizzled_shared() { return (shared_address(dynamic_shared) + 1023) & ~1023u; }
