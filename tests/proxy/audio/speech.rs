//! `/v1/audio/speech`.

use std::io::Read;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::json;

use super::studio::*;
use crate::support::Reply;

fn file(seconds: usize) -> Answer {
    Answer::whole("audio/wav", wav(seconds))
}

fn endless_pcm() -> Answer {
    Answer::pcm(0).then(Then::Repeats(samples(1).into()))
}

/// As vllm-omni writes it.
fn delta(audio: &[u8]) -> String {
    let event = json!({"type": "speech.audio.delta", "audio": BASE64_STANDARD.encode(audio)});
    format!("event: speech.audio.delta\ndata: {event}\n\n")
}

fn wav_events(seconds: usize) -> Answer {
    let deltas = [vec![delta(&wav_header(u32::MAX))], vec![delta(&samples(1)); seconds]];
    Answer::stream(EVENTS, deltas.concat())
}

#[track_caller]
fn assert_ended_in_time(reply: &Reply, audio_bytes: usize) {
    assert_eq!((reply.status, reply.broke), (200, false));
    assert!((20..45).contains(&(audio_bytes / BYTES_A_SECOND)), "{audio_bytes}");
    assert_eq!(audio_bytes % 2, 0);
}

#[test]
fn healthy_speech_is_relayed_byte_for_byte() {
    let (a, b, proxy) = pair(SPEECH, file(5), file(1), "");
    let mut left_open = wav_events(5);
    left_open.pieces.push(": ping\r\n\r\ndata: {\"type\": \"speech.audio.done\"}".into());
    let in_crumbs = Answer::stream(EVENTS, left_open.bytes().chunks(999).map(Vec::from));
    for answer in [file(5), file(0), Answer::pcm(5), Answer::pcm(0), left_open, in_crumbs] {
        a.now_answers(answer.clone());
        let reply = speak(&proxy, json!({}));
        assert!(reply.body == answer.bytes() && !reply.broke);
        for (name, value) in &answer.headers {
            assert_eq!(reply.header(name), Some(&**value));
        }
    }
    proxy.expect("first_attempts_total", &["backend=a", "outcome=ok"], 6);
    assert_eq!((b.heard().len(), proxy.metric("speech_skipped_total", &[])), (0, 0));
}

