//! What is done to heads between their projection and their use: norms, RoPE and scales.

use crate::cuda::blob::Vector;
use crate::cuda::buffer::{Frame, OperandBuffer, Operands, ProductBuffer, Products, Region};
use crate::cuda::builder::{Builder, head_width, require};
use crate::cuda::driver::Address;
use crate::cuda::kernel::{ROW_THREADS, Source, VECTOR};
use crate::cuda::mirror::{Array, mirrored};
use crate::cuda::ops::Ops;
use crate::cuda::pass::Place;
use crate::{HeadStep, Heads, Pairing, Result, Rope, Tensor};

mirrored! {
    #[derive(Default)]
    struct HeadSet {
        out: Operands,
        from: Products,
        weight: Address,
        shift: Address,
        eps: f32,
        beta: f32,
        count: u32,
        out_dim: u32,
        rotates: u32,
        period: u32,
    }

    struct PrepareHeads for "prepare_heads" {
        sets: [HeadSet; 3],
        places: Array<Place>,
        frequencies: Address,
        axes: Address,
        attention_factor: f32,
        short_length: u32,
    }
}

/// Heads on their way from `from` to `out`, which gives each an equal share of `out_width` columns.
#[derive(Clone, Copy)]
pub struct HeadJob<'a> {
    /// Without it, they are changed in place.
    pub from: Option<ProductBuffer>,
    pub out: OperandBuffer,
    pub out_width: usize,
    pub count: usize,
    pub dim: usize,
    pub steps: &'a [HeadStep],
}

impl<'a> HeadJob<'a> {
    pub fn new(heads: &'a Heads, from: ProductBuffer, out: OperandBuffer) -> Self {
        let (count, dim, steps) = (heads.count(), heads.dim, &heads.steps);
        Self { from: Some(from), out, out_width: out.width - out.column, count, dim, steps }
    }
}

/// Mirrors `NormKind` in heads.cu.
#[derive(Clone, Copy, PartialEq)]
enum NormKind {
    BeforeRope,
    AfterRope,
    OverAllHeads,
    Centered,
}

/// A job's steps, in the form that the kernel has.
#[derive(Default)]
struct Steps<'a> {
    norm: Option<(NormKind, &'a Tensor, f32)>,
    shift: Option<&'a Tensor>,
    rope: Option<&'a Rope>,
    scale: Option<(f32, usize)>,
}

impl<'a> Steps<'a> {
    fn of(job: &HeadJob<'a>) -> Result<Self> {
        head_width("a head's width", job.dim, 4096)?;
        let mut steps = Self::default();
        for step in job.steps {
            let is_first = steps.norm.is_none() && steps.scale.is_none();
            let reads_products = is_first && steps.rope.is_none() && job.from.is_some();
            let fits = match step {
                HeadStep::Norm(norm) if norm.weight.shape() != [job.dim] => {
                    steps.norm = Some((NormKind::OverAllHeads, &norm.weight, norm.eps));
                    reads_products
                }
                HeadStep::Norm(norm) => {
                    let kind = steps.rope.map_or(NormKind::BeforeRope, |_| NormKind::AfterRope);
                    steps.norm = Some((kind, &norm.weight, norm.eps));
                    is_first
                }
                HeadStep::LayerNorm(norm) => {
                    steps.norm = Some((NormKind::Centered, &norm.weight, norm.eps));
                    steps.shift = Some(&norm.bias);
                    reads_products
                }
                HeadStep::Rope(rope) => steps.rope.replace(rope).is_none(),
                &HeadStep::ScaleByPosition { beta, period } => {
                    steps.scale.replace((beta, period)).is_none()
                }
            };
            require(fits, "this order of norms, RoPE and scales")?;
        }
        Ok(steps)
    }
}

impl Builder {
    /// Takes a projection's heads through their steps, into scratch where each is `out_dim` wide.
    pub fn heads(
        &mut self,
        heads: &Heads,
        from: ProductBuffer,
        out_dim: usize,
    ) -> Result<OperandBuffer> {
        let out = self.operands(Region::Scratch, heads.count() * out_dim);
        self.prepare_heads(&[HeadJob::new(heads, from, out)])?;
        Ok(out)
    }

