//! Opus or Vorbis in Ogg pages, each of which says how many samples there have been.

use super::{Stop, Unit, field, first};

const HEADER_BYTES: usize = 27;
const BEGINS_STREAM: u8 = 2;
/// Whatever the rate of what was encoded.
const OPUS_RATE: u32 = 48_000;
/// A page holds at most 255 Opus packets of 120 ms. A longer step is a jump in the count.
const LONGEST_PAGE_SECONDS: f64 = 30.6;

#[derive(Default)]
pub struct Ogg {
    rate: u32,
    samples: u64,
}

impl Ogg {
    pub(super) fn next_unit(&mut self, page: &[u8]) -> Result<Unit, Stop> {
        let header: [u8; HEADER_BYTES] = first(page)?;
        if !header.starts_with(b"OggS") {
            return Err(Stop::Unknown);
        }
        let body_at = HEADER_BYTES + usize::from(header[26]);
        let segments = page.get(HEADER_BYTES..body_at).ok_or(Stop::Short)?;
        let bytes = body_at + segments.iter().copied().map(usize::from).sum::<usize>();
        // A server that encodes sentence by sentence begins a stream for each.
        if header[5] & BEGINS_STREAM != 0 {
            self.rate = match &field(page, body_at)? {
                b"OpusHea" => OPUS_RATE,
                b"\x01vorbis" => u32::from_le_bytes(field(page, body_at + 12)?),
                _ => return Err(Stop::Unknown),
            };
            self.samples = 0;
        }
        // It is negative on a page in which no packet ends.
        let total = u64::try_from(i64::from_le_bytes(field(page, 6)?)).unwrap_or(0);
        let added = total.saturating_sub(self.samples);
        self.samples += added;
        let unit = Unit::of_samples(bytes, added, self.rate)?;
        if unit.seconds > LONGEST_PAGE_SECONDS { Err(Stop::Unknown) } else { Ok(unit) }
    }
}
