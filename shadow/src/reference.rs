//! A loaded model, and the device that scores with it.

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::sync::Arc;

use bytesize::ByteSize;
use plumbline_canonicalizer::ModelFiles;
use plumbline_common::progress::ProgressLog;
use plumbline_kernels::{
    self as kernels, Batch, Cpu, Cuda, CudaOptions, Device, Model, Network, Precision, Sequence,
};
use plumbline_verdict::protocol::{ScoreRequest, Scores};

use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::family::{self, Description};
use crate::pixels::Pixels;
use crate::rounding::StoredPrecision;
use crate::scoring::{self, Limits};
use crate::shards::Shards;
use crate::vision::{Embeddings, Vision};
use crate::{Error, Result, memory, quantization};

/// The most tokens in one sequence, whatever the model allows.
const MAX_CONTEXT: usize = 262_144;
/// Past this, a larger batch on the CPU only keeps its first prompts waiting.
const CPU_BATCH_TOKENS: usize = 2048;
/// Beside the first prompt. It is enough to hide the copying of streamed weights.
const GPU_BATCH_TOKENS: usize = 32_768;

/// A prompt that needs less host memory than this is scored without a look at what is free.
const SMALL_NEED: u64 = 64 << 20;

/// Where to score.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceChoice {
    /// A GPU if there is one that can run the model, else the CPU.
    Auto,
    /// The CPU.
    Cpu,
    /// A GPU, or an error.
    Cuda,
}

/// Which weights may be downloaded. Those that are on disk are used at any size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Downloads {
    /// Any for which the disk has room.
    Any,
    /// Only those that also fit in memory, or in the GPU's budget.
    WithinMemory,
}

/// How to run a model.
#[derive(Clone, Debug)]
pub struct Options {
    /// Where to score.
    pub device: DeviceChoice,
    /// How much a GPU may round.
    pub precision: Precision,
    /// The CPU's threads.
    pub threads: NonZeroUsize,
    /// The GPU's budgets.
    pub cuda: CudaOptions,
    /// What to change in config.json, as for vLLM's `--hf-overrides`.
    pub config_overrides: serde_json::Map<String, serde_json::Value>,
    /// Which weights may be downloaded.
    pub downloads: Downloads,
}

/// A model that is ready to score.
pub struct Reference {
    pub(crate) limits: Limits,
    /// Costs nothing, since its weights stay in the mapping. It also does all generation.
    pub(crate) cpu: Arc<dyn Model>,
    /// Or why the model takes no images.
    vision: std::result::Result<Vision, String>,
    /// Whether to refuse what healthy servers compute in different ways.
    refuses_ambiguity: bool,
    /// Under LongRoPE, the length up to which a prompt is such a thing.
    ambiguous_length: usize,
    stored_precision: StoredPrecision,
    gpu: Gpu,
    options: Options,
}

/// `Waiting` becomes `Loaded`, or `Unused` if the GPU refuses the model and the CPU may step in.
enum Gpu {
    Unused,
    /// Holds no GPU memory yet, so that a backend on the same card can size its cache first.
    Waiting(Box<dyn Device>, Box<Network>),
    Loaded(Box<dyn Model>),
}

impl Reference {
    /// Checks the device, the config and the room for the weights, and only then fetches them.
    ///
    /// A GPU is left untouched until [`Self::warm_up`] or the first prompt.
    pub fn load(files: &ModelFiles, options: Options) -> Result<Self> {
        let (gpu, absence) = match (options.device != DeviceChoice::Cpu).then(|| open_gpu(&options))
        {
            None => (None, None),
            Some(Ok(gpu)) => (Some(gpu), None),
            Some(Err(error)) if options.device == DeviceChoice::Auto => (None, Some(error)),
            Some(Err(error)) => return Err(Error::NoGpu(error)),
        };
        let config = files.json("config.json")?;
        let missing =
            || Error::Checkpoint(format!("config.json: {} has no such file", files.name()));
        let mut config = Config::new(config.ok_or_else(missing)?)?;
        config.apply_overrides(&options.config_overrides);
        family::describe(&config, &Checkpoint::Hollow)?;
        quantization::check(files, &config)?;

        let shards = Shards::list(files)?;
        let resident = gpu.is_some() && shards.bytes() < options.cuda.gpu_memory;
        if let Some((free, holder)) = memory::free().filter(|it| !resident && it.0 < shards.bytes())
        {
            let (model, size, free) = (files.name(), ByteSize(shards.bytes()), ByteSize(free));
            if options.downloads == Downloads::WithinMemory && shards.bytes_to_fetch(files) > 0 {
                return Err(Error::NotOnDisk { model: model.to_owned(), size, holder, free });
            }
            tracing::info!(
                "{model} has {size} of weights and {holder} has {free} of memory free, so each batch reads them from disk"
            );
        }
        let checkpoint = shards.open(files)?;
        let model = family::describe(&config, &checkpoint)?;
        // transformers leaves them out too, but a backend with code of its own may not.
        let unused = model.unused(&checkpoint);
        if let Some(first) = unused.first() {
            let count = unused.len();
            tracing::warn!(
                "config.json has no place for {count} of the checkpoint's tensors, such as {first:?}; scoring without them"
            );
        }
        // Said only now, so that a model that fails to load gives one message.
        if let Some(absence) = absence {
            tracing::info!("falling back to the CPU: {absence}");
        }
        Self::new(files, model, gpu, options)
    }

