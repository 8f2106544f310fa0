//! The exam for a backend that speaks or listens, and so may be unable to take the one for chat.
//!
//! It needs no reference, and finds only what is plain from the answers: fixed sentences that
//! turn into endless audio, and fixed recordings that turn into loops.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http::header::CONTENT_TYPE;
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use plumbline_fleet::backend::Backend;
use plumbline_guard::{Channel, Guard, Prompt};
use plumbline_net::client::Received;
use plumbline_net::{body, client, headers};
use plumbline_protocol::speech::{self, SpeechLimiter, State, longest_speech};
use plumbline_protocol::transcript;
use serde_json::json;

use crate::context::Audit;

const SENTENCES: [&str; 2] = ["Good morning, my friend.", "The water is cold."];
/// Those sentences, from `espeak-ng -v en-us -s 150`, at 16 kHz.
const RECORDINGS: [&[u8]; 2] = [include_bytes!("morning.wav"), include_bytes!("water.wav")];
/// A format and a voice, tried in turn. TensorRT-Edge-LLM has only `pcm`, and OpenAI's API has no
/// default voice.
const WAYS_TO_ASK: [(&str, Option<&str>); 3] =
    [("wav", None), ("pcm", None), ("wav", Some("alloy"))];
const BOUNDARY: &str = "plumbline-exam";
const MAX_TRANSCRIPT_BYTES: usize = 1 << 20;

/// Whether the backend's audio is garbage. `None` if it has no such route, or gave no answer that
/// could be assessed within `timeout`.
pub async fn is_garbage(audit: &Audit, backend: &Backend, timeout: Duration) -> Option<bool> {
    let exam = AudioExam { audit, backend, model: audit.generation.name_at(backend), timeout };
    let (speech, transcripts) = tokio::join!(
        exam.are_both_bad(SENTENCES.map(|sentence| exam.overruns(sentence))),
        exam.are_both_bad(RECORDINGS.map(|recording| exam.loops(recording))),
    );
    speech.max(transcripts)
}

struct AudioExam<'a> {
    audit: &'a Audit,
    backend: &'a Backend,
    model: String,
    timeout: Duration,
}

impl AudioExam<'_> {
    /// Both answers have to be bad, so that no single accident fails a backend.
    async fn are_both_bad(
        &self,
        questions: [impl Future<Output = Option<bool>>; 2],
    ) -> Option<bool> {
        let timed = questions.map(|question| tokio::time::timeout(self.timeout, question));
        let graded: Vec<bool> = join_all(timed).await.into_iter().flatten().flatten().collect();
        match graded[..] {
            [true, true] => Some(true),
            _ => graded.contains(&false).then_some(false),
        }
    }

    async fn overruns(&self, sentence: &str) -> Option<bool> {
        for (format, voice) in WAYS_TO_ASK {
            let mut request =
                json!({"model": self.model, "input": sentence, "response_format": format});
            if let Some(voice) = voice {
                request["voice"] = voice.into();
            }
            let response =
                self.ask(speech::PATH, "application/json", request.to_string().into()).await?;
            if matches!(
                response.status(),
                StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY
            ) {
                continue;
            }
            let limit =
                longest_speech(sentence, "", 1.0).filter(|_| response.status().is_success());
            let event_size = self.audit.config().limits.event_size;
            let mut limiter =
                SpeechLimiter::new(limit?, response.headers(), format == "pcm", event_size);
            let mut body = response.into_body();
            while limiter.state() == State::Measuring
                && let Some(frame) = body.frame().await
            {
                limiter.pass(frame.ok()?.into_data().unwrap_or_default());
            }
            return match limiter.state() {
                State::Overrun => Some(true),
                State::Measuring | State::Done => (limiter.seconds() > 0.0).then_some(false),
                State::Lost | State::Failed => None,
            };
        }
        None
    }

    async fn loops(&self, recording: &[u8]) -> Option<bool> {
        let part = format!("--{BOUNDARY}\r\nContent-Disposition: form-data; name=");
        let head = format!(
            "{part}\"model\"\r\n\r\n{}\r\n{part}\"file\"; filename=\"exam.wav\"\r\n\
             Content-Type: audio/wav\r\n\r\n",
            self.model
        );
        let form =
            [head.as_bytes(), recording, format!("\r\n--{BOUNDARY}--\r\n").as_bytes()].concat();
        let content_type = format!("multipart/form-data; boundary={BOUNDARY}");
        let response = self.ask(transcript::PATH, &content_type, form.into()).await?;
        let is_answer =
            response.status().is_success() && !headers::is_event_stream(response.headers());
        let body = is_answer.then(|| response.into_body())?;
        let words = transcript::words(&client::read_all(body, MAX_TRANSCRIPT_BYTES).await.ok()?);
        let mut guard = Guard::new(Channel::Content, Prompt::default());
        guard.push(&words);
        (guard.position() > 0).then(|| guard.has_looped())
    }

    async fn ask(&self, path: &str, content_type: &str, body: Bytes) -> Option<Response<Received>> {
        let request = Request::post(path).header(CONTENT_TYPE, content_type);
        let mut request = request.body(body::full(body)).ok()?;
        if let Some(key) = &self.backend.config.probe_key {
            headers::set_key(request.headers_mut(), key.expose());
        }
        self.audit.metrics.probes.count([self.backend.name()]);
        self.backend.forward(request).await.ok()
    }
}
