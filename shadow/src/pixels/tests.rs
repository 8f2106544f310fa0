//! The expected checksums are from torch 2.13 and transformers 5.17, with:
//!
//! ```python
//! def pattern(w, h):
//!     return (torch.arange(h * w * 3) ** 2 * 7 % 251).to(torch.uint8).view(h, w, 3).permute(2, 0, 1)
//! def checksum(tensor):
//!     return zlib.adler32(tensor.contiguous().numpy().tobytes())
//! ```

use std::io::Cursor;

use image::codecs::png::PngEncoder;
use image::{DynamicImage, ImageBuffer, ImageEncoder, ImageFormat, Luma, Rgb, Rgba};
use serde_json::{Value, json};

use super::*;

fn pattern(width: u32, height: u32) -> RgbImage {
    let levels = (0..u64::from(width * height * 3)).map(|i| (i * i * 7 % 251) as u8);
    RgbImage::from_raw(width, height, levels.collect()).unwrap()
}

fn checksum(bytes: impl IntoIterator<Item = u8>) -> u32 {
    let (low, high) = bytes.into_iter().fold((1, 0), |(low, high), byte| {
        let low = (low + u32::from(byte)) % 65_521;
        (low, (high + low) % 65_521)
    });
    high << 16 | low
}

fn saved(image: impl Into<DynamicImage>, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    image.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

fn load(class: &str, mut config: Value) -> Result<Processor> {
    config["processor_class"] = class.into();
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("preprocessor_config.json"), config.to_string()).unwrap();
    Processor::load(&ModelFiles::open(folder.path().to_str().unwrap())?)
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, cause: &str) {
    let message = result.err().expect("it was accepted").to_string();
    assert!(message.contains(cause), "{message}");
}

/// `checksum(v2.functional.resize(pattern(w, h), [height, width], mode).permute(1, 2, 0))`
#[test]
fn resizes_as_pytorch_does() {
    let sizes = [(37, 23, [64, 48]), (97, 61, [20, 33]), (900, 5, [2, 5]), (1, 2, [4, 7])];
    for (filter, expected) in [
        (Filter::Lanczos, [2034534695, 825856328, 3597405653, 13899197]),
        (Filter::Bilinear, [1058834338, 2870776133, 3603303899, 807146773]),
        (Filter::Bicubic, [4019750689, 1508675959, 3597274581, 208803145]),
    ] {
        let resized = sizes.map(|(w, h, to)| resize(pattern(w, h), to, filter).unwrap());
        assert_eq!(resized.map(|image| checksum(image.into_raw())), expected);
    }
}

