//! Safetensors files, mapped and looked up by tensor name.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use plumbline_canonicalizer::ModelFiles;
use plumbline_kernels::{Dtype, Storage, Tensor, map_weights};
use safetensors::tensor::TensorInfo;
use safetensors::{SafeTensorError, SafeTensors};

use crate::{Error, Result};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// Parts of the names of tensors that have no bearing on the reference's scores: heads for
/// speculative decoding, scales for activations and the KV cache, and frequencies that the config gives.
const SPARE: [&str; 9] = [
    "mtp.",
    ".input_scale",
    ".input_global_scale",
    ".output_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".inv_freq",
];

/// The files that hold a model's weights, not yet downloaded.
pub struct Shards {
    names: BTreeSet<String>,
    pub bytes: u64,
}

impl Shards {
    pub fn list(files: &ModelFiles) -> Result<Self> {
        if let Some(bytes) = files.size(SINGLE)? {
            return Ok(Self { names: [SINGLE.to_owned()].into(), bytes });
        }
        let model = files.name();
        let index = files.json(INDEX)?.ok_or_else(|| {
            Error::Checkpoint(format!("{model} has no weights: neither {SINGLE} nor {INDEX}"))
        })?;
        let names: BTreeSet<String> = (index["weight_map"].as_object())
            .and_then(|map| map.values().map(|name| name.as_str().map(str::to_owned)).collect())
            .ok_or_else(|| {
                Error::Checkpoint(format!("{INDEX} of {model} has no valid weight_map"))
            })?;
        let sizes = names.iter().map(|name| files.size(name)?.ok_or_else(|| missing(files, name)));
        Ok(Self { bytes: sizes.sum::<Result<_>>()?, names })
    }

    /// Downloads what isn't here yet, and maps it all.
    pub fn open(&self, files: &ModelFiles) -> Result<Checkpoint> {
        let mut tensors = HashMap::new();
        for name in &self.names {
            let path = files.get(name)?.ok_or_else(|| missing(files, name))?;
            map_into(&mut tensors, &path)
                .map_err(|reason| Error::Checkpoint(format!("{}: {reason}", path.display())))?;
        }
        Ok(Checkpoint::Mapped(tensors))
    }
}

fn missing(files: &ModelFiles, shard: &str) -> Error {
    Error::Checkpoint(format!("{} has no {shard}, which holds some of its weights", files.name()))
}

pub enum Checkpoint {
    Mapped(HashMap<String, Stored>),
    /// Gives an empty tensor for any name. A family run on it checks a config before any download.
    Hollow,
}

pub struct Stored {
    storage: Storage,
    offset: usize,
    info: TensorInfo,
    is_used: Cell<bool>,
}

impl Checkpoint {
    pub fn has(&self, name: &str) -> bool {
        self.dtype(name).is_some()
    }

    pub fn dtype(&self, name: &str) -> Option<safetensors::Dtype> {
        self.find(name).ok().map(|stored| stored.info.dtype)
    }