    pub(crate) fn new(
        files: &ModelFiles,
        model: Description,
        gpu: Option<Box<dyn Device>>,
        options: Options,
    ) -> Result<Self> {
        let Description { mut network, placeholder_ids, vision } = model;
        network.context = network.context.min(MAX_CONTEXT);
        let cpu = Cpu::new(options.threads)?;
        if gpu.is_none() {
            tracing::info!("scoring on {}", cpu.name());
        }
        let vision = match (vision, placeholder_ids[0]) {
            (Some(described), Some(id)) => {
                described.and_then(|it| Vision::load(files, it, id, &cpu)).map_err(|error| {
                    tracing::warn!("scoring text only: {error}");
                    error.to_string()
                })
            }
            _ => Err(format!("{} has no vision tower", files.name())),
        };
        let ambiguous_length =
            network.ropes().find_map(|it| Some(it.long.as_ref()?.0)).unwrap_or(0);
        Ok(Self {
            vision,
            refuses_ambiguity: false,
            ambiguous_length,
            stored_precision: StoredPrecision::read(files)?,
            limits: Limits { vocab: network.vocab(), context: network.context, placeholder_ids },
            cpu: cpu.load(network.clone(), options.precision)?.into(),
            gpu: gpu.map_or(Gpu::Unused, |gpu| Gpu::Waiting(gpu, Box::new(network))),
            options,
        })
    }

    /// Settles on a device now. If the GPU is full, [`DeviceChoice::Auto`] takes the CPU.
    pub fn warm_up(&mut self) -> Result<()> {
        self.try_gpu().or_else(|error| self.fall_back(error))
    }

    /// Puts the model on the GPU, if that is still to do. A full GPU can be tried again later.
    pub(crate) fn try_gpu(&mut self) -> Result<()> {
        let Gpu::Waiting(device, network) = &self.gpu else { return Ok(()) };
        match device.load(Network::clone(network), self.options.precision) {
            Ok(model) => {
                tracing::info!("scoring on {}", device.name());
                self.vision.iter_mut().for_each(|vision| vision.join(&*model));
                self.gpu = Gpu::Loaded(model);
                Ok(())
            }
            Err(error @ kernels::Error::OutOfMemory(_)) => Err(error.into()),
            Err(error) => self.fall_back(error.into()),
        }
    }

    fn fall_back(&mut self, error: Error) -> Result<()> {
        if self.options.device != DeviceChoice::Auto {
            return Err(error);
        }
        tracing::warn!("falling back to the CPU: {error}");
        self.gpu = Gpu::Unused;
        Ok(())
    }

