// What all kernels share. NVRTC compiles these files without the toolkit's headers, and kernel.rs
// says which go together. Names in capitals that no file defines come from the Rust side.
//
// Each kernel takes one struct, whose Rust twin has the same name. The compiler checks that they agree.
//
// All arithmetic is fp32. Values are rounded in two places only:
// - An *operand* goes into a tensor-core product, as bf16. Under EXACT each row of operands is
//   followed by a second plane, of what that rounding lost, and the two together keep 16 bits.
// - A *product* comes out of cuBLASLt, as bf16, or as fp32 under EXACT.

typedef unsigned short bf16;
typedef unsigned int u32;
typedef unsigned long long u64;

#if EXACT
typedef float product_t;
#else
typedef bf16 product_t;
#endif

constexpr int PLANES = EXACT ? 2 : 1;
constexpr u32 WARP = 0xffffffffu;

#define DEVICE __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define UNROLL _Pragma("unroll")
#define PARAMETERS(Type) const __grid_constant__ Type p
#define MINUS_INFINITY __uint_as_float(0xff800000u)

// Of a kernel that works on each token's row alone. Its row is blockIdx.x.
constexpr int ROW_THREADS = 128;
constexpr int ROW_STEP = ROW_THREADS * 8;

// For the assertions that mirror.rs writes.
#define OFFSET_OF(Type, field) (size_t)__INTADDR__(&((Type*)0)->field)
template <typename A, typename B> constexpr bool same = false;
template <typename A> constexpr bool same<A, A> = true;
template <typename T> constexpr bool is_address = same<T, u64>;
template <typename T> constexpr bool is_address<T*> = true;
template <typename T> struct Argument;
template <typename T> struct Argument<void(T)> { typedef T type; };
template <typename T> struct Element;
template <typename T> struct Element<T*> { typedef T type; };
template <typename T> struct Element<const T*> { typedef T type; };
template <typename T, size_t N> struct Element<T[N]> { typedef T type; };

// From sm_90 on, a kernel is launched while the one before it drains. Every kernel calls this
// before it touches global memory.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE u32 pack(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

