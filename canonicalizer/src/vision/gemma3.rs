//! Gemma 3: one block of fixed length, and under pan and scan one more for each crop.

use super::config::{Config, invalid};
use super::{Expansion, Family, Size, SpecialToken};
use crate::Error;

const START: SpecialToken = ("boi_token", "<start_of_image>");
const END: SpecialToken = ("eoi_token", "<end_of_image>");
const PAN_AND_SCAN: [&str; 4] = [
    "do_pan_and_scan",
    "pan_and_scan_min_crop_size",
    "pan_and_scan_max_num_crops",
    "pan_and_scan_min_ratio_to_activate",
];

pub const FAMILY: Family = Family {
    processors: &["Gemma3Processor"],
    model_types: &["gemma3"],
    placeholder: START,
    wrapper: ["", ""],
    pad: ("image_token", "<image_soft_token>"),
    kwargs: &PAN_AND_SCAN,
    overridden: &PAN_AND_SCAN,
    expand,
    cut: None,
};

fn expand(config: &Config, size: Size, out: &mut Expansion) -> Result<(), Error> {
    let pads = config.number("image_seq_length", 256.0)?;
    let crops = crops(config, size)?;
    for block in 0..=crops {
        out.text(match block {
            0 if crops == 0 => "",
            0 => "Here is the original image ",
            1 => " and here are some crops to help you see better ",
            _ => " ",
        })?;
        out.text("\n\n")?;
        out.token(START)?;
        out.pads(pads)?;
        out.token(END)?;
        out.text("\n\n")?;
    }
    Ok(())
}

fn crops(config: &Config, size: Size) -> Result<usize, Error> {
    let [enabled, min_side, max_crops, min_ratio] = PAN_AND_SCAN;
    let (long, short) = (size.long(), size.width.min(size.height));
    let threshold = config.get(min_ratio).map_or(Some(1.2), |ratio| ratio.as_f64());
    if !config.flag(enabled, false)?
        || long / short < threshold.ok_or_else(|| invalid(min_ratio))?
    {
        return Ok(0);
    }
    let min_side = config.number(min_side, 256.0)?;
    let crops = (long / short + 0.5).floor().min((long / min_side).floor());
    let crops = crops.max(2.0).min(config.number(max_crops, 4.0)?);
    Ok(if (long / crops).ceil().min(short) < min_side { 0 } else { crops as usize })
}