    /// A tensor of ordinary floats.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        if matches!(self, Self::Hollow) {
            return Ok(Tensor::from_f32(&[], Dtype::F32, &[0])?);
        }
        let stored = self.find(name)?;
        let dtype = stored.float().filter(|&dtype| dtype != Dtype::Fp8);
        let dtype = dtype.ok_or_else(|| stored.unsupported(name))?;
        stored.expect_shape(name, shape)?;
        stored.view(dtype, shape)
    }

    /// A matrix of `Fp8`, or of `Fp4` in bytes, without its scales.
    pub fn packed(&self, name: &str, dtype: Dtype, [rows, columns]: [usize; 2]) -> Result<Tensor> {
        let stored = self.find(name)?;
        if stored.info.dtype.bitsize() != 8 {
            return Err(stored.unsupported(name));
        }
        stored.expect_shape(name, &[rows, columns * dtype.bits() / 8])?;
        stored.view(dtype, &[rows, columns])
    }

    /// Floats of any width, as the matrix that `arrange` makes of their stored shape.
    pub fn scales(
        &self,
        name: &str,
        arrange: impl Fn(&[usize]) -> Option<[usize; 2]>,
    ) -> Result<Tensor> {
        let stored = self.find(name)?;
        let (dtype, shape) =
            (stored.float().ok_or_else(|| stored.unsupported(name))?, &stored.info.shape);
        match arrange(shape) {
            Some([rows, columns]) if rows * columns == shape.iter().product::<usize>() => {
                stored.view(dtype, &[rows, columns])
            }
            _ => Err(bad(name, format!("has shape {shape:?}, which is not one of scales"))),
        }
    }

    /// The tensors that no one has asked for, and that may be meant to change the model.
    pub fn unused(&self) -> BTreeSet<&str> {
        let Self::Mapped(tensors) = self else { return BTreeSet::new() };
        let unused = tensors.iter().filter(|(_, stored)| !stored.is_used.get());
        let names = unused.map(|(name, _)| name.as_str());
        names.filter(|name| !SPARE.iter().any(|part| name.contains(part))).collect()
    }

    fn find(&self, name: &str) -> Result<&Stored> {
        let found = if let Self::Mapped(tensors) = self { tensors.get(name) } else { None };
        found.ok_or_else(|| bad(name, "is missing"))
    }
}

impl Stored {
    fn float(&self) -> Option<Dtype> {
        match self.info.dtype {
            safetensors::Dtype::BF16 => Some(Dtype::Bf16),
            safetensors::Dtype::F16 => Some(Dtype::F16),
            safetensors::Dtype::F32 => Some(Dtype::F32),
            safetensors::Dtype::F8_E4M3 => Some(Dtype::Fp8),
            _ => None,
        }
    }

    fn unsupported(&self, name: &str) -> Error {
        bad(name, format!("is {:?}, which the reference does not implement there", self.info.dtype))
    }

    fn expect_shape(&self, name: &str, shape: &[usize]) -> Result<()> {
        match &self.info.shape {
            actual if actual == shape => Ok(()),
            actual => {
                Err(bad(name, format!("has shape {actual:?}, but config.json implies {shape:?}")))
            }
        }
    }

    fn view(&self, dtype: Dtype, shape: &[usize]) -> Result<Tensor> {
        self.is_used.set(true);
        Ok(Tensor::new(Arc::clone(&self.storage), self.offset, dtype, shape)?)
    }
}

fn bad(name: &str, reason: impl Display) -> Error {
    Error::Checkpoint(format!("the checkpoint's {name} {reason}"))
}

fn map_into(tensors: &mut HashMap<String, Stored>, path: &Path) -> std::result::Result<(), String> {
    let storage = File::open(path).and_then(|file| map_weights(&file));
    let storage = storage.map_err(|error| error.to_string())?;
    let bytes = (*storage).as_ref();
    let (header, metadata) =
        SafeTensors::read_metadata(bytes).map_err(|error| diagnose(bytes, error))?;
    for (name, info) in metadata.tensors() {
        let offset = size_of::<u64>() + header + info.data_offsets.0;
        let (storage, info) = (Arc::clone(&storage), info.clone());
        tensors.insert(name, Stored { storage, offset, info, is_used: Cell::new(false) });
    }
    Ok(())
}

fn diagnose(bytes: &[u8], error: SafeTensorError) -> String {
    use SafeTensorError::{HeaderTooSmall, InvalidHeaderLength, MetadataIncompleteBuffer};
    match error {
        _ if bytes.starts_with(b"version https://git-lfs") => {
            "a Git LFS pointer, not the weights themselves; run `git lfs pull`".into()
        }
        HeaderTooSmall | InvalidHeaderLength | MetadataIncompleteBuffer => format!(
            "truncated or damaged: its {} bytes are not what its header describes; fetch it again",
            bytes.len()
        ),
        other => format!("not a safetensors file: {other}"),
    }
}