    /// Does up to three jobs, in one launch if they are alike.
    pub fn prepare_heads(&mut self, jobs: &[HeadJob]) -> Result<()> {
        let steps = jobs.iter().map(Steps::of).collect::<Result<Vec<_>>>()?;
        let are_alike = all_equal(jobs.iter().map(|job| (job.dim, job.from.is_some())))
            && all_equal(steps.iter().filter_map(|steps| steps.rope))
            && all_equal(steps.iter().filter_map(|steps| Some(steps.norm?.0)));
        for jobs in jobs.chunks(if are_alike { 3 } else { 1 }) {
            let step = self.heads_step(jobs)?;
            self.step(step);
        }
        Ok(())
    }

    /// The step for jobs that are alike.
    pub fn heads_step(
        &mut self,
        jobs: &[HeadJob],
    ) -> Result<impl Fn(&mut Ops, &Frame) -> Result<()> + use<>> {
        let steps = jobs.iter().map(Steps::of).collect::<Result<Vec<_>>>()?;
        let rope = steps.iter().find_map(|steps| steps.rope);
        let norm = steps.iter().find_map(|steps| steps.norm).map_or(0, |norm| norm.0 as usize);
        let widest = jobs.iter().map(|job| job.out_width / job.count).fold(1, usize::max);
        let lanes = widest.div_ceil(VECTOR).next_power_of_two();
        let unit = Source::Heads.with(&[
            ("SETS", jobs.len()),
            ("DIM", jobs[0].dim),
            ("LANES", lanes),
            ("NORM", norm),
            ("IN_PLACE", jobs[0].from.is_none().into()),
            ("PAIRS", rope.map_or(0, |rope| rope.inv_freq.len())),
            ("OFFSET", rope.map_or(0, |rope| rope.offset)),
            ("INTERLEAVED", rope.is_some_and(|it| it.pairing == Pairing::Interleaved).into()),
        ]);
        let kernel = self.kernels.add(unit, lanes.max(ROW_THREADS), 0);

        let both = rope.map(|rope| [rope.frequencies(0), rope.frequencies(usize::MAX)].concat());
        let frequencies = self.stage.blob.values(&both.unwrap_or(vec![0.0]))?;
        let attention_factor = rope.map_or(1.0, |rope| rope.attention_factor);
        let short_length = clamped(rope.and_then(|it| Some(it.long.as_ref()?.0)).unwrap_or(0));
        let sets: Vec<_> =
            jobs.iter().zip(&steps).map(|(job, it)| self.head_set(job, it)).collect();
        Ok(move |ops: &mut Ops, frame: &Frame| {
            let sets =
                std::array::from_fn(|i| sets.get(i).map(|set| set(frame)).unwrap_or_default());
            let (&Frame { places, axes, .. }, frequencies) = (frame, frame.vector(frequencies));
            let all =
                PrepareHeads { sets, places, frequencies, axes, attention_factor, short_length };
            ops.launch(&kernel, [frame.rows, 1], all)
        })
    }

    fn head_set(&mut self, job: &HeadJob, steps: &Steps) -> impl Fn(&Frame) -> HeadSet + use<> {
        let [weight, shift]: [Option<Vector>; 2] = [steps.norm.map(|norm| norm.1), steps.shift]
            .map(|tensor| Some(self.stage.blob.vector(tensor?)));
        let (&HeadJob { from, out, out_width, count, .. }, (beta, period)) =
            (job, steps.scale.unwrap_or_default());
        let (eps, rotates) = (steps.norm.map_or(0.0, |norm| norm.2), steps.rope.is_some().into());
        move |frame| HeadSet {
            out: frame.operands(out),
            from: from.map(|from| frame.products(from)).unwrap_or_default(),
            weight: frame.vector(weight),
            shift: frame.vector(shift),
            eps,
            beta,
            count: count as u32,
            out_dim: (out_width / count) as u32,
            rotates,
            period: clamped(period),
        }
    }
}

/// A length or a position, as kernels take it. No sequence is longer.
pub fn clamped(length: usize) -> u32 {
    length.min(1 << 30) as u32
}

fn all_equal<T: PartialEq>(mut values: impl Iterator<Item = T>) -> bool {
    values.next().is_none_or(|first| values.all(|value| value == first))
}
