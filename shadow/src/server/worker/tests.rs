//! The worker on a stand-in GPU, for the failures that a real one can't produce on demand.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use http::StatusCode;
use kernels::{Batch, Cpu, Device, Dtype, Model, Network, Precision, RmsNorm, Tensor};

use super::*;
use crate::family::Description;
use crate::{DeviceChoice, Options};

const REST: Duration = Duration::from_millis(20);
const TOO_MUCH_FOR_THE_HOST: usize = 9;

/// Scores on the CPU, unless the next of `faults` says otherwise.
#[derive(Default)]
struct Gpu {
    faults: VecDeque<Option<kernels::Error>>,
    model: Option<Box<dyn Model>>,
    /// When each batch began, and how many prompts it had.
    batches: Vec<(Instant, usize)>,
}

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<Gpu>>);

impl Device for Shared {
    fn name(&self) -> String {
        "a stand-in".into()
    }

    fn load(&self, network: Network, precision: Precision) -> kernels::Result<Box<dyn Model>> {
        let mut gpu = self.0.lock().unwrap();
        gpu.faults.pop_front().flatten().map_or(Ok(()), Err)?;
        gpu.model = Some(Cpu::new(NonZeroUsize::MIN)?.load(network, precision)?);
        Ok(Box::new(self.clone()))
    }
}

impl Model for Shared {
    fn score_with(
        &self,
        batch: &Batch,
        _: kernels::Progress,
    ) -> kernels::Result<Vec<Vec<kernels::Scores>>> {
        let mut gpu = self.0.lock().unwrap();
        gpu.faults.pop_front().flatten().map_or(Ok(()), Err)?;
        gpu.batches.push((Instant::now(), batch.sequences.len()));
        gpu.model.as_ref().unwrap().score(batch)
    }

    fn max_batch_tokens(&self) -> usize {
        10
    }

    fn host_bytes(&self, tokens: usize) -> usize {
        if tokens == TOO_MUCH_FOR_THE_HOST { usize::MAX } else { 0 }
    }

    fn rest(&self) {
        thread::sleep(REST);
    }
}

fn start(device: DeviceChoice, gpu: &Shared) -> (Worker, oneshot::Receiver<Error>) {
    let ones = |shape: &[usize]| Tensor::from_f32(&[1.0; 4], Dtype::F32, shape).unwrap();
    let norm = RmsNorm { weight: ones(&[2]), eps: 1e-6 };
    let network = Network::new(ones(&[2, 2]), Vec::new(), norm, ones(&[2, 2]));
    let options = Options {
        device,
        precision: Precision::Exact,
        threads: NonZeroUsize::MIN,
        cuda: Default::default(),
        config_overrides: Default::default(),
        downloads: crate::Downloads::Any,
    };
    let model = Description {
        network: Network { context: 100, ..network },
        placeholder_ids: [None; 3],
        vision: None,
    };
    let files = plumbline_canonicalizer::ModelFiles::open(".").unwrap();
    let reference = Reference::new(&files, model, Some(Box::new(gpu.clone())), options).unwrap();
    Worker::start(reference).unwrap()
}

fn failing<const N: usize>(faults: [Option<kernels::Error>; N]) -> Shared {
    Shared(Arc::new(Mutex::new(Gpu { faults: faults.into(), ..Gpu::default() })))
}

async fn status(worker: &Worker, tokens: usize) -> StatusCode {
    let request = ScoreRequest { token_ids: vec![1; tokens], ..ScoreRequest::default() };
    worker.score(request).await.map_or_else(|error| error.status, |_| StatusCode::OK)
}

#[tokio::test]
async fn running_out_of_memory_costs_only_that_request() {
    let full = || Some(kernels::Error::OutOfMemory("full".into()));
    let gpu = failing([full(), None, full()]);
    let (worker, _) = start(DeviceChoice::Auto, &gpu);
    for expected in [503, 503, 200] {
        assert_eq!(status(&worker, 1).await, expected);
    }
    assert_eq!(gpu.0.lock().unwrap().batches.len(), 1, "the GPU was not given up");
}

#[tokio::test]
async fn a_prompt_for_which_the_host_lacks_memory_is_refused_alone() {
    let (worker, _) = start(DeviceChoice::Cuda, &Shared::default());
    let statuses = join_all([TOO_MUCH_FOR_THE_HOST, 1].map(|tokens| status(&worker, tokens))).await;
    assert_eq!(statuses, [400, 200]);
}

#[tokio::test]
async fn a_lost_device_is_a_503_and_ends_the_server() {
    let gpu = failing([None, Some(kernels::Error::Lost("gone".into()))]);
    let (worker, failure) = start(DeviceChoice::Auto, &gpu);
    assert_eq!(status(&worker, 1).await, 503);
    assert!(failure.await.unwrap().to_string().contains("gone"));
    assert_eq!(status(&worker, 1).await, 503);
}

#[tokio::test]
async fn only_auto_falls_back_from_a_model_that_the_gpu_refuses() {
    let refusing = || failing([Some(kernels::Error::Unsupported("experts".into()))]);
    let (worker, _) = start(DeviceChoice::Auto, &refusing());
    assert_eq!(status(&worker, 11).await, 200);
    let (worker, failure) = start(DeviceChoice::Cuda, &refusing());
    assert_eq!(status(&worker, 1).await, 503);
    assert!(failure.await.unwrap().to_string().contains("experts"));
}

#[tokio::test]
async fn what_queues_up_during_a_rest_is_batched_within_the_devices_limit() {
    let gpu = Shared::default();
    let (worker, _) = start(DeviceChoice::Cuda, &gpu);
    assert!(gpu.0.lock().unwrap().model.is_none(), "the GPU was taken before any prompt came");

    // Holding the GPU keeps the worker at its first step until all are queued.
    let mut all = Box::pin(join_all([3, 3, 3, 3, 11].map(|tokens| status(&worker, tokens))));
    let held = gpu.0.lock().unwrap();
    assert!(futures_util::FutureExt::now_or_never(&mut all).is_none());
    drop(held);
    assert_eq!(all.await, [200, 200, 200, 200, 400]);

    let batches = gpu.0.lock().unwrap().batches.clone();
    assert_eq!(batches.iter().map(|batch| batch.1).collect::<Vec<_>>(), [3, 1]);
    assert!(batches[1].0 - batches[0].0 >= REST);
}
