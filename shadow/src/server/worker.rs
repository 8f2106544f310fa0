//! The thread that scores: it batches what is queued, and rests to leave a shared GPU its time.

use std::collections::VecDeque;
use std::time::Instant;
use std::{io, thread};

use plumbline_kernels as kernels;
use plumbline_verdict::protocol::{ScoreRequest, Scores};
use tokio::sync::{mpsc, oneshot};

use super::MAX_REQUESTS;
use super::reply::{self, ApiError};
use crate::{Error, Reference};

pub struct Worker {
    queue: mpsc::Sender<Job>,
}

struct Job {
    request: ScoreRequest,
    answer: oneshot::Sender<reply::Result<Scores>>,
}

impl Worker {
    /// Also returns where the worker reports a failure that it can't recover from.
    pub fn start(reference: Reference) -> io::Result<(Self, oneshot::Receiver<Error>)> {
        let (queue, jobs) = mpsc::channel(MAX_REQUESTS);
        let (report, failure) = oneshot::channel();
        thread::Builder::new().name("score".into()).spawn(move || {
            if let Err(error) = work(reference, jobs) {
                let _ = report.send(error);
            }
        })?;
        Ok((Self { queue }, failure))
    }

    /// Dropping the future withdraws the request. A batch that has begun ends once all have left.
    pub async fn score(&self, request: ScoreRequest) -> reply::Result<Scores> {
        let (answer, answered) = oneshot::channel();
        let queued = self.queue.try_send(Job { request, answer });
        queued.map_err(|_| ApiError::unavailable("the scoring queue is full or closed"))?;
        answered.await.map_err(|_| ApiError::unavailable("the reference is shutting down"))?
    }
}

fn work(mut reference: Reference, mut jobs: mpsc::Receiver<Job>) -> crate::Result<()> {
    let mut waiting = VecDeque::new();
    loop {
        if waiting.is_empty() {
            let Some(job) = jobs.blocking_recv() else { return Ok(()) };
            waiting.push_back(job);
        }
        // Loading comes first, since it decides how large a batch may be.
        if let Err(error) = reference.try_gpu() {
            refuse(waiting.drain(..), &ApiError::unavailable(&error));
            if !matches!(error, Error::Device(kernels::Error::OutOfMemory(_))) {
                return Err(error);
            }
            tracing::warn!("{error}; trying again when a prompt arrives");
            continue;
        }

        waiting.extend(std::iter::from_fn(|| jobs.try_recv().ok()));
        waiting.retain(|job| !job.answer.is_closed());
        if waiting.is_empty() {
            continue;
        }
        // A batch rounds all its prompts alike.
        let rounding = waiting[0].request.rounding;
        waiting.make_contiguous().sort_by_key(|job| job.request.rounding != rounding);
        let alike = waiting.iter().map(|job| &job.request).take_while(|it| it.rounding == rounding);
        let count = reference.batch_len(alike);
        let start = Instant::now();
        answer(&mut reference, waiting.drain(..count).collect())?;
        tracing::debug!("scored a batch of {count} in {:.1?}", start.elapsed());
        // What arrives meanwhile joins the next batch.
        reference.rest();
    }
}

/// Fails only if the device is lost.
fn answer(reference: &mut Reference, batch: Vec<Job>) -> crate::Result<()> {
    let requests: Vec<_> = batch.iter().map(|job| &job.request).collect();
    let wanted = || batch.iter().any(|job| !job.answer.is_closed());
    match reference.score_while(&requests, |_, _| {}, wanted) {
        Err(Error::Device(kernels::Error::Cancelled)) => {}
        Ok(results) => {
            for (job, result) in batch.into_iter().zip(results) {
                let _ = job.answer.send(result.map_err(ApiError::from));
            }
        }
        Err(error) => {
            refuse(batch, &ApiError::from(&error));
            if matches!(error, Error::Device(kernels::Error::Lost(_))) {
                return Err(error);
            }
            tracing::warn!("cannot score a batch: {error}");
        }
    }
    Ok(())
}

fn refuse(jobs: impl IntoIterator<Item = Job>, error: &ApiError) {
    for job in jobs {
        // A client that has left needs no answer.
        let _ = job.answer.send(Err(error.clone()));
    }
}

#[cfg(test)]
mod tests;
