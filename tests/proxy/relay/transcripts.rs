//! `/v1/audio/transcriptions` and `/v1/audio/translations`.

use plumbline_test_support::audio::*;
use plumbline_test_support::*;
use serde_json::json;

const START: &str = "The keeper climbed the tower every evening,";
const HEARD: &str = "The keeper climbed the tower every evening, and ships passed below.";
const LINE: &str = " I don't think the train has left.";

fn looping_transcript() -> String {
    [START, &LINE.repeat(40)].concat()
}

/// A transcript of these lines in each format that isn't streamed.
fn formats(lines: &[&str]) -> [Canned; 5] {
    let cue = |(number, line): (usize, &&str)| {
        let (minutes, seconds) = (number / 60, number % 60);
        let time = format!("00:{minutes:02}:{seconds:02}");
        format!("{}\n{time},000 --> {time},900\n{line}\n\n", number + 1)
    };
    let (text, srt) = (lines.concat(), lines.iter().enumerate().map(cue).collect::<String>());
    let segments: Vec<_> = lines.iter().map(|line| json!({"seek": 0, "text": line})).collect();
    [
        transcript(&text),
        Canned::whole(JSON, json!({"text": text, "segments": segments}).to_string()),
        Canned::stream("text/plain", [text]),
        Canned::whole("text/vtt", format!("WEBVTT\n\n{}", srt.replace("0,", "0."))),
        Canned::whole("text/plain", srt),
    ]
}

fn shapes(id: &str, text: &str) -> [Canned; 2] {
    [vllm_stream(id, &[text]), openai_stream(text)]
}

#[test]
fn healthy_requests_and_transcripts_cross_byte_for_byte() {
    let (a, b, proxy) = audio_pair(TRANSCRIPTIONS, transcript(""), transcript(""), "");
    // So many short cues would be a counting loop, if their numbers and times were read.
    let words = PROSE.split_whitespace().take(300);
    let words: Vec<String> = words.map(|word| format!("{word} ")).collect();
    let lines: Vec<&str> = words.iter().map(String::as_str).collect();
    let mut left_open = openai_stream(HEARD).bytes();
    left_open.pop();
    let streams = [
        vllm_stream("a", &[HEARD, "", " Then he slept."]),
        Canned::stream(EVENT_STREAM, left_open.chunks(7).map(Vec::from)),
    ];
    for answer in formats(&lines).into_iter().chain(streams) {
        a.set_response(answer.clone());
        let reply = proxy.transcribe(false);
        assert_eq!(reply.text().as_bytes(), answer.bytes());
        assert_eq!(reply.header("content-type"), Some(&*answer.headers[0].1));
    }
    assert!(a.uploads().iter().all(|body| *body == form("voice", false)) && b.uploads().is_empty());
    proxy.expect_metric("first_attempts_total", &["backend=a", "outcome=ok"], 7);
}

#[test]
fn a_loop_in_any_format_is_redone_with_only_the_models_name_changed() {
    for route in [TRANSCRIPTIONS, "/v1/audio/translations"] {
        let [a, b] = [(); 2].map(|()| AudioBackend::start(route, transcript("")));
        let proxy = Proxy::with_entries(
            &[(&a, ""), (&b, "role = 'fallback'\nmodel = 'old'")],
            NO_ADMISSION,
        );
        for (bad, good) in formats(&[LINE; 40]).into_iter().zip(formats(&[HEARD])) {
            a.set_response(bad);
            b.set_response(good.clone());
            let reply = proxy.open_audio(route, FORM, &form("voice", false)).finish();
            assert_eq!(reply.text().as_bytes(), good.bytes());
            assert_eq!(reply.header("x-plumbline-rescued"), Some("loop"));
        }
        assert!(b.uploads().iter().all(|body| *body == form("old", false)));
        proxy.expect_metric("failovers_total", &["from=a", "to=b", "cause=loop"], 5);
        proxy.expect_metric("first_attempts_total", &["backend=a", "outcome=loop"], 5);
    }
}

