//! An image file to 8-bit RGB, as transformers converts it.
//!
//! Alpha is dropped, not blended. EXIF orientation, gamma and colour profiles are ignored. An
//! animation gives its first frame.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Rgb, RgbImage};

use super::{bad_image, check_size};
use crate::{Error, Result};

/// The pixels, and the reason if healthy servers would see others.
pub fn rgb(bytes: &[u8]) -> Result<(RgbImage, Option<&'static str>)> {
    let format = image::guess_format(bytes).ok().filter(|format| format.reading_enabled());
    let format = format.ok_or_else(|| bad_image("it is not PNG, JPEG, WebP, GIF or BMP"))?;
    let reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut decoder = reader.into_decoder().map_err(undecodable)?;
    let (width, height) = decoder.dimensions();
    check_size("it has", [width as usize, height as usize])?;
    if format == ImageFormat::Jpeg && !reaches_its_end(bytes) {
        return Err(bad_image("it can't be decoded: the JPEG is cut short"));
    }

    let is_turned = decoder.orientation().is_ok_and(|turn| turn != Orientation::NoTransforms);
    let image = DynamicImage::from_decoder(decoder).map_err(undecodable)?;
    let ambiguity = if is_turned {
        Some("the image has an EXIF orientation, which only some servers apply")
    } else if is_translucent(&image) {
        Some("the image has transparency, which some servers drop and others blend with white")
    } else {
        None
    };
    Ok((eight_bit(image), ambiguity))
}

/// The decoder fills in what a truncated JPEG lacks, where transformers refuses it.
fn reaches_its_end(mut jpeg: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xDA;
    const END_OF_IMAGE: [u8; 2] = [0xFF, 0xD9];
    loop {
        let skip = match *jpeg {
            [] => return false,
            [0xFF, START_OF_SCAN, ..] => return jpeg.windows(2).any(|pair| pair == END_OF_IMAGE),
            // A segment with a length. It may hold a thumbnail, which has an end of its own.
            [0xFF, 0xC0..=0xCF | 0xDB..=0xFE, high, low, ..] => {
                2 + usize::from(u16::from_be_bytes([high, low]))
            }
            _ => 1,
        };
        jpeg = jpeg.get(skip..).unwrap_or_default();
    }
}

fn is_translucent(image: &DynamicImage) -> bool {
    let color = image.color();
    let pixel = usize::from(color.bytes_per_pixel());
    let alpha = pixel - pixel / usize::from(color.channel_count());
    let mut pixels = image.as_bytes().chunks_exact(pixel);
    color.has_alpha() && pixels.any(|pixel| pixel[alpha..].iter().any(|&byte| byte != u8::MAX))
}

/// Deep images follow Pillow, as servers do: torchvision would pass on levels up to 65,535.
fn eight_bit(image: DynamicImage) -> RgbImage {
    let narrow = match image {
        DynamicImage::ImageLuma16(_) => |level: u16| level.min(255) as u8,
        DynamicImage::ImageLumaA16(_)
        | DynamicImage::ImageRgb16(_)
        | DynamicImage::ImageRgba16(_) => |level: u16| (level >> 8) as u8,
        _ => return image.into_rgb8(),
    };
    let deep = image.into_rgb16();
    RgbImage::from_fn(deep.width(), deep.height(), |x, y| Rgb(deep[(x, y)].0.map(narrow)))
}

fn undecodable(error: ImageError) -> Error {
    bad_image(format!("it can't be decoded: {error}"))
}
