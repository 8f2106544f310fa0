//! Measures how long audio plays from its bytes as they pass, without decoding it.
//!
//! Every format is a run of units, each with a header that gives its size and its duration. What
//! a file's own header says of its length is ignored: in a stream it is a placeholder.

mod flac;
mod mpeg;
mod ogg;
mod wav;

use flac::Flac;
use ogg::Ogg;
pub use wav::Pcm;
use wav::Wav;

pub struct Meter {
    format: Format,
    /// The seconds that may pass.
    limit: f64,
    seconds: f64,
    /// How much of the current unit is still to come.
    unit_rest: usize,
    /// The start of a header that the last piece ended in.
    partial: Vec<u8>,
}

enum Format {
    /// Too little has arrived to tell. Bare samples can't be told, and have to be declared.
    Unseen(Option<Pcm>),
    Pcm(Pcm),
    Wav(Wav),
    Flac(Flac),
    Ogg(Ogg),
    Mpeg,
    /// Nothing from here on can be measured.
    Unknown,
}

struct Unit {
    bytes: usize,
    seconds: f64,
}

enum Stop {
    /// The header goes on in the next piece.
    Short,
    Unknown,
}

impl Meter {
    pub fn new(limit: f64, pcm: Option<Pcm>) -> Self {
        Self { format: Format::Unseen(pcm), limit, seconds: 0.0, unit_rest: 0, partial: Vec::new() }
    }

    /// Reads the next piece. If the audio passes the limit in it, gives how many of its bytes
    /// come before that. They end between two frames or samples.
    pub fn read(&mut self, piece: &[u8]) -> Option<usize> {
        let mut joined = std::mem::take(&mut self.partial);
        let earlier = joined.len();
        let bytes = if earlier == 0 {
            piece
        } else {
            joined.extend_from_slice(piece);
            &joined
        };
        let mut at = self.unit_rest;
        while let Some(rest) = bytes.get(at..).filter(|rest| !rest.is_empty()) {
            match self.format.next_unit(rest) {
                Ok(unit) if self.seconds + unit.seconds > self.limit => {
                    return Some(at.saturating_sub(earlier));
                }
                Ok(unit) => {
                    self.seconds += unit.seconds;
                    at = at.saturating_add(unit.bytes);
                }
                Err(Stop::Short) => {
                    self.partial = rest.to_vec();
                    break;
                }
                Err(Stop::Unknown) => {
                    self.format = Format::Unknown;
                    break;
                }
            }
        }
        self.unit_rest = at.saturating_sub(bytes.len());
        None
    }

    pub fn seconds(&self) -> f64 {
        self.seconds
    }

    /// Whether it has met bytes that it doesn't understand, and measures no more.
    pub fn is_lost(&self) -> bool {
        matches!(self.format, Format::Unknown)
    }

    /// Makes the header of a file that was cut at the limit stop promising the rest.
    pub fn repair_header(&self, file: &mut [u8]) {
        match &self.format {
            Format::Wav(wav) => wav.repair_header(file),
            Format::Flac(_) => flac::repair_header(file),
            _ => {}
        }
    }
}

impl Format {
    fn next_unit(&mut self, bytes: &[u8]) -> Result<Unit, Stop> {
        match self {
            Self::Unseen(pcm) => {
                *self = match (&first(bytes)?, *pcm) {
                    (b"RIFF" | b"RF64", _) => Self::Wav(Wav::default()),
                    (b"fLaC", _) => Self::Flac(Flac::default()),
                    (b"OggS", _) => Self::Ogg(Ogg::default()),
                    // Quiet samples look like the start of an MPEG frame.
                    (_, Some(pcm)) => Self::Pcm(pcm),
                    (_, None) => Self::Mpeg,
                };
                self.next_unit(bytes)
            }
            Self::Pcm(pcm) => Ok(pcm.next_unit()),
            Self::Wav(wav) => wav.next_unit(bytes),
            Self::Flac(flac) => flac.next_unit(bytes),
            Self::Ogg(ogg) => ogg.next_unit(bytes),
            Self::Mpeg => mpeg::next_unit(bytes),
            Self::Unknown => Err(Stop::Unknown),
        }
    }
}

impl Unit {
    fn silent(bytes: usize) -> Self {
        Self { bytes, seconds: 0.0 }
    }

    fn of_samples(bytes: usize, samples: u64, rate: u32) -> Result<Self, Stop> {
        if rate == 0 {
            return Err(Stop::Unknown);
        }
        Ok(Self { bytes, seconds: samples as f64 / f64::from(rate) })
    }
}

fn first<const N: usize>(bytes: &[u8]) -> Result<[u8; N], Stop> {
    field(bytes, 0)
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Result<[u8; N], Stop> {
    bytes.get(at..).and_then(<[u8]>::first_chunk).copied().ok_or(Stop::Short)
}

#[cfg(test)]
mod tests;
