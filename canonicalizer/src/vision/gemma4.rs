//! Gemma 4: the image keeps its shape, and is scaled up or down to a budget of tokens.

use super::config::{Config, invalid};
use super::{Expansion, Family, Size, SpecialToken};
use crate::Error;

const PAD: SpecialToken = ("image_token", "<|image|>");
const START: SpecialToken = ("boi_token", "<|image>");
const END: SpecialToken = ("eoi_token", "<image|>");
const BUDGETS: [f64; 5] = [70.0, 140.0, 280.0, 560.0, 1120.0];

pub const FAMILY: Family = Family {
    processors: &["Gemma4Processor"],
    model_types: &["gemma4"],
    placeholder: PAD,
    wrapper: ["", ""],
    pad: PAD,
    kwargs: &["max_soft_tokens"],
    overridden: &[],
    expand,
    cut: None,
};

/// Rounding errors are part of the answer, so the operations keep transformers' order.
fn expand(config: &Config, size: Size, out: &mut Expansion) -> Result<(), Error> {
    let budget = config.number("max_soft_tokens", 280.0)?;
    if !BUDGETS.contains(&budget) {
        return Err(invalid("max_soft_tokens"));
    }
    if !config.flag("do_resize", true)? {
        return Err(invalid("do_resize"));
    }
    let token = config.number("patch_size", 16.0)? * config.number("pooling_kernel_size", 3.0)?;
    let scale = (budget * token * token / (size.height * size.width)).sqrt();
    let [rows, columns] = [size.height, size.width].map(|side| (scale * side / token).floor());
    // A sliver is one token thick.
    let sliver = (size.long() / size.width.min(size.height)).floor().min(budget);
    out.token(START)?;
    out.pads(if rows * columns == 0.0 { sliver } else { rows * columns })?;
    out.token(END)
}
