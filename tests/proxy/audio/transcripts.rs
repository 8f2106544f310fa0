//! `/v1/audio/transcriptions` and `/v1/audio/translations`.

use std::io::Read;

use serde_json::json;

use super::studio::*;
use crate::support::Proxy;

const START: &str = "The keeper climbed the tower every evening,";
const HEARD: &str = "The keeper climbed the tower every evening, and ships passed below.";
const LINE: &str = " I don't think the train has left.";

fn looping() -> String {
    [START, &LINE.repeat(40)].concat()
}

/// A transcript of these lines in each format that isn't streamed.
fn formats(lines: &[&str]) -> [Answer; 5] {
    let cue = |(number, line): (usize, &&str)| {
        let (minutes, seconds) = (number / 60, number % 60);
        let time = format!("00:{minutes:02}:{seconds:02}");
        format!("{}\n{time},000 --> {time},900\n{line}\n\n", number + 1)
    };
    let (text, srt) = (lines.concat(), lines.iter().enumerate().map(cue).collect::<String>());
    let segments: Vec<_> = lines.iter().map(|line| json!({"seek": 0, "text": line})).collect();
    [
        Answer::transcript(&text),
        Answer::whole("application/json", json!({"text": text, "segments": segments}).to_string()),
        Answer::stream("text/plain", [text]),
        Answer::whole("text/vtt", format!("WEBVTT\n\n{}", srt.replace("0,", "0."))),
        Answer::whole("text/plain", srt),
    ]
}

/// Without the comments that the proxy sends while a slow fallback keeps it waiting.
fn relayed(proxy: &Proxy) -> Vec<u8> {
    transcribe(proxy, true).text().replace(": plumbline is waiting for a backend\n\n", "").into()
}

fn shapes(id: &str, text: &str) -> [Answer; 2] {
    [vllm_stream(id, &[text]), openai_stream(text)]
}

#[test]
fn healthy_requests_and_transcripts_cross_byte_for_byte() {
    let (a, b, proxy) = pair(TRANSCRIPTIONS, Answer::transcript(""), Answer::transcript(""), "");
    // So many short cues would be a counting loop, if their numbers and times were read.
    let words = include_str!("../../../LICENSE").split_whitespace().take(300);
    let words: Vec<String> = words.map(|word| format!("{word} ")).collect();
    let lines: Vec<&str> = words.iter().map(String::as_str).collect();
    let mut left_open = openai_stream(HEARD).bytes();
    left_open.pop();
    let streams = [
        vllm_stream("a", &[HEARD, "", " Then he slept."]),
        Answer::stream(EVENTS, left_open.chunks(7).map(Vec::from)),
    ];
    for answer in formats(&lines).into_iter().chain(streams) {
        a.now_answers(answer.clone());
        let reply = transcribe(&proxy, false);
        assert_eq!(reply.text().as_bytes(), answer.bytes());
        assert_eq!(reply.header("content-type"), Some(&*answer.headers[0].1));
    }
    assert!(a.heard().iter().all(|body| *body == form("voice", false)) && b.heard().is_empty());
    proxy.expect("first_attempts_total", &["backend=a", "outcome=ok"], 7);
}

#[test]
fn a_loop_in_any_format_is_redone_with_only_the_models_name_changed() {
    for route in [TRANSCRIPTIONS, "/v1/audio/translations"] {
        let [a, b] = [(); 2].map(|()| Studio::start(route, Answer::transcript("")));
        let proxy = proxy_with(&[(&a, ""), (&b, "role = 'fallback'\nmodel = 'old'")], NO_ADMISSION);
        for (bad, good) in formats(&[LINE; 40]).into_iter().zip(formats(&[HEARD])) {
            a.now_answers(bad);
            b.now_answers(good.clone());
            let reply = post(&proxy, route, FORM, &form("voice", false));
            assert_eq!(reply.text().as_bytes(), good.bytes());
            assert_eq!(reply.header("x-plumbline-rescued"), Some("loop"));
        }
        assert!(b.heard().iter().all(|body| *body == form("old", false)));
        proxy.expect("failovers_total", &["from=a", "to=b", "cause=loop"], 5);
        proxy.expect("first_attempts_total", &["backend=a", "outcome=loop"], 5);
    }
}

#[test]
fn a_stream_that_loops_goes_on_from_the_fallback() {
    let (a, b, proxy) = pair(TRANSCRIPTIONS, Answer::transcript(""), Answer::transcript(""), "");
    let stuck = format!("{START}{}", format!(" {START}").repeat(30));
    for (bad, good) in shapes("first", &stuck).into_iter().zip(shapes("second", HEARD)) {
        a.now_answers(bad.then(Then::Hangs));
        b.now_answers(good.clone());
        let reply = transcribe(&proxy, true);
        assert_eq!(streamed_text(&reply), HEARD);
        assert!(!reply.text().contains("second"), "{}", reply.text());
        assert!(reply.body.ends_with(good.pieces.last().unwrap()), "{}", reply.text());
        a.falls_silent();
    }
    proxy.expect("answers_total", &["outcome=rescued"], 2);
}

