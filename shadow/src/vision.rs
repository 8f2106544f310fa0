//! From a request's images to what stands in for their tokens.

use std::cell::Cell;
use std::path::Path;

use plumbline_canonicalizer::{Grid, ModelFiles, Placeholder, Prompt};
use plumbline_kernels::{
    self as kernels, Device, Encoder, Features, Images, Model, Mrope, Patches, Precision,
    VisionTower,
};
use safetensors::tensor::TensorView;

use crate::family::VisionDescription;
use crate::pixels::{Layout, Pixels, Processor};
use crate::scoring::at_most;
use crate::{Error, Result};

/// The most patches that attend to each other: four megapixels for Qwen. The cost is quadratic.
const MAX_PATCHES: usize = 16_384;

/// One image as the language model receives it. Each matrix is `[tokens, hidden]`, row by row.
#[derive(Clone, Debug)]
pub struct Embeddings {
    /// The language model's width.
    pub hidden: usize,
    /// The embeddings, and the deep stack if the model has one.
    pub features: Features,
}

impl Embeddings {
    /// The memory that they take.
    pub fn bytes(&self) -> usize {
        size_of_val(&self.features.embeddings[..]) * (1 + self.features.deepstack.len())
    }
}

/// A model's image processor and tower.
pub struct Vision {
    processor: Processor,
    tower: VisionTower,
    cpu: Box<dyn Encoder>,
    gpu: Option<Box<dyn Encoder>>,
    /// Whether the log has told of an image that the GPU refused.
    warned: Cell<bool>,
    image_token_id: u32,
    hidden: usize,
    merge_size: usize,
    patch_values: usize,
    /// The side of the tower's grid of learned positions, which a tile must fill.
    side: usize,
    mrope_axes: Option<Vec<usize>>,
}

impl Vision {
    pub fn load(
        files: &ModelFiles,
        description: VisionDescription,
        image_token_id: u32,
        cpu: &dyn Device,
    ) -> Result<Self> {
        let VisionDescription { tower, mrope_axes } = description;
        Ok(Self {
            processor: Processor::load(files)?,
            image_token_id,
            hidden: tower.merger.fc2.weight.shape()[0],
            merge_size: tower.merge_size,
            patch_values: tower.patch_values(),
            side: tower.side(),
            mrope_axes,
            cpu: cpu.load_tower(tower.clone(), Precision::Exact)?,
            gpu: None,
            warned: Cell::new(false),
            tower,
        })
    }

    /// Runs the tower in the memory of a model on the GPU from now on, if that can be done.
    pub fn join(&mut self, model: &dyn Model) {
        match model.load_tower(self.tower.clone()) {
            Ok(encoder) => self.gpu = Some(encoder),
            Err(error) => tracing::warn!("the vision tower stays on the CPU: {error}"),
        }
    }

    /// The images for `tokens`, whose first `prompt_length` hold the placeholders.
    ///
    /// `inspect` may refuse an image before the tower runs, and `seen` is shown each result.
    pub fn images(
        &self,
        data_urls: &[String],
        tokens: &[u32],
        prompt_length: usize,
        inspect: impl Fn(&Pixels) -> Result<()>,
        mut seen: impl FnMut(&Embeddings),
    ) -> Result<Images> {
        let slots: Vec<_> =
            (0..prompt_length).filter(|&index| tokens[index] == self.image_token_id).collect();
        let mismatch = || {
            let (slots, images) = (slots.len(), data_urls.len());
            Error::Request(format!(
                "the prompt's {slots} image tokens don't match its {images} images"
            ))
        };
        let mut layout = Prompt { token_ids: tokens.to_vec(), ..Prompt::default() };
        let (mut features, mut free) = (Features::default(), &slots[..]);
        for (index, data_url) in data_urls.iter().enumerate() {
            let pixels = self.processor.data_url(data_url)?;
            inspect(&pixels)?;
            let length = self.tokens(pixels.layout);
            let own =
                free.split_off(..length).filter(|own| !own.is_empty()).ok_or_else(mismatch)?;
            if index + 1 == data_urls.len() && !free.is_empty() {
                return Err(mismatch());
            }
            if let Layout::Patches(grid) = pixels.layout {
                if own[length - 1] - own[0] >= length {
                    return Err(mismatch());
                }
                layout.placeholders.push(Placeholder { offset: own[0], length });
                layout.grids.push(grid);
            }
            let embeddings = self.encode(&pixels)?;
            seen(&embeddings);
            append(&mut features, embeddings.features);
        }
        let mrope =
            self.mrope_axes.clone().map(|axes| Mrope { positions: layout.positions(), axes });
        Ok(Images { tokens: slots, features, mrope })
    }

