//! Safetensors files, mapped and looked up by tensor name.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;
use plumbline_canonicalizer::ModelFiles;
use plumbline_kernels::{Dtype, Storage, Tensor};
use safetensors::tensor::TensorInfo;
use safetensors::{SafeTensorError, SafeTensors};

use crate::{Error, Result};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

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
    /// Has every tensor, empty. A family run on this checks a config before weights are downloaded.
    Hollow,
}

pub struct Stored {
    storage: Storage,
    offset: usize,
    info: TensorInfo,
}

impl Checkpoint {
    pub fn has(&self, name: &str) -> bool {
        match self {
            Self::Mapped(tensors) => tensors.contains_key(name),
            Self::Hollow => true,
        }
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let Self::Mapped(tensors) = self else {
            return Ok(Tensor::from_f32(&[], Dtype::F32, &[0])?);
        };
        let bad = |reason: String| Error::Checkpoint(format!("the checkpoint's {name} {reason}"));
        let Stored { storage, offset, info } =
            tensors.get(name).ok_or_else(|| bad("is missing".into()))?;
        let dtype = match info.dtype {
            safetensors::Dtype::BF16 => Dtype::Bf16,
            safetensors::Dtype::F16 => Dtype::F16,
            safetensors::Dtype::F32 => Dtype::F32,
            other => {
                return Err(bad(format!("is {other:?}, which the reference does not implement")));
            }
        };
        if info.shape != shape {
            return Err(bad(format!(
                "has shape {:?}, but config.json implies {shape:?}",
                info.shape
            )));
        }
        Ok(Tensor::new(Arc::clone(storage), *offset, dtype, shape)?)
    }
}

#[expect(unsafe_code)]
fn map_into(tensors: &mut HashMap<String, Stored>, path: &Path) -> std::result::Result<(), String> {
    let file = File::open(path).map_err(|error| error.to_string())?;
    // SAFETY: the map is read-only, and any bytes are valid weights. Only another process rewriting
    // the file in place could change them; downloads and editors replace a file instead.
    let map = unsafe { Mmap::map(&file) }.map_err(|error| error.to_string())?;
    let (header, metadata) =
        SafeTensors::read_metadata(&map).map_err(|error| diagnose(&map, error))?;
    let storage: Storage = Arc::new(map);
    for (name, info) in metadata.tensors() {
        let offset = size_of::<u64>() + header + info.data_offsets.0;
        tensors.insert(name, Stored { storage: Arc::clone(&storage), offset, info: info.clone() });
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
