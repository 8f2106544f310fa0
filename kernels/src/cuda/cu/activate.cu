// From an MLP's first products to the operands of its second.

struct Activate {
  Operands out;
  Products gate;
  Products up;           // or nulls
  const float* factors;  // rows that multiply the result, or null
  ActivationConstants activation;
  int width;
};

KERNEL(ROW_THREADS) activate(PARAMETERS(Activate)) {
  await_previous_kernel();
  _Pragma("unroll 2")
  for (int column = blockIdx.y * ROW_STEP + threadIdx.x * 8; column < p.width; column += gridDim.y * ROW_STEP) {
    Eight x = p.gate.eight(blockIdx.x, column);
    if (p.up.values) {
      Eight up = p.up.eight(blockIdx.x, column);
      UNROLL for (int i = 0; i < 8; i++) x.at[i] = p.activation(x.at[i], up.at[i]);
    } else {
      UNROLL for (int i = 0; i < 8; i++) x.at[i] = p.activation(x.at[i]);
    }
    if (p.factors) x.scale(1, load(p.factors + (size_t)blockIdx.x * p.width + column));
    p.out.set(blockIdx.x, column, x);
  }
}
