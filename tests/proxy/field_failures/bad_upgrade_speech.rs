//! After an upgrade, transcripts are `.ating.ating…`, and a sentence becomes five minutes of noise.

use serde_json::json;

use crate::audio::studio::*;
use crate::support::{Proxy, Reply, wait_until};

const CANARY: &str = "role = 'canary'";

fn babble() -> String {
    format!("iding.....\u{fffd}.\n\n\n\n.....le\n\n\n.com{}", ".ating".repeat(300))
}

/// Each route, with what the new version answers and what the old one did.
fn versions() -> [(&'static str, Answer, Answer); 2] {
    [
        (SPEECH, Answer::pcm(300), Answer::pcm(5)),
        (TRANSCRIPTIONS, Answer::transcript(&babble()), Answer::transcript(SENTENCE)),
    ]
}

fn ask(proxy: &Proxy, route: &str) -> Reply {
    if route == SPEECH { speak(proxy, json!({})) } else { transcribe(proxy, false) }
}

fn is_rolled_back_after_asking(proxy: &Proxy, route: &str) -> bool {
    assert_eq!(ask(proxy, route).status, 200);
    proxy.admin("/status").json()["rollout"]["state"] == "rolled_back"
}

#[test]
fn the_new_version_is_refused_before_any_user_reaches_it() {
    for (route, garbage, healthy) in versions() {
        let (new, old) = (Studio::start(route, garbage), Studio::start(route, healthy.clone()));
        let proxy = proxy_with(&[(&new, ""), (&old, FALLBACK)], "");
        assert_eq!(proxy.states(), ["ejected", "healthy"]);
        assert_eq!(proxy.admin("/readyz").status, 503);
        assert!(ask(&proxy, route).body == healthy.bytes());
        assert!(new.heard().is_empty());
        proxy.expect("exams_total", &["backend=b", "grade=plausible"], 1);
    }
}

#[test]
fn its_canary_is_rolled_back_without_a_user() {
    for (route, garbage, healthy) in versions() {
        let (old, new) = (Studio::start(route, healthy), Studio::start(route, garbage));
        let proxy = proxy_with(&[(&old, ""), (&new, CANARY)], "rollout.steps = [0.5]");
        wait_until("it is rolled back", || is_rolled_back_after_asking(&proxy, route));
        assert!(new.heard().is_empty());
    }
}

#[test]
fn a_version_that_goes_bad_later_has_its_canary_rolled_back() {
    for (route, garbage, healthy) in versions() {
        let (old, new) = (Studio::start(route, healthy), Studio::start(route, garbage));
        let settings = [NO_ADMISSION, "rollout.steps = [0.5]"].concat();
        let proxy = proxy_with(&[(&old, ""), (&new, CANARY)], &settings);
        wait_until("it is rolled back", || is_rolled_back_after_asking(&proxy, route));
    }
}

#[test]
fn speech_that_never_ends_is_redone_or_ended() {
    let file = |seconds| Answer::whole("audio/wav", wav(seconds));
    let (new, _old, proxy) = pair(SPEECH, file(300), file(5), "");
    assert!(speak(&proxy, json!({})).body == wav(5));

    new.now_answers(Answer::pcm(300));
    let reply = speak(&proxy, json!({}));
    assert!(!reply.broke && reply.body.len() < 45 * BYTES_A_SECOND);
    proxy.expect("first_attempts_total", &["backend=a", "outcome=loop"], 2);
}

#[test]
fn a_babbling_transcript_is_redone() {
    let (new, old, proxy) =
        pair(TRANSCRIPTIONS, Answer::transcript(&babble()), Answer::transcript(SENTENCE), "");
    assert_eq!(transcribe(&proxy, false).json()["text"], SENTENCE);

    new.now_answers(vllm_stream("new", &[&babble()]));
    old.now_answers(vllm_stream("old", &[SENTENCE]));
    let text = streamed_text(&transcribe(&proxy, true));
    assert!(text.ends_with(SENTENCE) && text.matches("ating").count() <= 2, "{text}");
}
