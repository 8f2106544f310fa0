//! Safetensors files, mapped and looked up by tensor name.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::ops::Bound;
use std::path::Path;
use std::sync::Arc;

use plumbline_kernels::{Dtype, Layout, Storage, Tensor, map_weights};
use safetensors::tensor::TensorInfo;
use safetensors::{SafeTensorError, SafeTensors};

use crate::{Error, Result};

/// Parts of the names of tensors that have no bearing on the reference's scores: heads for
/// speculative decoding, scales for activations and the KV cache, and what the config gives.
const SPARE: [&str; 12] = [
    "mtp.",
    ".activation_scale",
    ".input_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".output_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".inv_freq",
    ".weight_shape",
];

pub enum Checkpoint {
    Mapped(BTreeMap<String, Stored>),
    /// Gives zeros for any name. A family run on it checks a config before any download.
    Hollow,
}

pub struct Stored {
    storage: Storage,
    offset: usize,
    info: TensorInfo,
    is_used: Cell<bool>,
}

impl Checkpoint {
    /// Adds the tensors of a file.
    pub fn map(&mut self, path: &Path) -> Result<()> {
        let failed = |reason: String| Error::Checkpoint(format!("{}: {reason}", path.display()));
        let Self::Mapped(tensors) = self else { return Ok(()) };
        let storage = File::open(path).and_then(|file| map_weights(&file));
        let storage = storage.map_err(|error| failed(error.to_string()))?;
        let bytes = (*storage).as_ref();
        let (header, metadata) =
            SafeTensors::read_metadata(bytes).map_err(|error| failed(diagnose(bytes, error)))?;
        for (name, info) in metadata.tensors() {
            let offset = size_of::<u64>() + header + info.data_offsets.0;
            let (storage, info) = (Arc::clone(&storage), info.clone());
            tensors.insert(name, Stored { storage, offset, info, is_used: Cell::new(false) });
        }
        Ok(())
    }

    pub fn info(&self, name: &str) -> Option<&TensorInfo> {
        self.find(name).ok().map(|stored| &stored.info)
    }

    /// Whether any tensor's name starts so.
    pub fn has_any(&self, prefix: &str) -> bool {
        self.under(prefix).next().is_some()
    }

    /// A tensor of ordinary floats.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.of_kind(name, shape, Dtype::is_wide_float)
    }

    /// A table of indices.
    pub fn indices(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.of_kind(name, shape, |dtype| matches!(dtype, Dtype::I32 | Dtype::I64))
    }

    /// Floats of any width, in the shape that they have. Plain bytes are exponents.
    pub fn scales(&self, name: &str) -> Result<Tensor> {
        self.whole(name, |it| it.is_wide_float() || matches!(it, Dtype::Fp8 | Dtype::E8m0))
    }

    /// Signed integers, in the shape that they have.
    pub fn integers(&self, name: &str) -> Result<Tensor> {
        self.whole(name, |dtype| matches!(dtype, Dtype::I8 | Dtype::I32 | Dtype::I64))
    }

    /// A tensor that is stored in this shape, to be viewed as what it packs.
    pub fn shaped(&self, name: &str, shape: &[usize]) -> Result<&Stored> {
        let stored = self.find(name)?;
        match &stored.info.shape {
            actual if actual == shape => Ok(stored),
            actual => {
                Err(bad(name, format!("has shape {actual:?}, but config.json implies {shape:?}")))
            }
        }
    }

    /// Notes that the tensors whose names start so play no part in scoring text.
    pub fn leave_out(&self, prefix: &str) {
        self.under(prefix).for_each(|(_, stored)| stored.is_used.set(true));
    }

    /// The tensors that no one has asked for, and that may be meant to change the model.
    pub fn unused(&self) -> Vec<&str> {
        let unused = self.under("").filter(|(_, stored)| !stored.is_used.get());
        let names = unused.map(|(name, _)| name.as_str());
        names.filter(|name| !SPARE.iter().any(|part| name.contains(part))).collect()
    }

    fn of_kind(&self, name: &str, shape: &[usize], fits: fn(Dtype) -> bool) -> Result<Tensor> {
        if matches!(self, Self::Hollow) {
            return Ok(Tensor::filled(0.0, shape)?);
        }
        let tensor = self.whole(name, fits)?;
        self.shaped(name, shape).map(|_| tensor)
    }

    fn whole(&self, name: &str, fits: fn(Dtype) -> bool) -> Result<Tensor> {
        let stored = self.find(name)?;
        let TensorInfo { dtype, shape, .. } = &stored.info;
        match element_format(*dtype).filter(|&dtype| fits(dtype)) {
            Some(dtype) => stored.view(dtype, Layout::RowMajor, shape),
            None => Err(bad(
                name,
                format!("is {dtype:?}, which the reference does not implement there"),
            )),
        }
    }

    fn find(&self, name: &str) -> Result<&Stored> {
        let found = if let Self::Mapped(tensors) = self { tensors.get(name) } else { None };
        found.ok_or_else(|| bad(name, "is missing"))
    }

    fn under<'a>(&'a self, prefix: &str) -> impl Iterator<Item = (&'a String, &'a Stored)> {
        let tensors = if let Self::Mapped(tensors) = self { Some(tensors) } else { None };
        let from = (Bound::Included(prefix), Bound::Unbounded);
        let later = tensors.into_iter().flat_map(move |tensors| tensors.range::<str, _>(from));
        later.take_while(move |(name, _)| name.starts_with(prefix))
    }
}

impl Stored {
    /// The tensor's bytes as other elements, which must take up all of them.
    pub fn view(&self, dtype: Dtype, layout: Layout, shape: &[usize]) -> Result<Tensor> {
        self.is_used.set(true);
        let tensor =
            Tensor::with_layout(Arc::clone(&self.storage), self.offset, dtype, layout, shape)?;
        let TensorInfo { dtype: stored, shape: stored_shape, data_offsets: (start, end) } =
            &self.info;
        if tensor.stored_len() != end - start {
            return Err(Error::Checkpoint(format!(
                "the checkpoint has {stored:?}{stored_shape:?} where {tensor:?} should be packed"
            )));
        }
        Ok(tensor)
    }
}

fn element_format(stored: safetensors::Dtype) -> Option<Dtype> {
    use safetensors::Dtype::{BF16, F8_E4M3, F8_E8M0, F16, F32, I8, I32, I64, U8};
    Some(match stored {
        BF16 => Dtype::Bf16,
        F16 => Dtype::F16,
        F32 => Dtype::F32,
        F8_E4M3 => Dtype::Fp8,
        F8_E8M0 | U8 => Dtype::E8m0,
        I8 => Dtype::I8,
        I32 => Dtype::I32,
        I64 => Dtype::I64,
        _ => return None,
    })
}

pub fn bad(name: &str, reason: impl Display) -> Error {
    Error::Checkpoint(format!("the checkpoint's {name} {reason}"))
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
