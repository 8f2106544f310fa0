//! How much noise a backend is allowed. The reference shows that, by rounding as a server does.

use plumbline_config::{Backend, BackendPrecision};
use plumbline_verdict::protocol::Rounding;
use plumbline_verdict::{ErrorCounts, Noise};

/// Until so many positions are known, every sample is also scored with rounding.
const ENOUGH_POSITIONS: f64 = 2000.0;
/// The share of samples for which that is done later.
const LATER_SHARE: f64 = 1.0 / 16.0;
/// A reference in bf16 adds noise of its own.
const NOISY_REFERENCE: f64 = 1.5;

/// What an operator has said of one backend's noise.
#[derive(Clone, Copy, PartialEq)]
pub enum Allowance {
    Tolerance(Noise),
    Rounding(Rounding),
}

impl Allowance {
    pub fn of(backend: &Backend) -> Self {
        match (backend.tolerance, backend.precision) {
            (Some(nats), _) => Self::Tolerance(Noise::within(nats)),
            (None, Some(BackendPrecision::Bits16)) => Self::Rounding(Rounding::Bits16),
            (None, Some(BackendPrecision::Bits8)) => Self::Rounding(Rounding::Bits8),
            (None, Some(BackendPrecision::Bits4)) => Self::Rounding(Rounding::Bits4),
            (None, None) => Self::Rounding(Rounding::Checkpoint),
        }
    }

    pub fn is_declared(self) -> bool {
        self != Self::Rounding(Rounding::Checkpoint)
    }

    /// For when nothing shows what rounding does to this model.
    pub(crate) fn unmeasured(self) -> Noise {
        match self {
            Self::Tolerance(noise) => noise,
            Self::Rounding(Rounding::Bits16) => Noise::BITS_16,
            Self::Rounding(Rounding::Bits8 | Rounding::Checkpoint) => Noise::BITS_8,
            Self::Rounding(Rounding::Bits4) => Noise::BITS_4,
        }
    }

    /// What is allowed however little noise was measured.
    pub(crate) fn least(self, is_trusted_vllm: bool) -> Noise {
        match self {
            Self::Tolerance(noise) => noise,
            _ if is_trusted_vllm => self.unmeasured().times(NOISY_REFERENCE),
            Self::Rounding(Rounding::Bits4) => Noise::BITS_8,
            Self::Rounding(_) => Noise::BITS_16,
        }
    }
}

/// A server's errors, as a multiple of those between two runs of one in bf16.
pub(crate) fn times_bf16(rounding: Rounding) -> f64 {
    match rounding {
        Rounding::Bits16 => 1.0,
        Rounding::Bits8 | Rounding::Checkpoint => 3.0,
        Rounding::Bits4 => 9.0,
    }
}

/// What is allowed beside a trusted server whose own repeats have this `spread`.
pub(crate) fn beside_spread(allowance: Allowance, spread: Option<Noise>) -> Noise {
    match (allowance, spread) {
        (Allowance::Rounding(rounding), Some(spread)) => {
            allowance.unmeasured().max(spread.times(times_bf16(rounding)))
        }
        _ => allowance.unmeasured(),
    }
}

/// The errors that each rounding has made with one model.
#[derive(Default)]
pub struct LearnedNoise(parking_lot::Mutex<[ErrorCounts; 4]>);

impl LearnedNoise {
    pub fn of(&self, rounding: Rounding) -> Option<Noise> {
        self.0.lock()[rounding as usize].noise()
    }

    /// Draws whether to learn from the next sample. How a sample looks must have no part in that.
    pub(crate) fn wants_more(&self, rounding: Rounding) -> bool {
        self.0.lock()[rounding as usize].count() < ENOUGH_POSITIONS || fastrand::f64() < LATER_SHARE
    }

    /// Takes the start of each answer, so that no long one outweighs the others.
    pub(crate) fn add(&self, rounding: Rounding, errors: &[f64]) {
        const POSITIONS: usize = 128;
        self.0.lock()[rounding as usize].extend(errors.iter().take(POSITIONS).copied());
    }
}
