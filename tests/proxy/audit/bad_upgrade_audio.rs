//! After an upgrade, transcripts are `.ating.ating…`, and a sentence becomes five minutes of noise.

use plumbline_test_support::audio::*;
use plumbline_test_support::*;
use serde_json::json;

fn babble() -> String {
    format!("iding.....\u{fffd}.\n\n\n\n.....le\n\n\n.com{}", ".ating".repeat(300))
}

/// Each route, with what the new version answers and what the old one did.
fn versions() -> [(&'static str, Canned, Canned); 2] {
    [
        (SPEECH, pcm_stream(300), pcm_stream(5)),
        (TRANSCRIPTIONS, transcript(&babble()), transcript(SENTENCE)),
    ]
}

fn ask(proxy: &Proxy, route: &str) -> Reply {
    if route == SPEECH { proxy.speak(json!({})) } else { proxy.transcribe(false) }
}

fn is_rolled_back_after_asking(proxy: &Proxy, route: &str) -> bool {
    assert_eq!(ask(proxy, route).status, 200);
    proxy.status()["rollout"]["state"] == "rolled_back"
}

#[test]
fn the_new_version_is_refused_before_any_user_reaches_it() {
    for (route, garbage, healthy) in versions() {
        let (new, old) =
            (AudioBackend::start(route, garbage), AudioBackend::start(route, healthy.clone()));
        let proxy = Proxy::with_entries(&[(&new, ""), (&old, FALLBACK)], "");
        assert_eq!(proxy.states(), ["ejected", "healthy"]);
        assert_eq!(proxy.admin("/readyz").status, 503);
        assert!(ask(&proxy, route).body == healthy.bytes());
        assert!(new.uploads().is_empty());
        proxy.expect_metric("exams_total", &["backend=b", "grade=plausible"], 1);
    }
}

#[test]
fn its_canary_is_rolled_back_without_a_user() {
    for (route, garbage, healthy) in versions() {
        let (old, new) = (AudioBackend::start(route, healthy), AudioBackend::start(route, garbage));
        let proxy = Proxy::with_entries(&[(&old, ""), (&new, CANARY)], "rollout.steps = [0.5]");
        wait_until("it is rolled back", || is_rolled_back_after_asking(&proxy, route));
        assert!(new.uploads().is_empty());
    }
}

#[test]
fn a_version_that_goes_bad_later_has_its_canary_rolled_back() {
    for (route, garbage, healthy) in versions() {
        let (old, new) = (AudioBackend::start(route, healthy), AudioBackend::start(route, garbage));
        let settings = [NO_ADMISSION, "rollout.steps = [0.5]"].concat();
        let proxy = Proxy::with_entries(&[(&old, ""), (&new, CANARY)], &settings);
        wait_until("it is rolled back", || is_rolled_back_after_asking(&proxy, route));
    }
}

#[test]
fn speech_that_never_ends_is_redone_or_ended() {
    let (new, _old, proxy) = audio_pair(SPEECH, wav_file(300), wav_file(5), "");
    assert!(proxy.speak(json!({})).body == wav(5));

    new.set_response(pcm_stream(300));
    let reply = proxy.speak(json!({}));
    assert!(!reply.broke && reply.body.len() < 45 * BYTES_A_SECOND);
    proxy.expect_metric("first_attempts_total", &["backend=a", "outcome=loop"], 2);
}

#[test]
fn a_babbling_transcript_is_redone() {
    let (new, old, proxy) =
        audio_pair(TRANSCRIPTIONS, transcript(&babble()), transcript(SENTENCE), "");
    assert_eq!(proxy.transcribe(false).json()["text"], SENTENCE);

    new.set_response(vllm_stream("new", &[&babble()]));
    old.set_response(vllm_stream("old", &[SENTENCE]));
    let text = proxy.transcribe(true).streamed_transcript();
    assert!(text.ends_with(SENTENCE) && text.matches("ating").count() <= 2, "{text}");
}
