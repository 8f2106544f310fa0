//! MP3, and AAC in ADTS frames. Either may have ID3 tags before, between or after its frames.

use super::{Stop, Unit, field, first};

/// Layer III, in kbit/s. The first entry stands for a free rate, whose frames don't give a size.
const MPEG1_BITRATES: [u32; 15] =
    [0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320];
const MPEG2_BITRATES: [u32; 15] = [0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160];
const MPEG1_RATES: [u32; 3] = [44_100, 48_000, 32_000];
const AAC_RATES: [u32; 13] = [
    96_000, 88_200, 64_000, 48_000, 44_100, 32_000, 24_000, 22_050, 16_000, 12_000, 11_025, 8_000,
    7_350,
];
const ID3V1_BYTES: usize = 128;

pub fn next_unit(bytes: &[u8]) -> Result<Unit, Stop> {
    match first(bytes)? {
        [b'I', b'D', b'3'] => id3v2(bytes),
        [b'T', b'A', b'G'] => Ok(Unit::silent(ID3V1_BYTES)),
        [0xFF, kind, rates] if kind & 0b1110_0110 == 0b1110_0010 => mp3(kind, rates),
        [0xFF, kind, _] if kind & 0b1111_0110 == 0b1111_0000 => adts(first(bytes)?),
        _ => Err(Stop::Unknown),
    }
}

fn id3v2(bytes: &[u8]) -> Result<Unit, Stop> {
    let [flags, size @ ..] = field::<5>(bytes, 5)?;
    let size = size.iter().fold(0, |size, &byte| size << 7 | usize::from(byte & 0x7F));
    let footer = if flags & 0x10 == 0 { 0 } else { 10 };
    Ok(Unit::silent(10 + size + footer))
}

fn mp3(kind: u8, rates: u8) -> Result<Unit, Stop> {
    let (bitrates, divisor, samples) = match kind >> 3 & 3 {
        3 => (&MPEG1_BITRATES, 1, 1152),
        2 => (&MPEG2_BITRATES, 2, 576),
        0 => (&MPEG2_BITRATES, 4, 576),
        _ => return Err(Stop::Unknown),
    };
    let bitrate = bitrates.get(usize::from(rates >> 4)).filter(|&&bitrate| bitrate > 0);
    let bits_a_second = 1000 * bitrate.ok_or(Stop::Unknown)?;
    let rate = MPEG1_RATES.get(usize::from(rates >> 2 & 3)).ok_or(Stop::Unknown)? / divisor;
    let bytes = samples / 8 * bits_a_second / rate + u32::from(rates >> 1 & 1);
    Unit::of_samples(bytes as usize, samples.into(), rate)
}

fn adts(header: [u8; 7]) -> Result<Unit, Stop> {
    let [_, _, rate, high, middle, low, blocks] = header.map(usize::from);
    let rate = AAC_RATES.get(rate >> 2 & 15).ok_or(Stop::Unknown)?;
    let bytes = (high & 3) << 11 | middle << 3 | low >> 5;
    if bytes < header.len() {
        return Err(Stop::Unknown);
    }
    Unit::of_samples(bytes, 1024 * (blocks as u64 % 4 + 1), *rate)
}
