//! A body that is read to its end before anything is made of it.

use bytes::Bytes;
use plumbline_net::memory::Reservation;
use plumbline_protocol::event::{Event, Payload, Reader, Silence};

/// Above 128,000 tokens with 20 logprobs each.
pub const MAX_RESPONSE_BYTES: usize = 256 << 20;

/// Counts toward `limits.buffered_size` as it arrives, and until the last slice of it is dropped.
pub struct WholeBody {
    /// Most bodies come in one piece, which is never copied.
    first: Bytes,
    joined: Vec<u8>,
    reservation: Reservation,
}

impl WholeBody {
    pub fn new(reservation: Reservation) -> Self {
        Self { first: Bytes::new(), joined: Vec::new(), reservation }
    }

    pub fn size(&self) -> usize {
        self.first.len() + self.joined.len()
    }

    pub fn push(&mut self, piece: &Bytes) {
        self.reservation.force(piece.len());
        if self.size() == 0 {
            self.first = piece.clone();
        } else {
            self.joined.extend_from_slice(&std::mem::take(&mut self.first));
            self.joined.extend_from_slice(piece);
        }
    }

    pub fn into_bytes(self) -> Bytes {
        self.reservation.attach(if self.joined.is_empty() {
            self.first
        } else {
            self.joined.into()
        })
    }

    /// All of it as one event.
    pub fn read(self, reader: &mut dyn Reader) -> Event {
        let raw = self.into_bytes();
        let mut payload = reader.whole(&raw);
        if let Payload::Chunk(chunk) = &mut payload {
            // Without a stream, only the count shows how many tokens had no text.
            let tokens = chunk.usage.map_or(0, |usage| usage.completion_tokens);
            let each = tokens / chunk.deltas.len().max(1) as u64;
            for delta in &mut chunk.deltas {
                delta.tokens = each;
                if !delta.has_text() && delta.silence == Silence::None {
                    delta.silence = Silence::EmptyText;
                }
            }
        }
        Event { raw, payload }
    }
}
