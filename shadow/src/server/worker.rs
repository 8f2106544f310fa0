//! The thread that scores: it batches what is queued, and rests to leave a shared GPU its time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};
use std::{io, thread};

use plumbline_kernels as kernels;
use plumbline_verdict::protocol::{ScoreRequest, Scores};
use tokio::sync::{mpsc, oneshot};

use super::MAX_REQUESTS;
use super::reply::{self, Refusal};
use crate::{Error, Reference};

/// How long to refuse prompts after memory ran out, rather than ask a full card again at once.
const OUT_OF_MEMORY_PAUSE: Duration = Duration::from_secs(if cfg!(test) { 0 } else { 5 });

pub struct Worker {
    queue: mpsc::Sender<Job>,
}

struct Job {
    request: ScoreRequest,
    answer: oneshot::Sender<reply::Result<Scores>>,
}

impl Worker {
    /// Also returns where the worker reports a failure that it can't recover from.
    pub fn start(
        reference: Reference,
        gpu_share: f64,
    ) -> io::Result<(Self, oneshot::Receiver<Error>)> {
        let (queue, jobs) = mpsc::channel(MAX_REQUESTS);
        let (report, failure) = oneshot::channel();
        thread::Builder::new().name("score".into()).spawn(move || {
            if let Err(error) = work(reference, jobs, gpu_share) {
                let _ = report.send(error);
            }
        })?;
        Ok((Self { queue }, failure))
    }

    /// Dropping the future withdraws the request, unless its batch has begun.
    pub async fn score(&self, request: ScoreRequest) -> reply::Result<Scores> {
        let (answer, answered) = oneshot::channel();
        let queued = self.queue.try_send(Job { request, answer });
        queued.map_err(|_| Refusal::unavailable("the scoring queue is full or closed"))?;
        answered.await.map_err(|_| Refusal::unavailable("the reference is shutting down"))?
    }
}

fn work(
    mut reference: Reference,
    mut jobs: mpsc::Receiver<Job>,
    gpu_share: f64,
) -> crate::Result<()> {
    let mut waiting = VecDeque::new();
    let mut paused: Option<(Instant, Refusal)> = None;
    loop {
        if waiting.is_empty() {
            let Some(job) = jobs.blocking_recv() else { return Ok(()) };
            waiting.push_back(job);
        }
        waiting.extend(std::iter::from_fn(|| jobs.try_recv().ok()));
        waiting.retain(|job| !job.answer.is_closed());
        if let Some((_, refusal)) = paused.as_ref().filter(|(until, _)| Instant::now() < *until) {
            refuse(waiting.drain(..), refusal);
        }
        if waiting.is_empty() {
            continue;
        }

        let (error, fatal) = match reference.warm_up() {
            // A model that the GPU won't take at all will never be scored by this process.
            Err(error) => (error, true),
            Ok(()) => match score_batch(&mut reference, &mut waiting, gpu_share) {
                Ok(()) => continue,
                Err(error) => (error, false),
            },
        };
        let refusal = Refusal::unavailable(&error);
        match error {
            Error::Device(kernels::Error::OutOfMemory(_)) => {
                tracing::warn!("{error}");
                refuse(waiting.drain(..), &refusal);
                paused = Some((Instant::now() + OUT_OF_MEMORY_PAUSE, refusal));
            }
            _ if fatal || matches!(error, Error::Device(kernels::Error::Lost(_))) => {
                refuse(waiting.drain(..), &refusal);
                return Err(error);
            }
            _ => tracing::warn!("a batch was refused: {error}"),
        }
    }
}

/// Answers the first waiting jobs, then rests.
fn score_batch(
    reference: &mut Reference,
    waiting: &mut VecDeque<Job>,
    gpu_share: f64,
) -> crate::Result<()> {
    let count = reference.batch_len(waiting.iter().map(|job| &job.request));
    let batch: Vec<_> = waiting.drain(..count).collect();
    let start = Instant::now();
    let results = reference.score(&batch.iter().map(|job| &job.request).collect::<Vec<_>>());
    let busy = start.elapsed();
    match results {
        Ok(results) => {
            for (job, result) in batch.into_iter().zip(results) {
                let _ = job.answer.send(result.map_err(Refusal::from));
            }
        }
        Err(error) => {
            refuse(batch, &Refusal::from(&error));
            return Err(error);
        }
    }
    tracing::debug!("scored {count} prompts in {busy:.1?}");
    if reference.uses_gpu() {
        thread::sleep(busy.mul_f64(gpu_share.recip() - 1.0));
    }
    Ok(())
}

fn refuse(jobs: impl IntoIterator<Item = Job>, refusal: &Refusal) {
    for job in jobs {
        // A client that has left needs no answer.
        let _ = job.answer.send(Err(refusal.clone()));
    }
}
