//! A processor's settings, and the sizes that follow from them.
//!
//! The canonicalizer's `vision` module counts placeholders by the same arithmetic: change both.
//! Rounding errors are part of the answer, so the operations keep transformers' order.

use plumbline_canonicalizer::{Error, Grid, ModelFiles};
use serde_json::Value;

const MAX_ASPECT_RATIO: f64 = 200.0;
const IDEFICS_MAX_SIDE: f64 = 4096.0;

pub struct ImageSettings {
    values: Value,
    is_qwen: bool,
}

/// How a processor resizes an image and cuts it into squares of `side` pixels.
pub enum Cut {
    /// Qwen-VL resizes once, to fill a grid of patches.
    Patches { grid: Grid, side: usize },
    /// Idefics3 resizes to the width and height in `resized`, then again to fill its tiles.
    Tiles { resized: [usize; 2], rows: usize, columns: usize, side: usize },
}

impl ImageSettings {
    pub fn load(files: &ModelFiles) -> Result<Self, Error> {
        let json = |file| files.json(file).map(Option::unwrap_or_default);
        let (processor, model) = (json("processor_config.json")?, json("config.json")?);
        let values = match &processor["image_processor"] {
            Value::Null => json("preprocessor_config.json")?,
            nested => nested.clone(),
        };
        let named_in = [&processor, &values, &json("tokenizer_config.json")?, &model];
        let class = named_in.iter().find_map(|config| config["processor_class"].as_str());
        let name = class.or(model["model_type"].as_str()).unwrap_or_default().to_lowercase();
        let is_known = ["qwen", "idefics3", "smolvlm"].iter().any(|known| name.starts_with(known));
        if !is_known || !values.is_object() {
            return Err(Error::BadFile {
                file: format!("preprocessor_config.json of {}", files.name()),
                reason: "missing, or not Qwen-VL's or Idefics3's".into(),
            });
        }
        Ok(Self { values, is_qwen: name.starts_with("qwen") })
    }

    /// A setting such as `size.width`, or `default`. One that `parse` rejects is refused by name.
    pub fn get<T>(
        &self,
        name: &str,
        default: T,
        parse: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<T, Error> {
        let value = name.split('.').fold(&self.values, |value, key| &value[key]);
        if value.is_null() {
            return Ok(default);
        }
        parse(value).ok_or_else(|| {
            Error::Image(format!("the processor's setting `{name}` is invalid or unsupported"))
        })
    }

    pub fn cut(&self, width: u32, height: u32) -> Result<Cut, Error> {
        let size = [width, height].map(f64::from);
        if self.is_qwen { self.patches(size) } else { self.tiles(size) }
    }

    fn patches(&self, [width, height]: [f64; 2]) -> Result<Cut, Error> {
        self.get("do_resize", (), |on| on.as_bool()?.then_some(()))?;
        let (patch, merge) = (self.number("patch_size", 14.0)?, self.number("merge_size", 2.0)?);
        let min = self.number("min_pixels", self.number("size.shortest_edge", 3136.0)?)?;
        let max = self.number("max_pixels", self.number("size.longest_edge", 1_003_520.0)?)?;
        if width.max(height) / width.min(height) > MAX_ASPECT_RATIO {
            return Err(Error::Image(format!(
                "{width}×{height} is more than {MAX_ASPECT_RATIO} to 1"
            )));
        }
        let token = patch * merge;
        let mut sides = [height, width].map(|side| (side / token).round_ties_even());
        let area = sides[0] * sides[1] * token * token;
        if area > max {
            let shrink = (height * width / max).sqrt();
            sides = [height, width].map(|side| (side / shrink / token).floor().max(1.0));
        } else if area < min {
            let grow = (min / (height * width)).sqrt();
            sides = [height, width].map(|side| (side * grow / token).ceil());
        }
        let [rows, columns] = sides.map(|side| (side * merge) as usize);
        let grid = Grid { patches: [1, rows, columns], merge_size: merge as usize };
        Ok(Cut::Patches { grid, side: patch as usize })
    }

    fn tiles(&self, mut size: [f64; 2]) -> Result<Cut, Error> {
        if self.get("do_resize", true, Value::as_bool)? {
            size = if self.values["size"]["width"].is_null() {
                let long = self.number("size.longest_edge", 1456.0)?;
                let even = scaled(size, long, |short| short + short % 2.0);
                let is_too_long = even[0].max(even[1]) > IDEFICS_MAX_SIDE;
                if is_too_long { scaled(even, IDEFICS_MAX_SIDE, |short| short) } else { even }
            } else {
                [self.number("size.width", 1.0)?, self.number("size.height", 1.0)?]
            };
        }
        let tile = self.number("max_image_size.longest_edge", 364.0)?;
        let [columns, rows] = if self.get("do_image_splitting", true, Value::as_bool)? {
            let long = (size[0].max(size[1]) / tile).ceil() * tile;
            scaled(size, long, |short| short).map(|side| (side / tile).ceil() as usize)
        } else {
            [1, 1]
        };
        Ok(Cut::Tiles {
            resized: size.map(|side| side as usize),
            rows,
            columns,
            side: tile as usize,
        })
    }

    /// A positive whole number. Processors compute in floats, so it is given as one.
    fn number(&self, name: &str, default: f64) -> Result<f64, Error> {
        let is_count = |n: &f64| (1.0..=f64::from(u32::MAX)).contains(n) && n.fract() == 0.0;
        self.get(name, default, |value| value.as_f64().filter(is_count))
    }
}

/// The size with this long side. The short one is truncated, adjusted, and at least 1.
fn scaled([width, height]: [f64; 2], long: f64, adjust: fn(f64) -> f64) -> [f64; 2] {
    let aspect = width / height;
    if width >= height {
        [long, adjust((long / aspect).trunc()).max(1.0)]
    } else {
        [adjust((long * aspect).trunc()).max(1.0), long]
    }
}
