//! Bare samples, and WAV, which is bare samples behind a header.

use http::HeaderMap;
use http::header::CONTENT_TYPE;

use super::{Stop, Unit, field, first};

/// Samples are taken this many at a time.
const UNIT_SAMPLES: usize = 256;
/// The formats in which every sample has the same size: integers, floats, A-law, µ-law, and the
/// header that wraps one of these.
const UNCOMPRESSED: [u16; 5] = [1, 3, 6, 7, 0xFFFE];

#[derive(Clone, Copy)]
pub struct Pcm {
    rate: u32,
    /// Of one sample in all channels.
    sample_bytes: usize,
}

impl Pcm {
    /// The layout of a response's samples, if they are bare.
    ///
    /// vllm-omni sends them at the model's own rate, and doesn't say which. What isn't stated is
    /// taken to be the densest that speech models write, 48 kHz in stereo, so that audio is never
    /// measured as longer than it is.
    pub fn declared(headers: &HeaderMap, was_asked_for: bool) -> Option<Self> {
        let header = |name: &str| headers.get(name)?.to_str().ok();
        let media_type = header(CONTENT_TYPE.as_str()).unwrap_or_default().to_ascii_lowercase();
        let mut parts = media_type.split(';').map(str::trim);
        let is_bare = match parts.next() {
            Some("audio/pcm" | "audio/l16") => true,
            Some(other) if other.starts_with("audio/") => false,
            _ => was_asked_for,
        };
        let stated = |name: &str, parameter: &str| {
            let in_type = || parts.clone().find_map(|part| part.strip_prefix(parameter));
            header(name).or_else(in_type)?.parse().ok().filter(|&number: &u32| number > 0)
        };
        let rate = stated("x-sample-rate", "rate=").unwrap_or(48_000);
        let channels = stated("x-channels", "channels=").unwrap_or(2).min(u16::MAX.into());
        let width = match header("x-sample-format") {
            None | Some("s16le" | "s16be") => 2,
            Some("f32le" | "s32le") => 4,
            Some(_) => return None,
        };
        is_bare.then_some(Self { rate, sample_bytes: channels as usize * width })
    }

    pub(super) fn next_unit(self) -> Unit {
        let seconds = UNIT_SAMPLES as f64 / f64::from(self.rate);
        Unit { bytes: UNIT_SAMPLES * self.sample_bytes, seconds }
    }
}

#[derive(Default)]
pub struct Wav {
    pcm: Option<Pcm>,
    header_bytes: usize,
    in_samples: bool,
}

impl Wav {
    pub(super) fn next_unit(&mut self, bytes: &[u8]) -> Result<Unit, Stop> {
        if self.in_samples {
            return self.pcm.map(Pcm::next_unit).ok_or(Stop::Unknown);
        }
        let size = u32::from_le_bytes(field(bytes, 4)?) as usize;
        let name = first(bytes)?;
        if &name == b"fmt " {
            let format = u16::from_le_bytes(field(bytes, 8)?);
            let rate = u32::from_le_bytes(field(bytes, 12)?);
            let sample_bytes = u16::from_le_bytes(field(bytes, 20)?).into();
            let is_sound = UNCOMPRESSED.contains(&format) && rate > 0 && sample_bytes > 0;
            self.pcm = is_sound.then_some(Pcm { rate, sample_bytes });
        }
        self.in_samples = &name == b"data";
        let length = match self.header_bytes {
            0 => 12,
            _ if self.in_samples => 8,
            _ => size.saturating_add(8 + size % 2),
        };
        self.header_bytes = self.header_bytes.saturating_add(length);
        Ok(Unit::silent(length))
    }

    /// The sizes of the file and of its samples each count the bytes that follow them.
    pub(super) fn repair_header(&self, file: &mut [u8]) {
        for end in [8, self.header_bytes] {
            let size = u32::try_from(file.len().saturating_sub(end)).unwrap_or(u32::MAX);
            if let Some(field) = file.get_mut(..end).and_then(<[u8]>::last_chunk_mut) {
                *field = size.to_le_bytes();
            }
        }
    }
}
