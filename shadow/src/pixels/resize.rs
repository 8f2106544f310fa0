//! PyTorch's antialiased resize of 8-bit images on the CPU, bit for bit.
//!
//! Rows are resampled, rounded to 8 bits, and then columns. Weights are computed in f64 and
//! applied in 16-bit fixed point. Pillow and the Rust resizers keep other numbers of bits, which
//! moves some pixels by a level.

use std::f64::consts::PI;

use image::RgbImage;

use super::check_size;
use crate::Result;

/// With more fraction bits, a sum of 8-bit pixels could overflow an `i32`.
const MAX_PRECISION: u32 = 22;

#[derive(Clone, Copy)]
pub enum Filter {
    Lanczos,
    Bilinear,
    Bicubic,
}

impl Filter {
    /// Configs name a filter by its number in Pillow.
    pub fn from_pillow(code: u64) -> Option<Self> {
        match code {
            1 => Some(Self::Lanczos),
            2 => Some(Self::Bilinear),
            3 => Some(Self::Bicubic),
            _ => None,
        }
    }

    fn radius(self) -> f64 {
        match self {
            Self::Lanczos => 3.0,
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (x * PI).sin() / (x * PI) };
        let x = distance.abs();
        match self {
            _ if x >= self.radius() => 0.0,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
            Self::Bilinear => 1.0 - x,
            // Keys' cubic with a = -0.5.
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0,
        }
    }
}

pub fn resize(
    mut image: RgbImage,
    [width, height]: [usize; 2],
    filter: Filter,
) -> Result<RgbImage> {
    let (old_width, old_height) = (image.width() as usize, image.height() as usize);
    check_size("resizing it takes", [width, height.max(old_height)])?;
    if width != old_width {
        image = Axis::new(old_width, width, filter).across(&image);
    }
    if height != old_height {
        image = Axis::new(old_height, height, filter).down(&image);
    }
    Ok(image)
}

/// The resampling of one axis.
struct Axis {
    /// For each output pixel, its first input pixel and the weights from there on.
    windows: Vec<(usize, Vec<i16>)>,
    /// The weights' fraction bits: as many as the largest weight leaves room for.
    precision: u32,
}

impl Axis {
    fn new(from: usize, to: usize, filter: Filter) -> Self {
        let scale = from as f64 / to as f64;
        // Shrinking widens the filter, so that every input pixel counts.
        let stretch = scale.max(1.0);
        let (radius, step) = (filter.radius() * stretch, 1.0 / stretch);
        let window = |output: usize| {
            let center = scale * (output as f64 + 0.5);
            let first = (center - radius + 0.5) as usize;
            let end = ((center + radius + 0.5) as usize).min(from);
            let weights: Vec<f64> =
                (first..end).map(|x| filter.weight((x as f64 - center + 0.5) * step)).collect();
            let total: f64 = weights.iter().sum();
            (first, weights.into_iter().map(|weight| weight / total).collect())
        };
        let exact: Vec<(usize, Vec<f64>)> = (0..to).map(window).collect();

        let fixed = |weight: f64, bits: u32| (weight * f64::from(1 << bits)).round();
        let largest = exact.iter().flat_map(|(_, weights)| weights).fold(0.0, |a, &b| b.max(a));
        let precision = (1..MAX_PRECISION)
            .find(|bits| fixed(largest, bits + 1) > f64::from(i16::MAX))
            .unwrap_or(MAX_PRECISION);
        let windows = exact.into_iter().map(|(first, weights)| {
            (first, weights.into_iter().map(|weight| fixed(weight, precision) as i16).collect())
        });
        Self { windows: windows.collect(), precision }
    }

    fn across(&self, image: &RgbImage) -> RgbImage {
        let mut out = RgbImage::new(self.windows.len() as u32, image.height());
        let lines = image.as_chunks::<3>().0.chunks_exact(image.width() as usize);
        let out_lines = out.as_chunks_mut::<3>().0.chunks_exact_mut(self.windows.len());
        for (out_line, line) in out_lines.zip(lines) {
            for (out_pixel, (first, weights)) in out_line.iter_mut().zip(&self.windows) {
                let mut sums = [0; 3];
                for (pixel, &weight) in line[*first..].iter().zip(weights) {
                    accumulate(&mut sums, pixel, weight);
                }
                *out_pixel = sums.map(|sum| self.level(sum));
            }
        }
        out
    }

    fn down(&self, image: &RgbImage) -> RgbImage {
        let mut out = RgbImage::new(image.width(), self.windows.len() as u32);
        let stride = 3 * image.width() as usize;
        let mut sums = vec![0; stride];
        for (out_line, (first, weights)) in out.chunks_exact_mut(stride).zip(&self.windows) {
            sums.fill(0);
            for (line, &weight) in image.chunks_exact(stride).skip(*first).zip(weights) {
                accumulate(&mut sums, line, weight);
            }
            for (level, &sum) in out_line.iter_mut().zip(&sums) {
                *level = self.level(sum);
            }
        }
        out
    }

    fn level(&self, sum: i32) -> u8 {
        ((sum + (1 << (self.precision - 1))) >> self.precision).clamp(0, 255) as u8
    }
}

fn accumulate(sums: &mut [i32], levels: &[u8], weight: i16) {
    for (sum, &level) in sums.iter_mut().zip(levels) {
        *sum += i32::from(level) * i32::from(weight);
    }
}
