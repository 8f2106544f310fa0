//! `/v1/audio/speech`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::{Canned, JSON, Proxy, Reply, merged};

pub const SPEECH: &str = "/v1/audio/speech";
/// About five seconds when spoken.
pub const SENTENCE: &str = "The keeper climbed the tower every evening, and ships passed below.";
/// Of the 16-bit mono audio that is made here.
pub const BYTES_A_SECOND: usize = 2 * 24_000;

impl Proxy {
    /// Asks for [`SENTENCE`], with `changes`.
    #[track_caller]
    pub fn speak(&self, changes: Value) -> Reply {
        let request =
            merged(json!({"model": "voice", "input": SENTENCE, "voice": "alloy"}), changes);
        self.open_audio(SPEECH, JSON, request.to_string().as_bytes()).finish()
    }
}

/// Noise.
pub fn samples(seconds: usize) -> Vec<u8> {
    let mut second = vec![0; BYTES_A_SECOND];
    fastrand::Rng::with_seed(1).fill(&mut second);
    second.repeat(seconds)
}

pub fn wav_header(data_bytes: u32) -> Vec<u8> {
    let format = b"WAVEfmt \x10\0\0\0\x01\0\x01\0\xc0\x5d\0\0\x80\xbb\0\0\x02\0\x10\0data";
    let sizes = [data_bytes.saturating_add(36), data_bytes].map(u32::to_le_bytes);
    [b"RIFF", &sizes[0][..], format, &sizes[1]].concat()
}

pub fn wav(seconds: usize) -> Vec<u8> {
    [wav_header((seconds * BYTES_A_SECOND) as u32), samples(seconds)].concat()
}

pub fn wav_file(seconds: usize) -> Canned {
    Canned::whole("audio/wav", wav(seconds))
}

/// As TensorRT-Edge-LLM sends all speech.
pub fn pcm_stream(seconds: usize) -> Canned {
    Canned::stream("audio/pcm", vec![samples(1); seconds])
        .header("x-sample-rate", "24000")
        .header("x-channels", "1")
        .header("x-sample-format", "s16le")
}

/// As vllm-omni writes it.
pub fn speech_delta(audio: &[u8]) -> String {
    let event = json!({"type": "speech.audio.delta", "audio": BASE64_STANDARD.encode(audio)});
    format!("event: speech.audio.delta\ndata: {event}\n\n")
}
