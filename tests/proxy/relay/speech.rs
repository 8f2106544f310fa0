//! `/v1/audio/speech`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use plumbline_test_support::audio::*;
use plumbline_test_support::*;
use serde_json::json;

fn endless_pcm() -> Canned {
    pcm_stream(0).then(Then::Repeats(samples(1).into()))
}

fn wav_events(seconds: usize) -> Canned {
    let mut events = unfinished_wav_events(seconds);
    events.pieces.push("data: {\"type\": \"speech.audio.done\"}\n\n".into());
    events
}

fn unfinished_wav_events(seconds: usize) -> Canned {
    let deltas =
        [vec![speech_delta(&wav_header(u32::MAX))], vec![speech_delta(&samples(1)); seconds]];
    Canned::stream(EVENT_STREAM, deltas.concat())
}

#[track_caller]
fn assert_ended_in_time(reply: &Reply, audio_bytes: usize) {
    assert_eq!((reply.status, reply.broke), (200, false));
    assert!((20..45).contains(&(audio_bytes / BYTES_A_SECOND)), "{audio_bytes}");
    assert_eq!(audio_bytes % 2, 0);
}

#[test]
fn healthy_speech_is_relayed_byte_for_byte() {
    let (a, b, proxy) = audio_pair(SPEECH, wav_file(5), wav_file(1), "");
    let mut left_open = unfinished_wav_events(5);
    left_open.pieces.push(": ping\r\n\r\ndata: {\"type\": \"speech.audio.done\"}".into());
    let in_crumbs = Canned::stream(EVENT_STREAM, left_open.bytes().chunks(999).map(Vec::from));
    for answer in [wav_file(5), wav_file(0), pcm_stream(5), wav_events(5), left_open, in_crumbs] {
        a.set_response(answer.clone());
        let reply = proxy.speak(json!({}));
        assert!(reply.body == answer.bytes() && !reply.broke);
        for (name, value) in &answer.headers {
            assert_eq!(reply.header(name), Some(&**value));
        }
    }
    proxy.expect_metric("first_attempts_total", &["backend=a", "outcome=ok"], 6);
    assert_eq!((b.uploads().len(), proxy.metric("speech_skipped_total", &[])), (0, 0));
}

#[test]
fn no_audio_is_an_answer_only_to_a_text_with_nothing_to_say() {
    let (_a, _b, proxy) = audio_pair(SPEECH, pcm_stream(0), wav_file(1), "");
    assert!(proxy.speak(json!({"input": "..."})).body.is_empty());
    let reply = proxy.speak(json!({}));
    assert!(reply.body == wav(1));
    assert_eq!(reply.header("x-plumbline-rescued"), Some("cut"));
}

#[test]
fn streamed_speech_goes_out_as_it_comes_and_stops_when_the_client_leaves() {
    let (a, _b, proxy) = audio_pair(SPEECH, pcm_stream(1).then(Then::Hangs), wav_file(1), "");
    let mut response = proxy.open_audio(SPEECH, JSON, br#"{"input": "Hello."}"#);
    response.read_until("a second of audio", |reply| reply.body.len() >= BYTES_A_SECOND);
    drop(response);
    a.wait_until_idle();
    proxy.expect_metric("answers_total", &["outcome=abandoned"], 1);
}

#[test]
fn a_file_that_is_too_long_is_redone_under_the_fallbacks_name_for_the_model() {
    let (a, b) =
        (AudioBackend::start(SPEECH, wav_file(120)), AudioBackend::start(SPEECH, wav_file(5)));
    let proxy =
        Proxy::with_entries(&[(&a, ""), (&b, "role = 'fallback'\nmodel = 'old'")], NO_ADMISSION);
    let reply = proxy.speak(json!({}));
    assert!(reply.body == wav(5));
    assert_eq!(reply.header("x-plumbline-rescued"), Some("loop"));
    let sent: serde_json::Value = serde_json::from_slice(&b.uploads()[0]).unwrap();
    assert_eq!(sent, json!({"model": "old", "input": SENTENCE, "voice": "alloy"}));
    proxy.expect_metric("loops_total", &["backend=a", "kind=overrun", "level=certain"], 1);
    proxy.expect_metric("first_attempts_total", &["backend=a", "outcome=loop"], 1);
    proxy.expect_metric("answers_total", &["outcome=rescued"], 1);

    b.set_response(pcm_stream(5));
    assert!(proxy.speak(json!({})).body == samples(5));
}

#[test]
fn a_file_that_nobody_does_better_is_cut_and_stays_a_file() {
    for settings in ["", "guard.on_loop = 'stop'", "guard.retry_burst = 0"] {
        let (_a, b, proxy) = audio_pair(SPEECH, wav_file(120), wav_file(120), settings);
        let reply = proxy.speak(json!({}));
        assert_ended_in_time(&reply, reply.body.len() - 44);
        assert_eq!(reply.body[..44], wav_header(reply.body.len() as u32 - 44));
        assert_eq!(b.uploads().len(), usize::from(settings.is_empty()));
        proxy.expect_metric("answers_total", &["outcome=ended"], 1);
    }
}

#[test]
fn a_stream_without_end_is_ended() {
    let (a, b, proxy) = audio_pair(SPEECH, endless_pcm(), wav_file(5), "");
    let reply = proxy.speak(json!({}));
    assert_ended_in_time(&reply, reply.body.len());

    a.set_response(unfinished_wav_events(0).then(Then::Repeats(speech_delta(&samples(1)).into())));
    let reply = proxy.speak(json!({"stream_format": "sse"}));
    let mut events = reply.events();
    let done = json!({"type": "speech.audio.done", "stop_reason": "plumbline:loop"});
    assert_eq!(events.pop(), Some(done));
    let audio = events.iter().map(|event| BASE64_STANDARD.decode(event["audio"].as_str().unwrap()));
    assert_ended_in_time(&reply, audio.map(|audio| audio.unwrap().len()).sum::<usize>() - 44);

    a.wait_until_idle();
    assert!(b.uploads().is_empty());
    proxy.expect_metric("answers_total", &["outcome=ended"], 2);
    proxy.expect_metric("first_attempts_total", &["backend=a", "outcome=loop"], 2);
}

#[test]
fn samples_of_an_unstated_rate_are_taken_to_be_the_densest() {
    let bare = |seconds| Canned::stream("audio/pcm", vec![samples(1); seconds]);
    let (a, _b, proxy) = audio_pair(SPEECH, bare(100), wav_file(5), "");
    assert_eq!(proxy.speak(json!({})).body.len(), 100 * BYTES_A_SECOND);
    a.set_response(bare(300));
    let reply = proxy.speak(json!({}));
    assert_ended_in_time(&reply, reply.body.len() / 4);
}

#[test]
fn a_request_can_explain_long_speech() {
    let (_a, _b, proxy) = audio_pair(SPEECH, pcm_stream(60), wav_file(1), "");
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
        assert_eq!(proxy.speak(changes.clone()).body.len(), 60 * BYTES_A_SECOND, "{changes}");
    }
    proxy.expect_metric("speech_skipped_total", &["reason=request"], 3);
    assert_eq!(proxy.metric("loops_total", &[]), 0);
}

