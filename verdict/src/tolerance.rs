//! How far a healthy backend's logits may be from the reference's.

/// The largest error in a difference of two logits that counts as rounding, in nats.
///
/// `docs/verdicts.md` sets the defaults beside what healthy servers showed.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Tolerance(f64);

impl Tolerance {
    /// For bf16, fp16 and fp32.
    pub const BITS_16: Self = Self(0.5);
    /// For 8-bit weights.
    pub const BITS_8: Self = Self(1.2);
    /// For 4-bit weights.
    pub const BITS_4: Self = Self(6.0);

    /// Even fp32 servers sum in another order than we do.
    const SMALLEST: f64 = 0.05;
    /// Noise whose worst case is the tolerance gives a KL divergence below its square over this.
    const KL_DIVISOR: f64 = 10.0;

    /// One that was measured or chosen.
    pub fn new(nats: f64) -> Self {
        Self(nats.max(Self::SMALLEST))
    }

    /// In nats.
    pub fn get(self) -> f64 {
        self.0
    }

    /// The size of the noise that would give this KL divergence.
    pub(crate) fn noise_of_kl(kl: f64) -> f64 {
        (kl * Self::KL_DIVISOR).sqrt()
    }
}
