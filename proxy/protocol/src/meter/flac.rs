//! FLAC, whose frames don't give their size. They are found by their first bytes, and believed if
//! their checksum is right and their number is the one that is due.

use super::{Stop, Unit, field, first};

/// `fLaC` and the block that describes the stream.
const HEADER_BYTES: usize = 42;

#[derive(Default)]
pub struct Flac {
    rate: Option<u32>,
    frames: u64,
    samples: u64,
}

impl Flac {
    pub(super) fn next_unit(&mut self, bytes: &[u8]) -> Result<Unit, Stop> {
        let Some(rate) = self.rate else {
            self.rate = Some(u32::from_be_bytes(field(bytes, 18)?) >> 12);
            return Ok(Unit::silent(HEADER_BYTES));
        };
        if let Some((header_bytes, samples)) = self.frame(bytes)? {
            self.frames += 1;
            self.samples += samples;
            return Unit::of_samples(header_bytes, samples, rate);
        }
        let next = memchr::memchr_iter(0xFF, bytes).find(|&at| at > 0);
        Ok(Unit::silent(next.unwrap_or(bytes.len())))
    }

    /// The size of its header and its count of samples, if the next frame begins here.
    fn frame(&self, bytes: &[u8]) -> Result<Option<(usize, u64)>, Stop> {
        if first(bytes)? != [0xFF] {
            return Ok(None);
        }
        let [_, strategy, codes, _, lead] = first(bytes)?;
        let due = match strategy {
            0xF8 => self.frames,
            0xF9 => self.samples,
            _ => return Ok(None),
        };
        // The number is spelt as UTF-8 spells a code point.
        let size_at = 4 + lead.leading_ones().clamp(1, 7) as usize;
        let (size_code, rate_code) = (codes >> 4, codes & 15);
        let size_bytes = usize::from(size_code == 6) + 2 * usize::from(size_code == 7);
        let rate_bytes =
            usize::from(rate_code == 12) + 2 * usize::from(matches!(rate_code, 13 | 14));
        let header = bytes.get(..=size_at + size_bytes + rate_bytes).ok_or(Stop::Short)?;

        let high_bits = u64::from(lead) & 0x7F >> lead.leading_ones();
        let number = (header[5..size_at].iter())
            .fold(high_bits, |number, &byte| number << 6 | u64::from(byte & 0x3F));
        let samples = match size_code {
            0 => return Ok(None),
            1 => 192,
            2..=5 => 144 << size_code,
            6 => u64::from(header[size_at]) + 1,
            7 => u64::from(u16::from_be_bytes(field(header, size_at)?)) + 1,
            _ => 1 << size_code,
        };
        Ok((number == due && crc8(header) == 0).then_some((header.len(), samples)))
    }
}

/// Sets the count of samples and their MD5 to zero, which means unknown.
pub fn repair_header(file: &mut [u8]) {
    if let Some([shared, rest @ ..]) = file.get_mut(21..HEADER_BYTES) {
        *shared &= 0xF0;
        rest.fill(0);
    }
}

pub(super) fn crc8(bytes: &[u8]) -> u8 {
    let shift = |crc: u8, _| if crc & 0x80 == 0 { crc << 1 } else { crc << 1 ^ 7 };
    bytes.iter().fold(0, |crc, byte| (0..8).fold(crc ^ byte, shift))
}