#[test]
fn audio_that_cannot_be_measured_is_counted_and_left_alone() {
    let webm = [b"\x1a\x45\xdf\xa3".to_vec(), samples(200)];
    let (a, _b, proxy) = audio_pair(SPEECH, wav_file(1), wav_file(1), "");
    for answer in [
        Canned::whole("audio/webm", webm.concat()),
        Canned::stream("audio/webm", webm),
        Canned::stream(EVENT_STREAM, ["data: {\"audio\": \"?\"}\n\ndata: ", "{}\n\n"]),
    ] {
        a.set_response(answer.clone());
        assert!(proxy.speak(json!({})).body == answer.bytes());
    }
    proxy.expect_metric("speech_skipped_total", &["reason=format"], 3);
}

#[test]
fn observing_counts_an_overrun_and_changes_nothing() {
    for (settings, loops) in
        [("mode = 'observe'", 2), ("guard.on_loop = 'observe'", 2), ("guard.on_loop = 'off'", 0)]
    {
        let (a, _b, proxy) = audio_pair(SPEECH, wav_file(60), wav_file(5), settings);
        assert!(proxy.speak(json!({})).body == wav(60));
        a.set_response(wav_events(60));
        assert!(proxy.speak(json!({})).body == wav_events(60).bytes());
        proxy.expect_metric("answers_total", &["outcome=complete"], 2);
        proxy.expect_metric("loops_total", &["kind=overrun", "level=certain"], loops);
    }
}

#[test]
fn a_failure_is_redone_before_the_first_sound_and_shown_after_it() {
    let (a, _b, proxy) = audio_pair(SPEECH, wav_file(1), wav_file(5), "");
    let error = "event: speech.audio.error\ndata: {\"error\": {\"code\": 500}}\n\n";
    let half_a_file = Canned { pieces: vec![wav(1).into()], ..wav_file(5) };
    for answer in [
        wav_file(1).status(503),
        half_a_file.then(Then::Breaks),
        pcm_stream(0).then(Then::Breaks),
        Canned::stream(EVENT_STREAM, [error]),
        Canned::stream(EVENT_STREAM, [": ping\n\n", error]),
    ] {
        a.set_response(answer);
        assert!(proxy.speak(json!({})).body == wav(5));
    }
    a.set_response(pcm_stream(1).then(Then::Breaks));
    assert!(proxy.speak(json!({})).broke);
    a.set_response(Canned::stream(EVENT_STREAM, [speech_delta(&wav(1)), error.into()]));
    assert!(proxy.speak(json!({})).text().ends_with(error));
    proxy.expect_metric("answers_total", &["outcome=failed"], 2);

    a.set_response(wav_file(1).status(400));
    assert_eq!(proxy.speak(json!({})).status, 400);
    a.crash();
    assert!(proxy.speak(json!({})).body == wav(5));
}

#[test]
fn a_silent_stream_is_redone_after_the_operators_timeout() {
    let (a, _b, proxy) = audio_pair(
        SPEECH,
        pcm_stream(0).then(Then::Hangs),
        wav_file(5),
        "guard.first_token_timeout = '1s'",
    );
    // The timeout binds the fallback too.
    let reply = wait_for("the fallback answers in time", || {
        Some(proxy.speak(json!({}))).filter(|reply| reply.status != 504)
    });
    assert_eq!(reply.header("x-plumbline-rescued"), Some("stall"));
    a.wait_until_idle();
}
