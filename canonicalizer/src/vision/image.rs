//! An image's size, from the header in its `data:` URL. No pixel is decoded, and no URL fetched.

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

use super::exif;
use crate::Error;

/// Above this, Pillow refuses an image as a decompression bomb.
const MAX_PIXELS: f64 = 178_956_970.0;
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);
/// The first bytes of PNG, JPEG, GIF, WebP and BMP.
const MEASURED: [&[u8]; 5] = [b"\x89PNG", b"\xFF\xD8\xFF", b"GIF8", b"RIFF", b"BM"];

/// In pixels. Both are whole and at least 1.
#[derive(Clone, Copy, PartialEq)]
pub struct Size {
    pub width: f64,
    pub height: f64,
}

impl Size {
    pub fn long(self) -> f64 {
        self.width.max(self.height)
    }
}

pub struct Image {
    pub stored: Size,
    /// After turning it as its EXIF orientation says.
    pub upright: Size,
}

/// `None` if the size can't be known: the image is remote, or of a rarer format.
pub fn read(url: Option<&str>) -> Result<Option<Image>, Error> {
    let Some(url) = url.filter(|url| is_data(url)) else { return Ok(None) };
    let bytes = data_url_bytes(url)?;
    if !MEASURED.iter().any(|magic| bytes.starts_with(magic)) {
        let unknown = |_| Error::Image("its format is not known".into());
        return imagesize::image_type(&bytes).map(|_| None).map_err(unknown);
    }
    let size =
        imagesize::blob_size(&bytes).map_err(|_| Error::Image("its header is corrupt".into()))?;
    // A BMP whose rows run downward has a negative height.
    let side = |side: usize| match bytes.starts_with(b"BM") {
        true => f64::from((side as i32).unsigned_abs()),
        false => side as f64,
    };
    let (width, height) = (side(size.width), side(size.height));
    if !(1.0..=MAX_PIXELS).contains(&(width * height)) {
        return Err(Error::Image(format!(
            "it claims {width}×{height} pixels; the limit is 1 to {MAX_PIXELS}"
        )));
    }
    let stored = Size { width, height };
    let upright =
        if exif::swaps_sides(&bytes) { Size { width: height, height: width } } else { stored };
    Ok(Some(Image { stored, upright }))
}

fn is_data(url: &str) -> bool {
    url.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"))
}

/// The image file in a base64 `data:` URL.
pub fn data_url_bytes(data_url: &str) -> Result<Vec<u8>, Error> {
    if !is_data(data_url) {
        return Err(Error::Image("it is not a data URL, and no other is fetched".into()));
    }
    let data = data_url.split_once(',').filter(|(header, _)| header.ends_with(";base64"));
    let (_, data) = data.ok_or_else(|| Error::Image("its data URL is not base64".into()))?;
    // The `base64` command wraps its lines.
    let unwrapped = |_| BASE64.decode(data.split_ascii_whitespace().collect::<String>());
    BASE64.decode(data).or_else(unwrapped).map_err(|_| Error::Image("its base64 is invalid".into()))
}
