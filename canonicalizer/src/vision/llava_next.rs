//! LLaVA-NeXT: an overview, then the best-fitting canvas less its padding, with a token per row.

use serde_json::Value;

use super::config::{Config, invalid, positive};
use super::{Expansion, Family, Size, SpecialToken};
use crate::Error;

const PAD: SpecialToken = ("image_token", "<image>");
const CANVASES: &str = "image_grid_pinpoints";
/// Each a height and a width.
const USUAL_CANVASES: [[u32; 2]; 5] =
    [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]];

pub const FAMILY: Family = Family {
    processors: &["LlavaNextProcessor"],
    model_types: &["llava_next"],
    placeholder: PAD,
    wrapper: ["", ""],
    pad: PAD,
    kwargs: &[],
    overridden: &[],
    expand,
    cut: None,
};

fn expand(config: &Config, size: Size, out: &mut Expansion) -> Result<(), Error> {
    let Size { width, height } = size;
    let tile =
        config.number("crop_size.height", config.number("crop_size", 224.0).unwrap_or(224.0))?;
    let side = (tile / config.number("patch_size", 14.0)?).floor();
    let canvas = best_canvas(config, size).ok_or_else(|| invalid(CANVASES))?;
    let [mut rows, mut columns] =
        [canvas.height, canvas.width].map(|px| (px / tile).floor() * side);
    let unpad = |all: f64, used: f64| {
        all - 2.0 * ((all - ((used * 1e7).round() / 1e7).trunc()) / 2.0).floor()
    };
    if width / height > columns / rows {
        rows = unpad(rows, height * (columns / width));
    } else {
        columns = unpad(columns, width * (rows / height));
    }
    let extra = config.get("num_additional_image_tokens").and_then(Value::as_f64).unwrap_or(0.0);
    let drops_first = config.get("vision_feature_select_strategy").is_some_and(|s| s == "default");
    out.pads(rows * (columns + 1.0) + side * side + extra - f64::from(drops_first))
}

/// The canvas that keeps most of the image, then the smallest, then the first.
fn best_canvas(config: &Config, Size { width, height }: Size) -> Option<Size> {
    let usual = serde_json::json!(USUAL_CANVASES);
    let canvases = config.get(CANVASES).unwrap_or(&usual).as_array()?.iter();
    let canvases =
        canvases.map(|pair| Some(Size { height: positive(&pair[0])?, width: positive(&pair[1])? }));
    let rank = |canvas: &Size| {
        let scale = (canvas.width / width).min(canvas.height / height);
        let kept = ((width * scale).trunc() * (height * scale).trunc()).min(width * height);
        (-kept as i128, (canvas.width * canvas.height) as i128)
    };
    canvases.collect::<Option<Vec<_>>>()?.into_iter().min_by_key(rank)
}
