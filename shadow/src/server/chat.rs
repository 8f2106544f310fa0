//! `/v1/chat/completions`. Each answer has a thread, and the CPU device makes them take turns.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::StatusCode;
use plumbline_canonicalizer::{Canonicalizer, ModelFiles, Settings};
use plumbline_kernels::Model;
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::spawn_blocking;

use super::completion::CompletionWriter;
use super::reply::{self, ApiError, Reply};
use super::request::{self, Fields};
use super::{CLIENT_TIMEOUT, ServerOptions};
use crate::generate::{GenerationParams, Step, StepSink, generate};
use crate::scoring::Limits;
use crate::{Error, Reference};

/// Answers under way, each with its KV cache. The others wait in order of arrival.
const MAX_GENERATING: usize = 16;
/// How many tokens generation may run ahead of its client.
const STEPS_AHEAD: usize = 64;

pub struct Chat {
    model_name: String,
    parses_calls: bool,
    model: Arc<dyn Model>,
    limits: Limits,
    canonicalizer: Arc<Canonicalizer>,
    generation_config: Fields,
    turns: Arc<Semaphore>,
}

type Steps = mpsc::Receiver<crate::Result<Step>>;
type StepSender = mpsc::Sender<crate::Result<Step>>;

impl Chat {
    pub fn load(
        files: &ModelFiles,
        reference: &Reference,
        options: &ServerOptions,
    ) -> crate::Result<Self> {
        let generation_config = files.json("generation_config.json")?.unwrap_or_default();
        Ok(Self {
            model_name: options.model_name.clone(),
            parses_calls: options.parses_calls,
            model: Arc::clone(&reference.cpu),
            limits: reference.limits,
            canonicalizer: Arc::new(Canonicalizer::load(files, Settings::default())?),
            generation_config: serde_json::from_value(generation_config).unwrap_or_default(),
            turns: Arc::new(Semaphore::new(MAX_GENERATING)),
        })
    }

    /// `place` is held for as long as the request costs anything.
    pub async fn complete(
        self: Arc<Self>,
        body: Bytes,
        place: OwnedSemaphorePermit,
    ) -> reply::Result<Reply> {
        let chat = Arc::clone(&self);
        let (prepared, place) = spawn_blocking(move || (chat.prepare(&body), place)).await?;
        let (params, writer) = prepared?;
        let turn = Arc::clone(&self.turns).acquire_owned().await.map_err(ApiError::unavailable)?;

        let (mut sender, mut steps) = mpsc::channel(STEPS_AHEAD);
        spawn_blocking(move || {
            let _held = (place, turn);
            if let Err(error) =
                generate(&*self.model, self.canonicalizer.tokenizer(), &params, &mut sender)
            {
                send(&sender, Err(error));
            }
        });

        // Waiting for the first token lets an early failure have a status of its own.
        let first = next(&mut steps).await?;
        if writer.streams {
            return Ok(streamed(first, steps, writer));
        }
        let mut all = vec![first];
        while all.last().is_some_and(|step| step.finish.is_none()) {
            all.push(next(&mut steps).await?);
        }
        Ok(spawn_blocking(move || reply::json(&writer.completion(&all))).await?)
    }

    fn prepare(&self, body: &[u8]) -> reply::Result<(GenerationParams, CompletionWriter)> {
        let fields: Fields = request::parse(body)?;
        if let Some(model) =
            fields.get::<String>("model")?.filter(|model| *model != self.model_name)
        {
            let message =
                format!("The model `{model}` does not exist. This is `{}`.", self.model_name);
            return Err(ApiError::new(StatusCode::NOT_FOUND, message));
        }
        fields.refuse_unsupported()?;
        let prompt = match fields.get("prompt_token_ids")? {
            Some(ids) => ids,
            None => {
                let prompt = self.canonicalizer.canonicalize(&String::from_utf8_lossy(body));
                let prompt = prompt.map_err(Error::from)?;
                if prompt.media > 0 {
                    return Err(
                        Error::Request("the reference generates from text only".into()).into()
                    );
                }
                prompt.token_ids
            }
        };
        let params = fields.params(
            prompt,
            self.canonicalizer.stop_ids(),
            &self.generation_config,
            self.limits,
        )?;
        let mut writer = CompletionWriter::new(
            &fields,
            &self.model_name,
            &params.prompt,
            Arc::clone(&self.canonicalizer),
        )?;
        writer.parses_calls = self.parses_calls && fields.get::<Value>("tools")?.is_some();
        Ok((params, writer))
    }
}

fn streamed(first: Step, steps: Steps, mut writer: CompletionWriter) -> Reply {
    let opening = [vec![writer.role_chunk()], writer.chunks(&first)];
    let rest = stream::unfold(first.finish.is_none().then_some((steps, writer)), |more| async {
        let (mut steps, mut writer) = more?;
        Some(match next(&mut steps).await {
            Ok(step) => (writer.chunks(&step), step.finish.is_none().then_some((steps, writer))),
            Err(error) => (vec![error.body()], None),
        })
    });
    reply::events(stream::iter(opening).chain(rest).flat_map(stream::iter))
}

/// Steps that end without a `finish` were cut off, and must not pass for a whole answer.
async fn next(steps: &mut Steps) -> reply::Result<Step> {
    Ok(steps.recv().await.ok_or_else(|| ApiError::unavailable("generation was cut off"))??)
}

impl StepSink for StepSender {
    fn is_closed(&self) -> bool {
        self.is_closed()
    }

    fn push(&mut self, step: Step) -> bool {
        send(self, Ok(step))
    }
}

/// Fails if the client has left, or has stopped reading.
fn send(steps: &StepSender, step: crate::Result<Step>) -> bool {
    Handle::current().block_on(steps.send_timeout(step, CLIENT_TIMEOUT)).is_ok()
}
