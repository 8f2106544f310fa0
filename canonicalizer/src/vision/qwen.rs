//! Qwen2-VL to Qwen3.5: the image is resized to whole tokens within bounds on its area.

use super::config::{Config, invalid};
use super::{Cut, Expansion, Family, Size};
use crate::{Error, Grid};

const PAD: super::SpecialToken = ("image_token", "<|image_pad|>");
const MAX_ASPECT_RATIO: f64 = 200.0;

pub const FAMILY: Family = Family {
    processors: &["Qwen2VLProcessor", "Qwen2_5_VLProcessor", "Qwen3VLProcessor"],
    model_types: &["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"],
    placeholder: PAD,
    wrapper: ["<|vision_start|>", "<|vision_end|>"],
    pad: PAD,
    kwargs: &["min_pixels", "max_pixels", "size"],
    overridden: &[],
    expand,
    cut: Some(|config, size| grid(config, size).map(|(grid, side)| Cut::Patches { grid, side })),
};

fn expand(config: &Config, size: Size, out: &mut Expansion) -> Result<(), Error> {
    let (grid, _) = grid(config, size)?;
    out.grids.push(grid);
    out.pads(grid.patches[1..].iter().map(|patches| (patches / grid.merge_size) as f64).product())
}

/// The grid, and a patch's side in pixels.
///
/// Rounding errors are part of the answer, so the operations keep transformers' order.
fn grid(config: &Config, Size { width, height }: Size) -> Result<(Grid, usize), Error> {
    if !config.flag("do_resize", true)? {
        return Err(invalid("do_resize"));
    }
    let (patch, merge) = (config.number("patch_size", 14.0)?, config.number("merge_size", 2.0)?);
    let min = config.number("min_pixels", config.number("size.shortest_edge", 3136.0)?)?;
    let max = config.number("max_pixels", config.number("size.longest_edge", 1_003_520.0)?)?;
    if width.max(height) / width.min(height) > MAX_ASPECT_RATIO {
        return Err(Error::Image(format!("{width}×{height} is more than {MAX_ASPECT_RATIO} to 1")));
    }
    let token = patch * merge;
    let mut sides = [height, width].map(|side| (side / token).round_ties_even());
    let area = sides[0] * sides[1] * token * token;
    if area > max {
        let shrink = (height * width / max).sqrt();
        sides = [height, width].map(|side| (side / shrink / token).floor().max(1.0));
    } else if area < min {
        let grow = (min / (height * width)).sqrt();
        sides = [height, width].map(|side| (side * grow / token).ceil());
    }
    let [rows, columns] = sides.map(|side| (side * merge) as usize);
    Ok((Grid { patches: [1, rows, columns], merge_size: merge as usize }, patch as usize))
}
