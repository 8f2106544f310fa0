//! Idefics3 and SmolVLM: labelled tiles, row by row, then an overview.

use super::config::Config;
use super::{Cut, Expansion, Family, Size, SpecialToken};
use crate::Error;

const PAD: SpecialToken = ("image_token", "<image>");
const FENCE: SpecialToken = ("fake_image_token", "<fake_token_around_image>");
const OVERVIEW: SpecialToken = ("global_image_token", "<global-img>");
const MAX_SIDE: f64 = 4096.0;

pub const FAMILY: Family = Family {
    processors: &["Idefics3Processor", "SmolVLMProcessor"],
    model_types: &["idefics3", "smolvlm"],
    placeholder: PAD,
    wrapper: ["", ""],
    pad: PAD,
    kwargs: &["size", "max_image_size", "do_resize", "do_image_splitting"],
    overridden: &[],
    expand,
    cut: Some(cut),
};

fn expand(config: &Config, size: Size, out: &mut Expansion) -> Result<(), Error> {
    let pads = config.number("image_seq_len", 169.0)?;
    let (rows, columns) = tiles(config, size)?;
    if rows > 1 || columns > 1 {
        for row in 1..=rows {
            for column in 1..=columns {
                out.token(FENCE)?;
                out.text(&format!("<row_{row}_col_{column}>"))?;
                out.pads(pads)?;
            }
            out.text("\n")?;
        }
        out.text("\n")?;
    }
    out.token(FENCE)?;
    out.token(OVERVIEW)?;
    out.pads(pads)?;
    out.token(FENCE)
}

fn cut(config: &Config, size: Size) -> Result<Cut, Error> {
    let (rows, columns) = tiles(config, size)?;
    let Size { width, height } = resized(config, size)?;
    let side = tile_side(config)? as usize;
    Ok(Cut::Tiles { resized: [width as usize, height as usize], rows, columns, side })
}

fn tiles(config: &Config, size: Size) -> Result<(usize, usize), Error> {
    if !config.flag("do_image_splitting", true)? {
        return Ok((1, 1));
    }
    let (size, tile) = (resized(config, size)?, tile_side(config)?);
    let size = scaled(size, (size.long() / tile).ceil() * tile, |short| short);
    Ok(((size.height / tile).ceil() as usize, (size.width / tile).ceil() as usize))
}

fn tile_side(config: &Config) -> Result<f64, Error> {
    config.number("max_image_size.longest_edge", 364.0)
}

/// The size after the first resize, which knows nothing of tiles.
fn resized(config: &Config, size: Size) -> Result<Size, Error> {
    if !config.flag("do_resize", true)? {
        return Ok(size);
    }
    if config.get("size.width").is_some() {
        let width = config.number("size.width", 1.0)?;
        return Ok(Size { width, height: config.number("size.height", 1.0)? });
    }
    let long = config.number("size.longest_edge", 1456.0)?;
    let even = scaled(size, long, |short| short + short % 2.0);
    Ok(if even.long() > MAX_SIDE { scaled(even, MAX_SIDE, |short| short) } else { even })
}

/// The size with this long side. The short one is truncated, adjusted, and at least 1.
fn scaled(Size { width, height }: Size, long: f64, adjust: fn(f64) -> f64) -> Size {
    let aspect = width / height;
    if width >= height {
        Size { width: long, height: adjust((long / aspect).trunc()).max(1.0) }
    } else {
        Size { width: adjust((long * aspect).trunc()).max(1.0), height: long }
    }
}
