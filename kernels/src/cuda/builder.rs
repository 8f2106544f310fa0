//! Lays a network out as stages: the units in which weights are kept on the GPU or copied to it.
//!
//! Each method of [`Builder`], here and in `blocks/`, adds weights to the stage's blob, takes the
//! buffers that it needs, and leaves a step that will queue its kernels. So the memory that a stage
//! needs is counted by the code that uses it.

use std::collections::HashMap;

use super::blob::Blob;
use super::buffer::{
    Buffer, Frame, OperandBuffer, ProductBuffer, REGIONS, Region, Size, WideBuffer,
};
use super::compile::Arithmetic;
use super::kernel::{Kernel, Kernels, VECTOR};
use super::mirror::Parameters;
use super::ops::Ops;
use crate::{Error, Result};

pub type Step = Box<dyn Fn(&mut Ops, &Frame) -> Result<()> + Send + Sync>;

#[derive(Default)]
pub struct Stage {
    pub blob: Blob,
    pub steps: Vec<Step>,
    /// Whether tokens see earlier ones in it.
    pub mixes: bool,
    /// Whether its block has other stages too.
    pub is_part: bool,
    pub sizes: [Size; REGIONS],
    /// The least spare memory that it needs, for each of the batch's rows.
    pub spare: Size,
}

impl Stage {
    pub fn size(&self, region: Region) -> Size {
        self.sizes[region as usize]
    }

    /// What one run of it takes.
    pub fn run_size(&self) -> Size {
        let (scratch, kept) = (self.size(Region::Scratch), self.size(Region::Kept));
        let kept = if self.is_part { Size::default() } else { kept };
        Size { fixed: scratch.fixed + kept.fixed, per_row: scratch.per_row + kept.per_row }
    }

    pub fn run(&self, ops: &mut Ops, frame: &Frame) -> Result<()> {
        self.steps.iter().try_for_each(|step| step(ops, frame))
    }
}

pub struct Builder {
    pub arithmetic: Arithmetic,
    /// About how large to make the stages of a block that can be cut.
    pub stage_bytes: usize,
    pub kernels: Kernels,
    pub stages: Vec<Stage>,
    pub stage: Stage,
    /// Where the current block's stages begin.
    block_start: usize,
    pub layer: usize,
    /// For each layer that later ones draw on, the last of those.
    pub last_users: HashMap<usize, usize>,
    /// Each with the layer that has it now, in the order in which they were given out.
    shared: Vec<(Buffer, usize)>,
    pub shared_size: Size,
}

impl Builder {
    pub fn new(arithmetic: Arithmetic, stage_bytes: usize) -> Self {
        let (kernels, stages, stage, last_users, shared, shared_size) = Default::default();
        let (block_start, layer) = (0, 0);
        Self {
            arithmetic,
            stage_bytes,
            kernels,
            stages,
            stage,
            block_start,
            layer,
            last_users,
            shared,
            shared_size,
        }
    }

    /// Begins another stage of the same block. Scratch buffers end here.
    pub fn next_stage(&mut self) {
        let mut next = Stage { sizes: self.stage.sizes, ..Stage::default() };
        next.sizes[Region::Scratch as usize] = Size::default();
        self.stages.push(std::mem::replace(&mut self.stage, next));
    }

    pub fn end_block(&mut self) {
        let kept = self.stage.size(Region::Kept);
        self.stages.push(std::mem::take(&mut self.stage));
        let is_part = self.stages.len() > self.block_start + 1;
        for stage in &mut self.stages[self.block_start..] {
            (stage.is_part, stage.sizes[Region::Kept as usize]) = (is_part, kept);
        }
        self.block_start = self.stages.len();
    }

    pub fn step(&mut self, step: impl Fn(&mut Ops, &Frame) -> Result<()> + Send + Sync + 'static) {
        self.stage.steps.push(Box::new(step));
    }

