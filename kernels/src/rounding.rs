//! Rounds as a server does, to show how far that moves a model's logits.
//!
//! A server rounds weights and activations alike. An error in either moves a product by as much, so
//! here the activations take a coarser step that stands for both, and the weights stay as they are.

/// The steps to which significands, which lie between 1 and 2, are rounded. At 0 they are kept.
///
/// FP8 in E4M3 has a step of 1/8, and bf16 of 1/128. The default rounds nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rounding {
    /// For what goes into a block's first projections, and into its last. Routers are spared.
    pub inputs: f32,
    /// For keys and values, or their latent vectors.
    pub cache: f32,
}

/// Has its twin in rows.cu.
pub(crate) fn coarsen(values: &mut [f32], step: f32) {
    const EXPONENT: u32 = 0x7f80_0000;
    if step == 0.0 {
        return;
    }
    for value in values {
        let unit = f32::from_bits(value.to_bits() & EXPONENT) * step;
        *value = if unit > 0.0 { (*value / unit).round_ties_even() * unit } else { *value };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_eighth_is_e4m3_at_any_scale() {
        let mut values = [0.0, 1.06, -1.07, 1.99, 300.0, 0.3];
        coarsen(&mut values, 0.125);
        // torch.tensor(values).to(torch.float8_e4m3fn)
        assert_eq!(values, [0.0, 1.0, -1.125, 2.0, 288.0, 0.3125]);
    }
}