#[test]
fn a_stream_that_loops_goes_on_from_the_fallback() {
    let (a, b, proxy) = audio_pair(TRANSCRIPTIONS, transcript(""), transcript(""), "");
    let stuck = format!("{START}{}", format!(" {START}").repeat(30));
    for (bad, good) in shapes("first", &stuck).into_iter().zip(shapes("second", HEARD)) {
        a.set_response(bad.then(Then::Hangs));
        b.set_response(good.clone());
        let reply = proxy.transcribe(true);
        assert_eq!(reply.streamed_transcript(), HEARD);
        assert!(!reply.text().contains("second"), "{}", reply.text());
        let unmarked = reply.text().replace(r#","plumbline":{"rescued":"loop"}"#, "");
        assert!(
            unmarked != reply.text() && unmarked.as_bytes().ends_with(good.pieces.last().unwrap()),
            "{unmarked}"
        );
        a.wait_until_idle();
    }
    proxy.expect_metric("answers_total", &["outcome=rescued"], 2);
}

#[test]
fn a_loop_in_a_later_window_is_caught_too() {
    let bad = vllm_stream("a", &[HEARD, &" Thank you.".repeat(60)]);
    let good = vllm_stream("b", &[&HEARD.replace("tower", "towers"), " Thank you. Good night."]);
    let (_a, _b, proxy) = audio_pair(TRANSCRIPTIONS, bad, good, "");
    assert_eq!(
        proxy.transcribe(true).streamed_transcript(),
        format!("{HEARD} Thank you. Good night.")
    );
}

#[test]
fn a_chorus_that_the_fallback_hears_too_goes_through() {
    let song = format!("{} And so to bed.", looping_transcript());
    let (a, b, proxy) = audio_pair(TRANSCRIPTIONS, transcript(""), transcript(""), "");
    let answers = || shapes("a", &song).into_iter().chain([transcript(&song)]);
    for answer in answers() {
        a.set_response(answer.clone());
        b.set_response(answer.clone());
        assert_eq!(proxy.transcribe(true).without_keep_alives(), answer.bytes());
    }
    assert_eq!(b.uploads().len(), 3);
    proxy.expect_metric("failed_rescues_total", &["reason=repeats"], 3);

    // Without a second hearing, nothing shows that it wasn't sung.
    b.crash();
    for answer in answers() {
        a.set_response(answer.clone());
        assert_eq!(proxy.transcribe(true).without_keep_alives(), answer.bytes());
    }
    proxy.expect_metric("answers_total", &["outcome=complete"], 6);
}

#[test]
fn words_go_out_as_they_come_and_held_ones_after_max_hold() {
    let mut answer = vllm_stream("a", &["He waited. He waited."]).then(Then::Hangs);
    answer.pieces.pop();
    let (a, _b, proxy) =
        audio_pair(TRANSCRIPTIONS, answer.clone(), answer.clone(), "guard.max_hold = '50ms'");
    let mut response = proxy.open_audio(TRANSCRIPTIONS, FORM, &form("voice", true));
    response.read_until("all of it", |reply| reply.body.len() >= answer.bytes().len());
    drop(response);
    a.wait_until_idle();
}

#[test]
fn a_rule_can_end_loops_instead() {
    let rule =
        "[[rules]]\nname = 'r'\nwhen = 'route.startsWith(\"/v1/audio\")'\nguard.on_loop = 'stop'";
    let (a, b, proxy) = audio_pair(TRANSCRIPTIONS, transcript(""), transcript(""), rule);
    for answer in formats(&[LINE; 40]) {
        a.set_response(answer);
        let text = proxy.transcribe(false).text();
        assert!((1..=2).contains(&text.matches("has left").count()), "{text}");
    }
    for answer in shapes("a", &looping_transcript()) {
        a.set_response(answer);
        let reply = proxy.transcribe(true);
        assert_eq!(reply.streamed_transcript().matches("has left").count(), 1);
        assert_eq!(reply.text().matches("plumbline:loop").count(), 1);
    }
    assert!(b.uploads().is_empty());
    proxy.expect_metric("answers_total", &["outcome=ended"], 7);
}

#[test]
fn observing_or_an_empty_budget_changes_nothing() {
    for settings in ["mode = 'observe'", "guard.on_loop = 'observe'", "guard.retry_burst = 0"] {
        let (a, b, proxy) =
            audio_pair(TRANSCRIPTIONS, openai_stream(""), openai_stream(HEARD), settings);
        for answer in
            [transcript(&looping_transcript()), vllm_stream("a", &[&looping_transcript()])]
        {
            a.set_response(answer.clone());
            assert_eq!(proxy.transcribe(true).without_keep_alives(), answer.bytes());
        }
        proxy.expect_metric("loops_total", &["backend=a", "level=certain"], 2);
        assert!(b.uploads().is_empty());
    }
}

#[test]
fn a_stream_that_breaks_is_finished_elsewhere_or_ends_in_an_error() {
    let good = vllm_stream("b", &[HEARD]);
    let (a, b, proxy) = audio_pair(TRANSCRIPTIONS, good.clone(), good, "");
    let mut half = vllm_stream("a", &[START]);
    half.pieces.truncate(half.pieces.len() - 2);
    let mut failing = half.clone();
    failing.pieces.push("data: {\"error\": {\"message\": \"boom\", \"code\": 500}}\n\n".into());
    let broken = [half.clone(), half.then(Then::Breaks), failing];
    for answer in broken.clone() {
        a.set_response(answer);
        assert_eq!(proxy.transcribe(true).streamed_transcript(), HEARD);
    }
    b.crash();
    for answer in broken {
        a.set_response(answer);
        let reply = proxy.transcribe(true);
        assert_eq!(reply.streamed_transcript(), START);
        assert_eq!(reply.events().iter().filter(|event| event["error"].is_object()).count(), 1);
    }
    proxy.expect_metric("answers_total", &["outcome=failed"], 3);
}

#[test]
fn a_form_that_cannot_be_read_is_left_to_the_backend() {
    let refusal = Canned::whole(JSON, "{}").status(400);
    let (a, _b, proxy) = audio_pair(TRANSCRIPTIONS, refusal, transcript(HEARD), "");
    let cut = &form("voice", false)[..500];
    assert_eq!(proxy.open_audio(TRANSCRIPTIONS, FORM, cut).finish().status, 400);
    assert_eq!(a.uploads(), [cut]);
}

#[test]
fn plain_text_that_begins_with_a_brace_is_not_half_a_json_body() {
    let text = "{music} The keeper climbed the tower.\n";
    let plain = Canned::whole("text/plain", text);
    let (_a, b, proxy) = audio_pair(TRANSCRIPTIONS, plain.clone(), plain, "");
    let field =
        "--b0undary\r\nContent-Disposition: form-data; name=\"response_format\"\r\n\r\ntext\r\n";
    let body = [field.as_bytes(), &form("voice", false)].concat();
    let reply = proxy.open_audio(TRANSCRIPTIONS, FORM, &body).finish();
    assert_eq!((reply.status, &*reply.text(), b.uploads().len()), (200, text, 0));
}
