//! Kimi K2.5 and its successors: the image is scaled down to a number of patches, then padded.

use super::config::{Config, invalid};
use super::{Expansion, Family, Size, SpecialToken};
use crate::Error;

const PAD: SpecialToken = ("image_token", "<|media_pad|>");
const FIXED_TOKENS: &str = "media_proc_cfg.fixed_output_tokens";

pub const FAMILY: Family = Family {
    processors: &["KimiK25Processor", "Kimi_K25Processor"],
    model_types: &["kimi_k25"],
    placeholder: PAD,
    wrapper: ["<|media_begin|>image<|media_content|>", "<|media_end|>"],
    pad: PAD,
    kwargs: &[],
    overridden: &[],
    expand,
    cut: None,
};

fn expand(config: &Config, Size { width, height }: Size, out: &mut Expansion) -> Result<(), Error> {
    if config.get(FIXED_TOKENS).is_some() {
        return out.pads(config.number(FIXED_TOKENS, 1.0)?);
    }
    if !config.flag("do_resize", true)? {
        return Err(invalid("do_resize"));
    }
    // Moonshot's processor and that of transformers have their own names for each setting.
    let setting = |moonshot: &str, transformers: &str, default| {
        config.number(&format!("media_proc_cfg.{moonshot}"), config.number(transformers, default)?)
    };
    let patch = setting("patch_size", "patch_size", 14.0)?;
    let token = patch * setting("merge_kernel_size", "merge_size", 2.0)?;
    let max_patches = setting("in_patch_limit", "max_patches", 16384.0)?;
    let max_side = patch * setting("patch_limit_on_one_side", "size.max_height", 512.0)?;

    let patches: f64 = [width, height].map(|side| (side / patch).floor().max(1.0)).iter().product();
    let scale = (max_patches / patches).sqrt().min(max_side / width.max(height)).min(1.0);
    let tokens = |side: f64| ((side * scale).trunc().clamp(1.0, max_side) / token).ceil();
    out.pads(tokens(width) * tokens(height))
}
