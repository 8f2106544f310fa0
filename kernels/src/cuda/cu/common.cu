// What all kernels share. NVRTC compiles these files as one, without the toolkit's headers, for one
// network: compile.rs defines its widths, and which parts it needs.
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

DEVICE void store_operand(bf16* matrix, size_t row, int width, int column, Eight x, int planes = PLANES) {
  bf16* to = matrix + row * planes * width + column;
  store(to, x);
  if (planes == 2) store(to + width, x);
}

// Over each aligned group of LANES lanes.
template <int LANES> DEVICE float sum_across(float x) {
  UNROLL for (int step = LANES / 2; step > 0; step /= 2) x += __shfl_xor_sync(WARP, x, step);
  return x;
}

template <int LANES> DEVICE float max_across(float x) {
  UNROLL for (int step = LANES / 2; step > 0; step /= 2) x = fmaxf(x, __shfl_xor_sync(WARP, x, step));
  return x;
}

DEVICE float sigmoid(float x) { return EXACT ? 1 / (1 + expf(-x)) : __fdividef(1, 1 + __expf(-x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }

// Orders by logit, and then by lower id. No rank is 0.
DEVICE u64 rank_of(float logit, u32 id) {
  u32 bits = __float_as_uint(logit + 0.0f);
  return (u64)(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~id;
}