DEVICE float first_of(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float second_of(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }
DEVICE float widen(bf16 x) { return first_of(x); }
DEVICE float widen(float x) { return x; }

// Rounds two values to bf16, and leaves in them what the rounding lost.
DEVICE u32 take_plane(float& first, float& second) {
  u32 pair = pack(first, second);
  first -= first_of(pair);
  second -= second_of(pair);
  return pair;
}

// The unit of memory access: every width is a multiple of eight.
struct Eight {
  float at[8];

  DEVICE void operator+=(const Eight& other) {
    UNROLL for (int i = 0; i < 8; i++) at[i] += other.at[i];
  }

  DEVICE void add_scaled(float factor, const Eight& other) {
    UNROLL for (int i = 0; i < 8; i++) at[i] += factor * other.at[i];
  }

  DEVICE void scale(float factor) {
    UNROLL for (int i = 0; i < 8; i++) at[i] *= factor;
  }

  DEVICE float sum_of_squares() const {
    float sum = 0;
    UNROLL for (int i = 0; i < 8; i++) sum += at[i] * at[i];
    return sum;
  }

  DEVICE void scale(float factor, const Eight& weight) {
    UNROLL for (int i = 0; i < 8; i++) at[i] = at[i] * factor * weight.at[i];
  }
};

DEVICE Eight load(const float* from) {
  float4 a = ((const float4*)from)[0], b = ((const float4*)from)[1];
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

DEVICE Eight load(const bf16* from) {
  uint4 a = *(const uint4*)from;
  return {{first_of(a.x), second_of(a.x), first_of(a.y), second_of(a.y),
           first_of(a.z), second_of(a.z), first_of(a.w), second_of(a.w)}};
}

DEVICE void store(float* to, const Eight& x) {
  ((float4*)to)[0] = make_float4(x.at[0], x.at[1], x.at[2], x.at[3]);
  ((float4*)to)[1] = make_float4(x.at[4], x.at[5], x.at[6], x.at[7]);
}

// Leaves in `x` what the rounding lost.
DEVICE void store(bf16* to, Eight& x) {
  *(uint4*)to = make_uint4(take_plane(x.at[0], x.at[1]), take_plane(x.at[2], x.at[3]),
                           take_plane(x.at[4], x.at[5]), take_plane(x.at[6], x.at[7]));
}

// Rows of products, with the bias that they still lack, or null.
struct Products {
  const product_t* values;
  const float* bias;
  int pitch;

  DEVICE Eight eight(long long row, int column) const {
    Eight x = load(values + row * pitch + column);
    if (bias) x += load(bias + column);
    return x;
  }

  DEVICE float one(long long row, int column) const {
    return widen(values[row * pitch + column]) + (bias ? bias[column] : 0);
  }
};

// Rows of operands. A row's second plane lies `low` after its first, unless that is 0.
struct Operands {
  bf16* values;
  int pitch, low;

  DEVICE bf16* at(long long row, int column) const { return values + row * pitch + column; }

  DEVICE Eight eight(long long row, int column) const {
    Eight x = load(at(row, column));
    if (low) x += load(at(row, column) + low);
    return x;
  }

  DEVICE void set(long long row, int column, Eight x) const {
    store(at(row, column), x);
    if (low) store(at(row, column) + low, x);
  }
};

// An fp32 product of both planes of each row, as two rows that are yet to be added.
struct PairedRows {
  const float* values;
  const float* bias;
  int pitch;

  DEVICE float one(size_t row, int column) const {
    const float* high = values + 2 * row * pitch + column;
    return high[pitch] + high[0] + (bias ? bias[column] : 0);
  }
};

// Where a row is in its sequence.
struct Place {
  int position;
  int length;   // of the whole sequence
  int key_row;  // of the sequence's first token, in a layer's cache
  int axes[3];  // RoPE's positions. In text all are `position`.
};

// Consecutive rows of one sequence.
struct __align__(16) Tile {
  int row;       // of the first, in the chunk
  int rows;
  int position;  // of the first, in its sequence
  int key_row;   // of the sequence's first token, in a layer's cache
};

// Over each aligned group of GROUP lanes.
template <int GROUP> DEVICE float sum_across(float x) {
  UNROLL for (int step = GROUP / 2; step > 0; step /= 2) x += __shfl_xor_sync(WARP, x, step);
  return x;
}

template <int GROUP> DEVICE float max_across(float x) {
  UNROLL for (int step = GROUP / 2; step > 0; step /= 2) x = fmaxf(x, __shfl_xor_sync(WARP, x, step));
  return x;
}

// Over each aligned group of any power of two of threads. The whole block must call it.
template <int THREADS> DEVICE float sum_across_threads(float x) {
  x = sum_across<(THREADS < 32 ? THREADS : 32)>(x);
  if constexpr (THREADS > 32) {
    __shared__ float sums[32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = x;
    __syncthreads();
    x = 0;
    UNROLL for (int warp = 0; warp < THREADS / 32; warp++) x += sums[threadIdx.x / THREADS * (THREADS / 32) + warp];
  }
  return x;
}

// The sum of `x` over all earlier threads of the block, and over all of them.
DEVICE int2 sum_before(int x) {
  __shared__ int sums[32];
  int lane = threadIdx.x % 32, through = x;
  UNROLL for (int step = 1; step < 32; step *= 2) {
    int earlier = __shfl_up_sync(WARP, through, step);
    if (lane >= step) through += earlier;
  }
  __syncthreads();
  if (lane == 31) sums[threadIdx.x / 32] = through;
  __syncthreads();
  int warp_sum = lane < blockDim.x / 32 ? sums[lane] : 0;
  return make_int2(through - x + __reduce_add_sync(WARP, lane < threadIdx.x / 32 ? warp_sum : 0),
                   __reduce_add_sync(WARP, warp_sum));
}

DEVICE float sigmoid(float x) { return EXACT ? 1 / (1 + expf(-x)) : __fdividef(1, 1 + __expf(-x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }
DEVICE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// Unlike fminf, these keep a NaN.
DEVICE float at_most(float x, float limit) { return x > limit ? limit : x; }
DEVICE float at_least(float x, float limit) { return x < limit ? limit : x; }

// Bits that are in the order of the values.
DEVICE u32 ordered(float value) {
  u32 bits = __float_as_uint(value + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// Orders by value, and then by lower id. No rank is 0.
DEVICE u64 rank_of(float value, u32 id) { return (u64)ordered(value) << 32 | ~id; }
