//! The CPU device: fp32 arithmetic on weights that stay where, and as, the checkpoint has them.
//!
//! Both precisions compute the same thing here, since rounding to bf16 would save nothing.

mod attention;
mod compressed;
mod convolution;
mod delta;
mod forward;
mod head;
mod heads;
mod indexer;
mod latent;
mod linear;
mod mamba;
mod matrix;
mod mlp;
mod moe;
mod norm;
mod panel;
mod pass;
mod pool;
mod router;
mod simd;
mod softmax;
mod streams;
#[cfg(test)]
mod tests;
mod vision;

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::{
    Batch, Decoder, Device, Encoder, Error, Model, Network, Precision, Progress, Result, Rounding,
    Scores, Sequence, VisionTower,
};
use pass::{Cache, Extension};
use pool::ThreadPool;
use simd::Isa;
use vision::CpuEncoder;

/// This machine's processor.
pub struct Cpu {
    /// Callers take turns a block at a time. This lock is fair, which the standard one is not.
    cores: Arc<Mutex<Cores>>,
}

/// What a kernel runs on.
struct Cores {
    pool: ThreadPool,
    isa: Isa,
}

impl Cpu {
    /// Uses `threads` threads, the caller's among them, and the best vector instructions present.
    pub fn new(threads: NonZeroUsize) -> Result<Self> {
        Self::with_isa(threads.get(), Isa::available().last().unwrap_or(Isa::Portable))
    }

    fn with_isa(threads: usize, isa: Isa) -> Result<Self> {
        let pool = ThreadPool::new(threads).map_err(|error| {
            Error::Unavailable(format!("cannot start {threads} threads: {error}"))
        })?;
        Ok(Self { cores: Arc::new(Mutex::new(Cores { pool, isa })) })
    }
}

impl Device for Cpu {
    fn name(&self) -> String {
        let cores = self.cores.lock();
        format!("cpu ({}, threads: {})", cores.isa.name(), cores.pool.threads())
    }

    fn load(&self, network: Network, _: Precision) -> Result<Box<dyn Model>> {
        network.validate()?;
        Ok(Box::new(CpuModel { network: Arc::new(network), cores: Arc::clone(&self.cores) }))
    }

    fn load_tower(&self, tower: VisionTower, _: Precision) -> Result<Box<dyn Encoder>> {
        tower.validate()?;
        Ok(Box::new(CpuEncoder { tower, cores: Arc::clone(&self.cores) }))
    }
}

#[derive(Clone)]
struct CpuModel {
    network: Arc<Network>,
    cores: Arc<Mutex<Cores>>,
}

impl Model for CpuModel {
    fn score_with(&self, batch: &Batch, progress: Progress) -> Result<Vec<Vec<Scores>>> {
        batch.validate(&self.network)?;
        let extensions = batch.sequences.iter().map(|sequence| Extension {
            tokens: &sequence.tokens,
            images: sequence.images.as_ref(),
            routes: sequence.routes.as_ref(),
            cache: None,
        });
        let hidden = self.forward(&mut extensions.collect::<Vec<_>>(), batch.rounding, progress)?;
        Ok(self.read_out(&hidden, batch))
    }

    fn host_bytes(&self, tokens: usize) -> usize {
        4 * tokens * self.network.streams() * self.network.hidden()
    }

    fn decoder(&self) -> Result<Box<dyn Decoder>> {
        Ok(Box::new(CpuDecoder { cache: Cache::new(&self.network), model: self.clone() }))
    }
}

struct CpuDecoder {
    model: CpuModel,
    cache: Cache,
}

impl Decoder for CpuDecoder {
    fn extend(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let sequences = vec![Sequence { tokens: tokens.to_vec(), ..Sequence::default() }];
        Batch { sequences, ..Batch::default() }.validate(&self.model.network)?;
        let extension =
            Extension { tokens, images: None, routes: None, cache: Some(&mut self.cache) };
        let hidden = self
            .model
            .forward(&mut [extension], Rounding::default(), &|_| ControlFlow::Continue(()))?;
        let last = hidden.select([tokens.len() - 1]);
        Ok(self.model.cores.lock().logits(&self.model.network, last).values)
    }
}