#[test]
fn a_loop_in_a_later_window_is_caught_too() {
    let bad = vllm_stream("a", &[HEARD, &" Thank you.".repeat(60)]);
    let good = vllm_stream("b", &[&HEARD.replace("tower", "towers"), " Thank you. Good night."]);
    let (_a, _b, proxy) = pair(TRANSCRIPTIONS, bad, good, "");
    assert_eq!(streamed_text(&transcribe(&proxy, true)), format!("{HEARD} Thank you. Good night."));
}

#[test]
fn a_chorus_that_the_fallback_hears_too_goes_through() {
    let song = format!("{} And so to bed.", looping());
    let (a, mut b, proxy) =
        pair(TRANSCRIPTIONS, Answer::transcript(""), Answer::transcript(""), "");
    let answers = || shapes("a", &song).into_iter().chain([Answer::transcript(&song)]);
    for answer in answers() {
        a.now_answers(answer.clone());
        b.now_answers(answer.clone());
        assert_eq!(relayed(&proxy), answer.bytes());
    }
    assert_eq!(b.heard().len(), 3);
    proxy.expect("failed_rescues_total", &["reason=repeats"], 3);

    // Without a second hearing, nothing shows that it wasn't sung.
    b.stop();
    for answer in answers() {
        a.now_answers(answer.clone());
        assert_eq!(relayed(&proxy), answer.bytes());
    }
    proxy.expect("answers_total", &["outcome=complete"], 6);
}

#[test]
fn words_go_out_as_they_come_and_held_ones_after_max_hold() {
    let mut answer = vllm_stream("a", &["He waited. He waited."]).then(Then::Hangs);
    answer.pieces.pop();
    let (a, _b, proxy) =
        pair(TRANSCRIPTIONS, answer.clone(), answer.clone(), "guard.max_hold = '50ms'");
    let response = open(&proxy, TRANSCRIPTIONS, FORM, &form("voice", true));
    response.into_body().into_reader().read_exact(&mut answer.bytes()).unwrap();
    a.falls_silent();
}

#[test]
fn a_rule_can_end_loops_instead() {
    let rule =
        "[[rules]]\nname = 'r'\nwhen = 'route.startsWith(\"/v1/audio\")'\nguard.on_loop = 'stop'";
    let (a, b, proxy) = pair(TRANSCRIPTIONS, Answer::transcript(""), Answer::transcript(""), rule);
    for answer in formats(&[LINE; 40]) {
        a.now_answers(answer);
        let text = transcribe(&proxy, false).text();
        assert!((1..=2).contains(&text.matches("has left").count()), "{text}");
    }
    for answer in shapes("a", &looping()) {
        a.now_answers(answer);
        let reply = transcribe(&proxy, true);
        assert_eq!(streamed_text(&reply).matches("has left").count(), 1);
        assert_eq!(reply.text().matches("plumbline:loop").count(), 1);
    }
    assert!(b.heard().is_empty());
    proxy.expect("answers_total", &["outcome=ended"], 7);
}

#[test]
fn observing_or_an_empty_budget_changes_nothing() {
    for settings in ["mode = 'observe'", "guard.on_loop = 'observe'", "guard.retry_burst = 0"] {
        let (a, b, proxy) = pair(TRANSCRIPTIONS, openai_stream(""), openai_stream(HEARD), settings);
        for answer in [Answer::transcript(&looping()), vllm_stream("a", &[&looping()])] {
            a.now_answers(answer.clone());
            assert_eq!(relayed(&proxy), answer.bytes());
        }
        proxy.expect("loops_total", &["backend=a", "level=certain"], 2);
        assert!(b.heard().is_empty());
    }
}

#[test]
fn a_stream_that_breaks_is_finished_elsewhere_or_ends_in_an_error() {
    let good = vllm_stream("b", &[HEARD]);
    let (a, mut b, proxy) = pair(TRANSCRIPTIONS, good.clone(), good, "");
    let mut half = vllm_stream("a", &[START]);
    half.pieces.truncate(half.pieces.len() - 2);
    let mut failing = half.clone();
    failing.pieces.push("data: {\"error\": {\"message\": \"boom\", \"code\": 500}}\n\n".into());
    let broken = [half.clone(), half.then(Then::Breaks), failing];
    for answer in broken.clone() {
        a.now_answers(answer);
        assert_eq!(streamed_text(&transcribe(&proxy, true)), HEARD);
    }
    b.stop();
    for answer in broken {
        a.now_answers(answer);
        let reply = transcribe(&proxy, true);
        assert_eq!(streamed_text(&reply), START);
        assert_eq!(events(&reply).iter().filter(|event| event["error"].is_object()).count(), 1);
    }
    proxy.expect("answers_total", &["outcome=failed"], 3);
}

#[test]
fn the_backend_judges_a_form_that_cannot_be_read() {
    let refusal = Answer::whole("application/json", "{}").status(400);
    let (a, _b, proxy) = pair(TRANSCRIPTIONS, refusal, Answer::transcript(HEARD), "");
    let cut = &form("voice", false)[..500];
    assert_eq!(post(&proxy, TRANSCRIPTIONS, FORM, cut).status, 400);
    assert_eq!(a.heard(), [cut]);
}
