//! Rescaling and normalising, as a table from each channel's 256 levels to their values.

use std::array;

use serde::Deserialize;
use serde_json::Value;

use super::ImageSettings;
use crate::Result;

pub const CLIP_MEAN: [f64; 3] = [0.48145466, 0.4578275, 0.40821073];
pub const CLIP_STD: [f64; 3] = [0.26862954, 0.26130258, 0.27577711];

pub struct Levels([[f32; 256]; 3]);

impl Levels {
    /// `mean` and `std` are the family's defaults.
    pub fn new(settings: &ImageSettings, mean: [f64; 3], std: [f64; 3]) -> Result<Self> {
        let factor = match settings.get("do_rescale", true, Value::as_bool)? {
            true => settings.get("rescale_factor", 1.0 / 255.0, |factor| {
                factor.as_f64().filter(|&factor| factor > 0.0)
            })?,
            false => 1.0,
        };
        if !settings.get("do_normalize", true, Value::as_bool)? {
            return Ok(Self([array::from_fn(|level| level as f32 * factor as f32); 3]));
        }
        let mean = settings.get("image_mean", mean, per_channel)?;
        let std = settings
            .get("image_std", std, |std| per_channel(std).filter(|std| !std.contains(&0.0)))?;
        // transformers folds the factor into the mean and deviation, in f32. So must we, to round alike.
        let [mean, std] = [mean, std].map(|all| all.map(|x| x as f32 * (1.0 / factor) as f32));
        Ok(Self(array::from_fn(|c| array::from_fn(|level| (level as f32 - mean[c]) / std[c]))))
    }

    pub fn value(&self, channel: usize, level: u8) -> f32 {
        self.0[channel][usize::from(level)]
    }
}

/// Three numbers, or one for all.
fn per_channel(value: &Value) -> Option<[f64; 3]> {
    value.as_f64().map(|all| [all; 3]).or_else(|| Deserialize::deserialize(value).ok())
}