/// `checksum(ImageProcessor(**config)(images=[pattern(37, 23)], return_tensors="pt").pixel_values)`
#[test]
fn gives_the_values_of_transformers() {
    let check = |class, config, layout, expected| {
        let png = saved(pattern(37, 23), ImageFormat::Png);
        let pixels = load(class, config).unwrap().encoded(&png).unwrap();
        assert_eq!((pixels.layout, pixels.ambiguity), (layout, None));
        assert_eq!(checksum(pixels.values.into_iter().flat_map(f32::to_le_bytes)), expected);
    };
    let qwen = json!({"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 600}});
    let grid = Grid { patches: [1, 4, 6], merge_size: 2 };
    check("Qwen3VLProcessor", qwen, Layout::Patches(grid), 1542947400);

    let mut idefics = json!({"size": {"longest_edge": 40}, "max_image_size": {"longest_edge": 16}});
    check("Idefics3Processor", idefics.clone(), Layout::Tiles { count: 7, side: 16 }, 1938070707);
    idefics["do_image_splitting"] = false.into();
    check("SmolVLMProcessor", idefics, Layout::Tiles { count: 1, side: 16 }, 1972064246);
}

#[test]
fn lossless_formats_give_the_same_pixels() {
    for format in [ImageFormat::Png, ImageFormat::WebP, ImageFormat::Gif, ImageFormat::Bmp] {
        let decoded = decode::rgb(&saved(pattern(9, 5), format)).unwrap();
        assert_eq!(decoded, (pattern(9, 5), None), "{format:?}");
    }
}

/// `Image.open(png).convert("RGB").getpixel((0, 0))`
#[test]
fn converts_to_rgb_as_pillow_does() {
    let check = |image: DynamicImage, expected: [u8; 3], is_ambiguous| {
        let (image, ambiguity) = decode::rgb(&saved(image, ImageFormat::Png)).unwrap();
        assert_eq!((image[(0, 0)].0, ambiguity.is_some()), (expected, is_ambiguous));
    };
    check(ImageBuffer::from_pixel(1, 1, Luma([7u8])).into(), [7; 3], false);
    check(ImageBuffer::from_pixel(1, 1, Rgba([1u8, 2, 3, 255])).into(), [1, 2, 3], false);
    check(ImageBuffer::from_pixel(1, 1, Rgba([1u8, 2, 3, 0])).into(), [1, 2, 3], true);
    check(ImageBuffer::from_pixel(1, 1, Rgb([255u16, 511, 65_535])).into(), [0, 1, 255], false);
    check(ImageBuffer::from_pixel(1, 1, Luma([300u16])).into(), [255; 3], false);
}

#[test]
fn exif_orientation_is_reported_and_not_applied() {
    let quarter_turn = b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0";
    let mut png = Vec::new();
    let mut encoder = PngEncoder::new(&mut png);
    encoder.set_exif_metadata(quarter_turn.to_vec()).unwrap();
    pattern(9, 5).write_with_encoder(encoder).unwrap();
    let (image, ambiguity) = decode::rgb(&png).unwrap();
    assert_eq!(image, pattern(9, 5));
    assert!(ambiguity.unwrap().contains("EXIF"));
}

#[test]
fn bad_images_are_refused_with_the_cause() {
    let qwen = load("Qwen3VLProcessor", json!({})).unwrap();
    assert_refused(qwen.data_url("https://example.invalid/a,b.png"), "not a data URL");
    assert_refused(qwen.data_url("data:image/png;base64,@@"), "base64 is invalid");
    assert_refused(qwen.data_url("data:image/png;base64,aGVsbG8="), "not PNG, JPEG");
    assert_refused(qwen.encoded(&saved(pattern(201, 1), ImageFormat::Png)), "more than 200 to 1");
    for format in ImageFormat::all().filter(ImageFormat::reading_enabled) {
        let file = saved(pattern(64, 64), format);
        assert!(qwen.encoded(&file).is_ok(), "{format:?}");
        assert_refused(qwen.encoded(&file[..file.len() / 2]), "can't be decoded");
    }
}

#[test]
fn the_limit_on_pixels_comes_before_the_work() {
    // A header alone: decoding it would fail in another way.
    let mut bmp = saved(pattern(1, 1), ImageFormat::Bmp);
    bmp[18..26].copy_from_slice([9000u32.to_le_bytes(); 2].as_flattened());
    assert_refused(decode::rgb(&bmp), "it has 9000×9000 pixels");

    let enlarging = load("Qwen3VLProcessor", json!({"min_pixels": 1 << 30})).unwrap();
    assert_refused(enlarging.encoded(&saved(pattern(1, 1), ImageFormat::Png)), "resizing it takes");
}

#[test]
fn settings_that_are_not_understood_are_refused_by_name() {
    for (name, value) in [
        ("resample", json!(0)),
        ("image_std", json!([1, 0, 1])),
        ("image_mean", json!([1, 1])),
        ("patch_size", json!(0)),
        ("temporal_patch_size", json!(1000)),
    ] {
        assert_refused(load("Qwen3VLProcessor", json!({name: value})), name);
    }
    assert_refused(load("Gemma3Processor", json!({})), "Qwen-VL's or Idefics3's");
}