    fn tokens(&self, layout: Layout) -> usize {
        let patches = match layout {
            Layout::Patches(grid) => grid.patches.iter().product(),
            Layout::Tiles { count, .. } => count * self.side.pow(2),
        };
        patches / self.merge_size.pow(2)
    }

    fn encode(&self, pixels: &Pixels) -> Result<Embeddings> {
        let disagree =
            || Error::Request("the model's image processor doesn't fit its vision tower".into());
        let mut features = Features::default();
        match pixels.layout {
            Layout::Patches(Grid { patches: [_, rows, columns], merge_size }) => {
                if merge_size != self.merge_size {
                    return Err(disagree());
                }
                at_most("an image's number of patches", rows * columns, MAX_PATCHES)?;
                features = self.run_tower(Patches { values: &pixels.values, rows, columns })?;
            }
            Layout::Tiles { side: tile_side, .. } => {
                let patch = (self.patch_values / 3).isqrt();
                if tile_side / patch != self.side || !self.side.is_multiple_of(self.merge_size) {
                    return Err(disagree());
                }
                for tile in pixels.values.chunks_exact(3 * tile_side * tile_side) {
                    let values = &self.cut(tile, tile_side, patch);
                    append(
                        &mut features,
                        self.run_tower(Patches { values, rows: self.side, columns: self.side })?,
                    );
                }
            }
        }
        Ok(Embeddings { hidden: self.hidden, features })
    }

    fn run_tower(&self, patches: Patches) -> kernels::Result<Features> {
        if let Some(gpu) = &self.gpu {
            match gpu.encode(patches) {
                Err(error @ (kernels::Error::Unsupported(_) | kernels::Error::OutOfMemory(_))) => {
                    if !self.warned.replace(true) {
                        tracing::warn!(
                            "some images go through the vision tower on the CPU: {error}"
                        );
                    }
                }
                result => return result,
            }
        }
        self.cpu.encode(patches)
    }

    /// Cuts a `[3, tile_side, tile_side]` tile into patches, in the order that a tower takes them.
    fn cut(&self, tile: &[f32], tile_side: usize, patch: usize) -> Vec<f32> {
        let cells = |side: usize| (0..side * side).map(move |cell| [cell / side, cell % side]);
        let mut values = Vec::with_capacity(tile.len());
        for square in cells(self.side / self.merge_size) {
            for within in cells(self.merge_size) {
                let [top, left] =
                    [0, 1].map(|axis| (square[axis] * self.merge_size + within[axis]) * patch);
                for channel in tile.chunks_exact(tile_side * tile_side) {
                    let lines = channel.chunks_exact(tile_side).skip(top).take(patch);
                    lines.for_each(|line| values.extend_from_slice(&line[left..][..patch]));
                }
            }
        }
        values
    }
}

fn append(all: &mut Features, more: Features) {
    all.embeddings.extend(more.embeddings);
    all.deepstack.resize(more.deepstack.len(), Vec::new());
    all.deepstack.iter_mut().zip(more.deepstack).for_each(|(all, more)| all.extend(more));
}

/// Writes a safetensors file in fp32: each image as `NAME`, and its deep stack as `NAME.deepstack_I`.
pub fn write_embeddings(path: &Path, images: &[(String, Embeddings)]) -> Result<()> {
    let mut tensors = Vec::new();
    for (name, Embeddings { hidden, features }) in images {
        let deepstack = features.deepstack.iter().enumerate();
        let deepstack =
            deepstack.map(|(index, values)| (format!("{name}.deepstack_{index}"), values));
        for (name, values) in deepstack.chain([(name.clone(), &features.embeddings)]) {
            let bytes: Vec<_> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
            tensors.push((name, vec![values.len() / hidden.max(&1), *hidden], bytes));
        }
    }
    let views = tensors.iter().map(|(name, shape, bytes)| {
        Ok((name, TensorView::new(safetensors::Dtype::F32, shape.clone(), bytes)?))
    });
    (views.collect::<std::result::Result<Vec<_>, _>>())
        .and_then(|views| safetensors::serialize_to_file(views, None, path))
        .map_err(|error| Error::Write(path.to_owned(), error.to_string()))
}
