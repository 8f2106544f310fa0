//! Images to pixel values, as a model's processor makes them on transformers' torchvision backend.
//!
//! An image is decoded to 8-bit RGB, resized in 8 bits, cut up, and only then turned into floats.

mod decode;
mod levels;
mod resize;
#[cfg(test)]
mod tests;

use image::RgbImage;
use plumbline_canonicalizer::{Cut, Grid, ImageSettings, ModelFiles, data_url_bytes};

use crate::{Error, Result};
use levels::Levels;
use resize::{Filter, resize};

/// The most pixels in an image, before or after resizing. A 50-megapixel photo fits.
const MAX_PIXELS: usize = 1 << 26;
/// The longest side, which bounds the resampling weights. It is also JPEG's own limit.
const MAX_SIDE: usize = 65_535;
/// Every published model has 2.
const MAX_FRAMES: u64 = 8;

/// One image, ready for a vision tower.
pub struct Pixels {
    /// transformers' `pixel_values`, flattened.
    pub values: Vec<f32>,
    /// Their shape.
    pub layout: Layout,
    /// Set if healthy servers read this image in different ways, with the reason. A disagreement
    /// with the reference then proves nothing.
    pub ambiguity: Option<&'static str>,
}

/// The shape of an image's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Qwen-VL: `[patches, 3, temporal_patch_size, patch_size, patch_size]`. The patches that
    /// merge into one token are adjacent.
    Patches(Grid),
    /// Idefics3: `[count, 3, side, side]`, row by row, and last the whole image as one tile.
    /// Every tile is full, so nothing is padded or masked.
    Tiles {
        /// How many tiles, with that of the whole image.
        count: usize,
        /// In pixels.
        side: usize,
    },
}

/// A model's image processor: Qwen-VL's or Idefics3's.
pub struct Processor {
    settings: ImageSettings,
    filter: Filter,
    levels: Levels,
    /// Qwen's patches span this many video frames, which an image fills with copies.
    frames: usize,
}

impl Processor {
    /// Reads the processor's config.
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let settings = ImageSettings::load(files)?;
        // Sizing one image finds bad settings now, and tells whose defaults apply.
        let (filter, mean, std) = match settings.cut(1, 1)? {
            Cut::Patches { .. } => (Filter::Bicubic, levels::CLIP_MEAN, levels::CLIP_STD),
            Cut::Tiles { .. } => (Filter::Lanczos, [0.5; 3], [0.5; 3]),
        };
        let filter =
            settings.get("resample", filter, |code| Filter::from_pillow(code.as_u64()?))?;
        let frames = settings.get("temporal_patch_size", 2, |frames| {
            frames.as_u64().filter(|frames| (1..=MAX_FRAMES).contains(frames))
        })?;
        let levels = Levels::new(&settings, mean, std)?;
        Ok(Self { settings, filter, levels, frames: frames as usize })
    }

    /// Processes the image in a base64 `data:` URL. No other URL is fetched.
    pub fn data_url(&self, url: &str) -> Result<Pixels> {
        self.encoded(&data_url_bytes(url).map_err(refused)?)
    }

    /// Processes a PNG, JPEG, WebP, GIF or BMP file.
    pub fn encoded(&self, bytes: &[u8]) -> Result<Pixels> {
        let (image, ambiguity) = decode::rgb(bytes)?;
        let cut = self.settings.cut(image.width(), image.height()).map_err(refused)?;
        let (values, layout) = match cut {
            Cut::Patches { grid, side } => {
                (self.patches(image, grid, side)?, Layout::Patches(grid))
            }
            Cut::Tiles { resized, rows, columns, side } => {
                let values =
                    self.tiles(resize(image, resized, self.filter)?, rows, columns, side)?;
                let count = values.len() / (3 * side * side);
                (values, Layout::Tiles { count, side })
            }
        };
        Ok(Pixels { values, layout, ambiguity })
    }

    fn patches(&self, image: RgbImage, grid: Grid, side: usize) -> Result<Vec<f32>> {
        let Grid { patches: [_, rows, columns], merge_size: merge } = grid;
        let image = resize(image, [columns, rows].map(|n| n.saturating_mul(side)), self.filter)?;
        let mut values = Vec::with_capacity(image.len() * self.frames);
        for token in cells(rows / merge, columns / merge) {
            for within in cells(merge, merge) {
                let patch = [0, 1].map(|axis| token[axis] * merge + within[axis]);
                self.push_square(&mut values, &image, patch, side, self.frames);
            }
        }
        Ok(values)
    }

    fn tiles(&self, image: RgbImage, rows: usize, columns: usize, side: usize) -> Result<Vec<f32>> {
        let image = resize(image, [columns, rows].map(|n| n.saturating_mul(side)), self.filter)?;
        let mut values = Vec::with_capacity(image.len() + 3 * side * side);
        if rows * columns > 1 {
            for tile in cells(rows, columns) {
                self.push_square(&mut values, &image, tile, side, 1);
            }
        }
        self.push_square(&mut values, &resize(image, [side; 2], self.filter)?, [0, 0], side, 1);
        Ok(values)
    }

    /// Appends one square of the image as `[3, copies, side, side]`.
    fn push_square(
        &self,
        values: &mut Vec<f32>,
        image: &RgbImage,
        [row, column]: [usize; 2],
        side: usize,
        copies: usize,
    ) {
        let lines = image.chunks_exact(3 * image.width() as usize).skip(row * side).take(side);
        for channel in 0..3 {
            for line in std::iter::repeat_n(lines.clone(), copies).flatten() {
                let pixels = &line.as_chunks::<3>().0[column * side..][..side];
                values
                    .extend(pixels.iter().map(|pixel| self.levels.value(channel, pixel[channel])));
            }
        }
    }
}

/// Each row and column, row by row.
fn cells(rows: usize, columns: usize) -> impl Iterator<Item = [usize; 2]> {
    (0..rows).flat_map(move |row| (0..columns).map(move |column| [row, column]))
}

/// `what` opens the refusal, as in "it has".
fn check_size(what: &str, [width, height]: [usize; 2]) -> Result<()> {
    let fits = |side| (1..=MAX_SIDE).contains(&side);
    if fits(width) && fits(height) && width * height <= MAX_PIXELS {
        return Ok(());
    }
    Err(bad_image(format!(
        "{what} {width}×{height} pixels; the limit is {MAX_PIXELS}, and 1 to {MAX_SIDE} a side"
    )))
}

fn bad_image(reason: impl ToString) -> Error {
    refused(plumbline_canonicalizer::Error::Image(reason.to_string()))
}

fn refused(error: plumbline_canonicalizer::Error) -> Error {
    Error::Request(error.to_string())
}
