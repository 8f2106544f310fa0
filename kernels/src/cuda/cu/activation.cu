// The activation of an MLP or of an expert. FUNCTION is one of these, and LIMITED says whether it
// has a limit or an offset.

enum Function { SWISH, GELU_TANH, RELU_SQUARED, GELU };

// Unless EXACT, one special-function instruction. Its error is below that of rounding x to bf16.
DEVICE float times_sigmoid(float x, float of) {
  if (EXACT) return x * sigmoid(of);
  float tangent;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tangent) : "f"(0.5f * of));
  return fmaf(0.5f * x, tangent, 0.5f * x);
}

struct ActivationConstants {
  float alpha, limit, up_offset;

  DEVICE float operator()(float x) const {
    if (FUNCTION == SWISH) return times_sigmoid(x, alpha * x);
    // (1 + tanh(y)) / 2 is sigmoid(2y).
    if (FUNCTION == GELU_TANH) return times_sigmoid(x, 1.5957691216f * (x + 0.044715f * x * x * x));
    return x * (FUNCTION == GELU ? normcdff(x) : at_least(x, 0));
  }

  DEVICE float operator()(float gate, float up) const {
    if (!LIMITED) return (*this)(gate) * up;
    return (*this)(at_most(gate, limit)) * (at_most(at_least(up, -limit), limit) + up_offset);
  }
};
