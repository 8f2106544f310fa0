//! InternVL: the grid of tiles nearest to the image's shape, and a thumbnail.

use super::config::{Config, invalid};
use super::{Expansion, Family, Size, SpecialToken};
use crate::Error;

const PAD: SpecialToken = ("context_image_token", "<IMG_CONTEXT>");
/// Every grid is tried for every image. Real settings are 12 to 40.
const MAX_TILES: usize = 128;

pub const FAMILY: Family = Family {
    processors: &["InternVLProcessor"],
    model_types: &["internvl"],
    placeholder: PAD,
    wrapper: ["", ""],
    pad: PAD,
    kwargs: &["crop_to_patches", "min_patches", "max_patches"],
    overridden: &["crop_to_patches"],
    expand,
    cut: None,
};

fn expand(config: &Config, size: Size, out: &mut Expansion) -> Result<(), Error> {
    let tiles = if config.flag("crop_to_patches", true)? { tiles(config, size)? } else { 1 };
    let with_thumbnail = tiles + usize::from(tiles > 1);
    out.token(("start_image_token", "<img>"))?;
    out.pads(with_thumbnail as f64 * config.number("image_seq_length", 256.0)?)?;
    out.token(("end_image_token", "</img>"))
}

fn tiles(config: &Config, Size { width, height }: Size) -> Result<usize, Error> {
    let tile_area = config.number("size.height", 384.0)? * config.number("size.width", 384.0)?;
    let (min, max) = (config.number("min_patches", 1.0)?, config.number("max_patches", 12.0)?);
    if max as usize > MAX_TILES {
        return Err(invalid("max_patches"));
    }
    let (mut best, mut best_distance) = (1, f64::INFINITY);
    for tiles in min as usize..=max as usize {
        for columns in (1..=tiles).filter(|columns| tiles % columns == 0) {
            let distance = (width / height - columns as f64 / (tiles / columns) as f64).abs();
            let fills_half = width * height > 0.5 * tile_area * tiles as f64;
            if distance < best_distance || distance == best_distance && fills_half {
                (best, best_distance) = (tiles, distance);
            }
        }
    }
    Ok(best)
}