#[test]
fn streamed_speech_goes_out_as_it_comes_and_stops_when_the_client_leaves() {
    let (a, _b, proxy) = pair(SPEECH, Answer::pcm(1).then(Then::Hangs), file(1), "");
    let response = open(&proxy, SPEECH, "application/json", br#"{"input": "Hello."}"#);
    response.into_body().into_reader().read_exact(&mut vec![0; BYTES_A_SECOND]).unwrap();
    a.falls_silent();
    proxy.expect("answers_total", &["outcome=abandoned"], 1);
}

#[test]
fn a_file_that_is_too_long_is_redone_under_the_fallbacks_name_for_the_model() {
    let (a, b) = (Studio::start(SPEECH, file(120)), Studio::start(SPEECH, file(5)));
    let proxy = proxy_with(&[(&a, ""), (&b, "role = 'fallback'\nmodel = 'old'")], NO_ADMISSION);
    let reply = speak(&proxy, json!({}));
    assert!(reply.body == wav(5));
    assert_eq!(reply.header("x-plumbline-rescued"), Some("loop"));
    let sent: serde_json::Value = serde_json::from_slice(&b.heard()[0]).unwrap();
    assert_eq!(sent, json!({"model": "old", "input": SENTENCE, "voice": "alloy"}));
    proxy.expect("loops_total", &["backend=a", "kind=overrun", "level=certain"], 1);
    proxy.expect("first_attempts_total", &["backend=a", "outcome=loop"], 1);
    proxy.expect("answers_total", &["outcome=rescued"], 1);

    b.now_answers(Answer::pcm(5));
    assert!(speak(&proxy, json!({})).body == samples(5));
}

#[test]
fn a_file_that_nobody_does_better_is_cut_and_stays_a_file() {
    for settings in ["", "guard.on_loop = 'stop'", "guard.retry_burst = 0"] {
        let (_a, b, proxy) = pair(SPEECH, file(120), file(120), settings);
        let reply = speak(&proxy, json!({}));
        assert_ended_in_time(&reply, reply.body.len() - 44);
        assert_eq!(reply.body[..44], wav_header(reply.body.len() as u32 - 44));
        assert_eq!(b.heard().len(), usize::from(settings.is_empty()));
        proxy.expect("answers_total", &["outcome=ended"], 1);
    }
}

#[test]
fn a_stream_without_end_is_ended() {
    let (a, b, proxy) = pair(SPEECH, endless_pcm(), file(5), "");
    let reply = speak(&proxy, json!({}));
    assert_ended_in_time(&reply, reply.body.len());

    a.now_answers(wav_events(0).then(Then::Repeats(delta(&samples(1)).into())));
    let reply = speak(&proxy, json!({"stream_format": "sse"}));
    let mut events = events(&reply);
    let done = json!({"type": "speech.audio.done", "stop_reason": "plumbline:loop"});
    assert_eq!(events.pop(), Some(done));
    let audio = events.iter().map(|event| BASE64_STANDARD.decode(event["audio"].as_str().unwrap()));
    assert_ended_in_time(&reply, audio.map(|audio| audio.unwrap().len()).sum::<usize>() - 44);

    a.falls_silent();
    assert!(b.heard().is_empty());
    proxy.expect("answers_total", &["outcome=ended"], 2);
    proxy.expect("first_attempts_total", &["backend=a", "outcome=loop"], 2);
}

#[test]
fn samples_of_an_unstated_rate_are_taken_to_be_the_densest() {
    let bare = |seconds| Answer::stream("audio/pcm", vec![samples(1); seconds]);
    let (a, _b, proxy) = pair(SPEECH, bare(100), file(5), "");
    assert_eq!(speak(&proxy, json!({})).body.len(), 100 * BYTES_A_SECOND);
    a.now_answers(bare(300));
    let reply = speak(&proxy, json!({}));
    assert_ended_in_time(&reply, reply.body.len() / 4);
}

#[test]
fn a_request_can_explain_long_speech() {
    let (_a, _b, proxy) = pair(SPEECH, Answer::pcm(60), file(1), "");
    for changes in [
        json!({"speed": 0.25}),
        json!({"speed": "0.5"}),
        json!({"instructions": "Speak slowly."}),
        json!({"input": "Breathe in. <break time=\"50s\"/> Breathe out."}),
        json!({"input": "888888888888 777777777777"}),
        json!({"input": "灰衣男子坐在桌前，身体前倾，桌上堆满杂物。"}),
        json!({"input": "La", "instructions": "A folk song."}),
        json!({"input": "Rain", "duration_seconds": 60}),
        json!({"input": "Rain", "extra_params": {"duration": 60}}),
    ] {
        assert_eq!(speak(&proxy, changes.clone()).body.len(), 60 * BYTES_A_SECOND, "{changes}");
    }
    proxy.expect("speech_skipped_total", &["reason=request"], 3);
    assert_eq!(proxy.metric("loops_total", &[]), 0);
}

#[test]
fn audio_that_cannot_be_measured_is_counted_and_left_alone() {
    let webm = [b"\x1a\x45\xdf\xa3".to_vec(), samples(200)];
    let (a, _b, proxy) = pair(SPEECH, file(1), file(1), "");
    for answer in [
        Answer::whole("audio/webm", webm.concat()),
        Answer::stream("audio/webm", webm),
        Answer::stream(EVENTS, ["data: {\"audio\": \"?\"}\n\ndata: ", "{}\n\n"]),
    ] {
        a.now_answers(answer.clone());
        assert!(speak(&proxy, json!({})).body == answer.bytes());
    }
    proxy.expect("speech_skipped_total", &["reason=format"], 3);
}

#[test]
fn observing_counts_an_overrun_and_changes_nothing() {
    for (settings, loops) in
        [("mode = 'observe'", 2), ("guard.on_loop = 'observe'", 2), ("guard.on_loop = 'off'", 0)]
    {
        let (a, _b, proxy) = pair(SPEECH, file(60), file(5), settings);
        assert!(speak(&proxy, json!({})).body == wav(60));
        a.now_answers(wav_events(60));
        assert!(speak(&proxy, json!({})).body == wav_events(60).bytes());
        proxy.expect("answers_total", &["outcome=complete"], 2);
        proxy.expect("loops_total", &["kind=overrun", "level=certain"], loops);
    }
}

#[test]
fn a_failure_is_redone_before_the_first_sound_and_shown_after_it() {
    let (mut a, _b, proxy) = pair(SPEECH, file(1), file(5), "");
    let error = "event: speech.audio.error\ndata: {\"error\": {\"code\": 500}}\n\n";
    let half_a_file = Answer { pieces: vec![wav(1).into()], ..file(5) };
    for answer in [
        file(1).status(503),
        half_a_file.then(Then::Breaks),
        Answer::pcm(0).then(Then::Breaks),
        Answer::stream(EVENTS, [error]),
    ] {
        a.now_answers(answer);
        assert!(speak(&proxy, json!({})).body == wav(5));
    }
    a.now_answers(Answer::pcm(1).then(Then::Breaks));
    assert!(speak(&proxy, json!({})).broke);
    a.now_answers(Answer::stream(EVENTS, [delta(&wav(1)), error.into()]));
    assert!(speak(&proxy, json!({})).text().ends_with(error));
    proxy.expect("answers_total", &["outcome=failed"], 2);

    a.now_answers(file(1).status(400));
    assert_eq!(speak(&proxy, json!({})).status, 400);
    a.stop();
    assert!(speak(&proxy, json!({})).body == wav(5));
}

#[test]
fn a_silent_stream_is_redone_after_the_operators_timeout() {
    let (a, _b, proxy) =
        pair(SPEECH, Answer::pcm(0).then(Then::Hangs), file(5), "guard.first_token_timeout = '3s'");
    assert_eq!(speak(&proxy, json!({})).header("x-plumbline-rescued"), Some("stall"));
    a.falls_silent();
}