    /// How many of the waiting requests, from the first on, make a good batch: one at least.
    pub fn batch_len<'a>(&self, waiting: impl IntoIterator<Item = &'a ScoreRequest>) -> usize {
        let (mut prompts, mut room) = (Vec::new(), None);
        // A tower is slow, and nothing should wait for it that need not.
        let texts = waiting.into_iter().take_while(|request| request.images.is_empty());
        let fitting = texts.take_while(|request| {
            prompts.push(scoring::tokens(request));
            let prompts: Vec<_> = prompts.iter().map(Vec::as_slice).collect();
            self.model().tokens_to_compute(&prompts).is_some_and(|tokens| {
                let first =
                    if self.uses_gpu() { tokens + GPU_BATCH_TOKENS } else { CPU_BATCH_TOKENS };
                tokens <= *room.get_or_insert(first)
            })
        });
        fitting.count().max(1)
    }

    /// Scores requests in one prefill. A bad request fails alone; a bad device fails them all.
    /// They must all ask for the same rounding.
    ///
    /// `seen` is shown each image's embeddings, in order, with the index of its request.
    pub fn score_and_embed(
        &mut self,
        requests: &[&ScoreRequest],
        seen: impl FnMut(usize, &Embeddings),
    ) -> Result<Vec<Result<Scores>>> {
        self.score_while(requests, seen, || true)
    }

    /// The same, but given up once it is no longer `wanted`.
    pub(crate) fn score_while(
        &mut self,
        requests: &[&ScoreRequest],
        mut seen: impl FnMut(usize, &Embeddings),
        wanted: impl Fn() -> bool,
    ) -> Result<Vec<Result<Scores>>> {
        self.try_gpu()?;
        let rounding = requests.first().and_then(|request| request.rounding);
        let steps = rounding.map(|rounding| self.stored_precision.steps(rounding));
        let mut batch = Batch { rounding: steps.unwrap_or_default(), ..Batch::default() };
        let mut admitted = Vec::new();
        for (index, request) in requests.iter().enumerate() {
            let sequence = self.sequence(request, |image| seen(index, image));
            if let Err(error @ Error::Device(kernels::Error::Lost(_))) = sequence {
                return Err(error);
            }
            admitted.push(sequence.map(|sequence| {
                batch.sequences.push(sequence);
                batch.top = batch.top.max(request.top).max(request.answer_top);
            }));
        }

        let log = ProgressLog::new(format!("scoring {} tokens", batch.tokens()));
        let progress = |done| {
            log.report(done);
            if wanted() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let scored = if batch.tokens() > 0 {
            self.model().score_with(&batch, &progress)
        } else {
            Ok(Vec::new())
        };
        let mut scored = scored?.into_iter();
        let results = requests.iter().zip(admitted).map(|(request, admitted)| {
            admitted.and_then(|()| scoring::scores(request, scored.next().unwrap_or_default()))
        });
        Ok(results.collect())
    }

    fn sequence(&self, request: &ScoreRequest, seen: impl FnMut(&Embeddings)) -> Result<Sequence> {
        self.limits.check(request)?;
        if self.refuses_ambiguity && request.token_ids.len() <= self.ambiguous_length {
            return Err(Error::Request(self.ambiguity()));
        }
        let mut sequence = scoring::sequence(request);
        let (tokens, most) = (sequence.tokens.len(), self.model().max_batch_tokens());
        if tokens > most {
            return Err(Error::Request(format!(
                "{tokens} tokens are more than the {most} that fit in the GPU memory budget"
            )));
        }
        let needed = self.model().host_bytes(tokens) as u64;
        if let Some((free, holder)) =
            (needed > SMALL_NEED).then(memory::free).flatten().filter(|it| it.0 < needed)
        {
            let (needed, free) = (ByteSize(needed), ByteSize(free));
            return Err(Error::Request(format!(
                "{tokens} tokens need {needed} of memory, and {holder} has {free} free"
            )));
        }
        if !request.images.is_empty() {
            let vision = self.vision.as_ref().map_err(|reason| {
                Error::Request(format!("the reference takes no images: {reason}"))
            })?;
            let inspect = |pixels: &Pixels| match pixels.ambiguity {
                Some(reason) if self.refuses_ambiguity => Err(Error::Request(reason.into())),
                reason => {
                    reason.iter().for_each(|reason| tracing::warn!("{reason}"));
                    Ok(())
                }
            };
            let prompt = request.token_ids.len();
            sequence.images =
                Some(vision.images(&request.images, &sequence.tokens, prompt, inspect, seen)?);
        }
        Ok(sequence)
    }

    /// From now on, refuses what healthy servers compute in different ways: a disagreement over
    /// that would be held against one.
    pub(crate) fn refuse_ambiguity(&mut self) {
        self.refuses_ambiguity = true;
        if self.ambiguous_length > 0 {
            tracing::warn!("{}", self.ambiguity());
        }
    }

    fn ambiguity(&self) -> String {
        format!(
            "prompts of up to {} tokens are not scored, since healthy servers differ on LongRoPE \
             there; for vLLM, give its `max_model_len` in the config overrides",
            self.ambiguous_length
        )
    }

    /// Waits until a GPU that is shared has been left alone for long enough.
    pub(crate) fn rest(&self) {
        self.model().rest();
    }

    fn uses_gpu(&self) -> bool {
        !matches!(self.gpu, Gpu::Unused)
    }

    fn model(&self) -> &dyn Model {
        match &self.gpu {
            Gpu::Loaded(model) => model.as_ref(),
            _ => self.cpu.as_ref(),
        }
    }
}

fn open_gpu(options: &Options) -> kernels::Result<Box<dyn Device>> {
    Ok(Box::new(Cuda::open(options.cuda.clone())?))
}
