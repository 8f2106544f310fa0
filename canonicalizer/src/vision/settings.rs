//! A processor's sizes, for whoever computes the pixels: the same that the placeholders follow.

use serde_json::Value;

use super::config::{Config, invalid};
use super::{CutFn, Size, find_processor};
use crate::canonicalizer::Configs;
use crate::{Error, Grid, ModelFiles};

/// The settings of a model's image processor.
pub struct ImageSettings {
    config: Config,
    cut: CutFn,
}

/// How a processor resizes an image and cuts it up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    /// Qwen-VL resizes once, to fill a grid of patches.
    Patches {
        /// The patches.
        grid: Grid,
        /// A patch's side in pixels.
        side: usize,
    },
    /// Idefics3 resizes twice, the second time to fill its tiles.
    Tiles {
        /// The width and height after the first resize.
        resized: [usize; 2],
        /// Rows of tiles.
        rows: usize,
        /// Columns of tiles.
        columns: usize,
        /// A tile's side in pixels.
        side: usize,
    },
}

impl ImageSettings {
    /// Fails unless the processor is Qwen-VL's or Idefics3's.
    pub fn load(files: &ModelFiles) -> Result<Self, Error> {
        let found = find_processor(files, &Configs::load(files)?)?;
        found.and_then(|(family, config)| Some(Self { config, cut: family.cut? })).ok_or_else(
            || {
                files
                    .bad_file("preprocessor_config.json", "missing, or not Qwen-VL's or Idefics3's")
            },
        )
    }

    /// What becomes of an image of this size.
    pub fn cut(&self, width: u32, height: u32) -> Result<Cut, Error> {
        (self.cut)(&self.config, Size { width: width.into(), height: height.into() })
    }

    /// A setting, or `default` if it is absent. One that `parse` rejects is refused by name.
    pub fn get<T>(
        &self,
        name: &str,
        default: T,
        parse: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<T, Error> {
        self.config.get(name).map_or(Some(default), parse).ok_or_else(|| invalid(name))
    }
}
