//! A vision tower as stages.

use crate::cuda::blocks::{DenseHeads, Function, HeadJob, Softmax, Sum, key_width, value_width};
use crate::cuda::buffer::{OperandBuffer, Operands, Region, WideBuffer};
use crate::cuda::builder::{Builder, Stage, head_width, whole_vectors};
use crate::cuda::compile::Arithmetic;
use crate::cuda::driver::Address;
use crate::cuda::kernel::{Kernels, Source, VECTOR};
use crate::cuda::mirror::{Array, mirrored};
use crate::cuda::pass::Place;
use crate::{
    Activation, HeadStep, LayerNorm, Merger, Nonlinearity, Result, Rope, VisionLayer, VisionTower,
};

mirrored! {
    struct PadPatches for "pad_patches" {
        out: Operands,
        values: Address,
        width: u32,
        padded: u32,
    }

    struct EmbedPlaces for "embed_places" {
        out: Address,
        table: Address,
        places: Array<Place>,
        width: u32,
        side: u32,
    }

    struct LayerNormRows for "layer_norm_rows" {
        out: Operands,
        rows: Address,
        weight: Address,
        bias: Address,
        eps: f32,
        width: u32,
    }
}

/// What the host has to do with a stage.
pub enum Role {
    /// It takes patches here.
    Embed(WideBuffer),
    Inner,
    /// Its rows are squares of patches, whose features it leaves here.
    Merge(WideBuffer),
}

/// The last stage is the main merger.
pub fn lay_out(
    tower: &VisionTower,
    arithmetic: Arithmetic,
) -> Result<(Vec<(Stage, Role)>, Kernels)> {
    head_width("a vision tower's head width", tower.width() / tower.heads, 256)?;
    whole_vectors("a vision tower's output width", tower.merger.fc2.outputs())?;
    let mut builder = Builder::new(arithmetic, usize::MAX);
    let hidden = builder.wide(Region::Hidden, tower.width());
    let mut roles = vec![builder.embed_patches(hidden, tower)];
    for (index, layer) in tower.layers.iter().enumerate() {
        builder.tower_attention(hidden, layer, tower)?;
        let x = builder.layer_norm(hidden, &layer.norm2);
        let products = builder.project(x, &[&layer.fc1]);
        let x =
            builder.activate(&products, Function::of(Activation::of(Nonlinearity::GeluTanh)), None);
        builder.add_projection(&mut residual(hidden), x, &layer.fc2);
        builder.end_block();
        roles.extend([Role::Inner, Role::Inner]);
        let mergers = tower.deepstack.iter().filter(|(after, _)| *after == index);
        roles.extend(mergers.map(|(_, merger)| builder.merge(hidden, merger, tower)));
    }
    roles.push(builder.merge(hidden, &tower.merger, tower));
    Ok((builder.stages.into_iter().zip(roles).collect(), builder.kernels))
}

fn residual(rows: WideBuffer) -> Sum {
    Sum { rows, factor: 1.0, is_empty: false }
}

impl Builder {
    fn embed_patches(&mut self, hidden: WideBuffer, tower: &VisionTower) -> Role {
        let (input, side) = (self.wide(Region::Scratch, tower.patch_values()), tower.side() as u32);
        let x = self.operands(Region::Scratch, input.width.next_multiple_of(VECTOR));
        let (pad, embed) =
            (self.kernels.on_rows(Source::Tower), self.kernels.on_rows(Source::Tower));
        self.on_rows(pad, 1, move |frame| PadPatches {
            out: frame.operands(x),
            values: frame.at(input.buffer),
            width: input.width as u32,
            padded: x.width as u32,
        });
        let table = self.stage.blob.vector(&tower.position_embedding);
        self.on_rows(embed, 1, move |frame| EmbedPlaces {
            out: frame.at(hidden.buffer),
            table: frame.vector(table),
            places: frame.places,
            width: hidden.width as u32,
            side,
        });
        self.add_projection(&mut residual(hidden), x, &tower.patch_embed);
        self.end_block();
        Role::Embed(input)
    }

    /// All patches need their keys before any attends, so this ends one stage and begins another.
    fn tower_attention(
        &mut self,
        hidden: WideBuffer,
        layer: &VisionLayer,
        tower: &VisionTower,
    ) -> Result<()> {
        let (count, dim, x) =
            (tower.heads, hidden.width / tower.heads, self.layer_norm(hidden, &layer.norm1));
        let products = self.project(x, &layer.qkv.each_ref());
        let [q, k, v] = [key_width, key_width, value_width]
            .map(|width| self.operands(Region::Cache, count * width(dim)));
        // The first half of the pairs follows a patch's row, and the second its column.
        let rope = [HeadStep::Rope(Rope::new(tower.inv_freq.repeat(2)))];
        let job = |part: usize, out: OperandBuffer, steps| HeadJob {
            from: Some(products[part]),
            out,
            out_width: out.width,
            count,
            dim,
            steps,
        };
        let rope = &rope[..usize::from(!tower.inv_freq.is_empty())];
        self.prepare_heads(&[job(0, q, rope), job(1, k, rope), job(2, v, &[])])?;
        self.next_stage();

        let scale = (dim as f32).sqrt().recip();
        let dense = self.dense_attention(
            Softmax { key_dim: dim, value_dim: dim, scale, sinks: None, window: None },
            false,
        );
        let out = self.operands(Region::Scratch, hidden.width);
        self.step(move |ops, frame| {
            let ([out, q], [k, v]) =
                ([out, q].map(|it| frame.operands(it)), [k, v].map(|it| frame.all_operands(it)));
            dense.run(
                ops,
                frame,
                DenseHeads { out, q, k, v, heads: count, kv_heads: count, first_key: 0 },
            )
        });
        self.add_projection(&mut residual(hidden), out, &layer.out_proj);
        Ok(())
    }

    fn merge(&mut self, hidden: WideBuffer, merger: &Merger, tower: &VisionTower) -> Role {
        let width = hidden.width * tower.merge_size.pow(2);
        let mut x = self.layer_norm(
            WideBuffer { buffer: hidden.buffer.with_row_bytes(4 * width), width },
            &merger.norm,
        );
        if let Some(fc1) = &merger.fc1 {
            let products = self.project(x, &[fc1]);
            x = self.activate(&products, Function::GELU, None);
        }
        let mut out = self.empty_sum(Region::Scratch, merger.fc2.outputs());
        self.add_projection(&mut out, x, &merger.fc2);
        self.end_block();
        Role::Merge(out.rows)
    }

    /// Over each run of values that is as long as the weight.
    fn layer_norm(
        &mut self,
        rows: WideBuffer,
        LayerNorm { weight, bias, eps }: &LayerNorm,
    ) -> OperandBuffer {
        let (kernel, out) =
            (self.kernels.on_rows(Source::Tower), self.operands(Region::Scratch, rows.width));
        let (width, eps, [weight, bias]) =
            (weight.elements(), *eps, [weight, bias].map(|it| self.stage.blob.vector(it)));
        self.on_rows(kernel, rows.width / width, move |frame| LayerNormRows {
            out: frame.operands(out),
            rows: frame.at(rows.buffer),
            weight: frame.vector(weight),
            bias: frame.vector(bias),
            eps,
            width: width as u32,
        });
        out
    }
}