    /// Adds a launch of `blocks` blocks for each row.
    pub fn on_rows<P: Parameters + Send + Sync + 'static>(
        &mut self,
        kernel: Kernel<P>,
        blocks: usize,
        parameters: impl Fn(&Frame) -> P + Send + Sync + 'static,
    ) {
        self.step(move |ops, frame| ops.launch(&kernel, [frame.rows, blocks], parameters(frame)));
    }

    pub fn buffer(&mut self, region: Region, row_bytes: usize) -> Buffer {
        if region != Region::Shared {
            return self.stage.sizes[region as usize].push(region, row_bytes, [0; 2]);
        }
        let is_free = |(buffer, owner): &(Buffer, usize)| {
            buffer.row_bytes == row_bytes && self.last_users.get(owner) < Some(&self.layer)
        };
        let buffer = match self.shared.iter().position(is_free) {
            Some(index) => self.shared.remove(index).0,
            None => self.shared_size.push(region, row_bytes, [0; 2]),
        };
        self.shared.push((buffer, self.layer));
        buffer
    }

    /// A buffer without rows.
    pub fn fixed(&mut self, region: Region, bytes: usize) -> Buffer {
        self.stage.sizes[region as usize].push(region, 0, [0, bytes])
    }

    /// Whether later layers draw on this one.
    pub fn is_source(&self) -> bool {
        self.last_users.contains_key(&self.layer)
    }

    /// The `nth` buffer that an earlier layer took in [`Region::Shared`].
    pub fn shared_by(&self, layer: usize, nth: usize) -> Result<Buffer> {
        let found = self.shared.iter().filter(|(_, owner)| *owner == layer).nth(nth);
        found.map(|it| it.0).ok_or_else(|| Error::Invalid(format!("layer {layer} shares nothing")))
    }

    /// A scratch buffer whose first row follows the last `rows` of the chunk before, once `fill` has
    /// added the steps that write it.
    pub fn with_look_back<T>(
        &mut self,
        row_bytes: usize,
        rows: usize,
        fill: impl FnOnce(&mut Self, Buffer) -> T,
    ) -> T {
        let (scratch, bytes) = (Region::Scratch, rows * row_bytes);
        let buffer = self.stage.sizes[scratch as usize].push(scratch, row_bytes, [bytes, 0]);
        let (carried, filled) = (self.fixed(Region::Carried, bytes), fill(self, buffer));
        self.step(move |ops, frame| {
            let (front, carried) = (frame.at(buffer) - bytes as u64, frame.at(carried));
            if frame.chunk.resumes && bytes > 0 {
                ops.stream.copy(front, carried, bytes)?;
            }
            if !frame.chunk.is_last && bytes > 0 {
                ops.stream.copy(carried, front + (frame.rows * row_bytes) as u64, bytes)?;
            }
            Ok(())
        });
        filled
    }

    pub fn wide(&mut self, region: Region, width: usize) -> WideBuffer {
        WideBuffer { buffer: self.buffer(region, 4 * width), width }
    }

    pub fn operands(&mut self, region: Region, width: usize) -> OperandBuffer {
        let buffer = self.buffer(region, self.arithmetic.bytes(width));
        self.as_operands(buffer)
    }

    /// In two planes at either precision.
    pub fn exact_operands(&mut self, region: Region, width: usize) -> OperandBuffer {
        OperandBuffer { buffer: self.buffer(region, 4 * width), width, column: 0, split: true }
    }

    pub fn products(&mut self, width: usize) -> ProductBuffer {
        let buffer = self.buffer(Region::Scratch, self.arithmetic.bytes(width));
        self.as_products(buffer)
    }

    pub fn as_operands(&self, buffer: Buffer) -> OperandBuffer {
        let width = buffer.row_bytes / self.arithmetic.bytes(1);
        OperandBuffer { buffer, width, column: 0, split: self.arithmetic.exact }
    }

    pub fn as_products(&self, buffer: Buffer) -> ProductBuffer {
        let width = buffer.row_bytes / self.arithmetic.bytes(1);
        ProductBuffer { buffer, pitch: width, column: 0, width, bias: None }
    }
}

/// Refuses by name what the kernels don't implement.
pub fn require(holds: bool, otherwise: impl std::fmt::Display) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Unsupported(format!("{otherwise} on CUDA"))) }
}

pub fn at_most(name: &str, value: usize, limit: usize) -> Result<()> {
    require(value <= limit, format_args!("{name} {value}, which is above {limit},"))
}

pub fn whole_vectors(name: &str, width: usize) -> Result<()> {
    let refusal = format_args!("{name} {width}, which is not a multiple of {VECTOR},");
    require(width.is_multiple_of(VECTOR), refusal)
}

pub fn head_width(name: &str, width: usize, limit: usize) -> Result<()> {
    at_most(name, width, limit)?;
    whole_vectors(name, width)
}
