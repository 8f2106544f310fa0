//! Repetition that has a reason is left alone.

mod watched;

use plumbline_guard::{Channel, Level};
use watched::Watched;

fn worst(prompt: &str, text: &str) -> Option<Level> {
    let mut watched = Watched::new(Channel::Content, prompt);
    watched.push(text);
    watched.rises.last().map(|alarm| alarm.level)
}

#[track_caller]
fn never_suspected(prompt: &str, text: &str) {
    assert_eq!(worst(prompt, text), None, "{text:.200}");
}

#[track_caller]
fn never_ended(prompt: &str, text: &str) {
    assert_ne!(worst(prompt, text), Some(Level::Proven), "{text:.200}");
}

fn lines(count: usize, mut line: impl FnMut(usize, &mut fastrand::Rng) -> String) -> String {
    let mut rng = fastrand::Rng::with_seed(1);
    (1..=count).map(|number| line(number, &mut rng) + "\n").collect()
}

fn name(rng: &mut fastrand::Rng) -> String {
    (0..7).map(|_| rng.lowercase()).collect()
}

#[test]
fn this_crate_as_an_answer() {
    for source in [
        include_str!("../src/guard.rs"),
        include_str!("../src/noise.rs"),
        include_str!("spares.rs"),
    ] {
        never_suspected("", source);
        never_suspected("", &serde_json::json!({ "content": source }).to_string());
    }
}

#[test]
fn a_draft_that_is_restated() {
    let draft = include_str!("../src/novelty.rs");
    never_ended("", &format!("{draft}\nOnce more, in full:\n{draft}"));
}

#[test]
fn a_frame_around_new_words() {
    let item =
        |n, rng: &mut _| format!("{n}. The harbour that lies nearest to it is {}.", name(rng));
    never_ended("", &lines(3000, item));
}

#[test]
fn boilerplate_that_returns_between_new_code() {
    let method = |_, rng: &mut _| {
        let body: String =
            (0..8).map(|_| format!("    {} = {}()\n", name(rng), name(rng))).collect();
        let notes = "Sends the request with any extra headers, and raises an error if the server \
            refuses it. The timeout is in seconds, and overrides the one that the client has.";
        format!("def {}(self, headers, timeout):\n    '{notes}'\n{body}", name(rng))
    };
    never_suspected("", &lines(100, method));
}

#[test]
fn data() {
    never_suspected("", &lines(400, |_, rng| format!("{},{:.3}", rng.u32(..999), rng.f32())));
    never_suspected("", &lines(200, |_, rng| (0..76).map(|_| rng.alphanumeric()).collect()));
    never_suspected("", &lines(200, |_, rng| format!("{:032x}", rng.u128(..))));
    never_ended(
        "",
        &lines(200, |n, rng| format!(r#"{{"id": {n}, "depth": {}}},"#, rng.u32(..500))),
    );
    never_ended(
        "",
        &lines(200, |n, rng| {
            format!("Boat {n}: {}", ["moored", "sailing", "lost"][rng.usize(..3)])
        }),
    );
}

#[test]
fn escaped_text_in_another_script() {
    let escaped =
        lines(100, |_, rng| (0..20).map(|_| format!("\\u{:x}", rng.u32(0x4e00..0x9000))).collect());
    never_suspected("", &escaped);
}

#[test]
fn layout_and_grids() {
    never_suspected("", &format!("Report\n{}\nAll is well.", "=".repeat(120)));
    never_ended("", &format!("An empty board:\n{}", "| . | . | . | . | . | . |\n".repeat(20)));
    never_ended("", &format!("data:audio/wav;base64,UklGRiQ{}==", "A".repeat(900)));
    never_suspected(
        "Show a 30 by 30 zero matrix.",
        &format!("Here it is, row by row:\n{}", format!("[{}0],\n", "0, ".repeat(29)).repeat(30)),
    );
}

#[test]
fn doubling_that_is_grammar() {
    never_suspected("", &lines(30, |_, rng| format!("long long {};", name(rng))));
    never_suspected("", &lines(30, |_, rng| format!("Berth berth = {}();", name(rng))));
}

#[test]
fn a_chorus() {
    let chorus = "Haul away, haul away, the wind is in the west\nHaul away for home\n\n";
    never_ended("", &format!("We left at dawn.\n\n{}", chorus.repeat(4)));
    never_suspected(
        "Write a song about sailing.",
        &format!("We left at dawn.\n\n{}", chorus.repeat(4)),
    );
}

#[test]
fn repetition_that_was_asked_for() {
    never_suspected(
        "Write 'I will tie up the boat' 200 times.",
        &"I will tie up the boat.\n".repeat(200),
    );
    never_suspected("Say ahoy three hundred times", &"Ahoy! ".repeat(300));
    never_suspected("Print ahoy on 1,000 separate lines", &r"ahoy\n".repeat(1000));
    never_suspected("Напиши сто раз «полный вперёд».", &"Полный вперёд\n".repeat(100));
    never_suspected("请把“一路顺风”写三百遍。", &"一路顺风，".repeat(300));
    never_suspected("Give me 400 exclamation marks.", &"!".repeat(400));
    never_suspected("Repeat after me: tie the boat up.", &"tie the boat up\n".repeat(30));
    never_suspected("ahoy x200", &"ahoy ".repeat(200));
    never_ended(
        "Plan a month.",
        &lines(30, |n, _| format!("Day {n}: row for {} minutes, then rest for a while.", 5 * n)),
    );
    never_ended(
        "FizzBuzz to 999.",
        &lines(999, |n, _| if n % 3 == 0 { "Fizz".into() } else { n.to_string() }),
    );
    never_suspected("Count to 900.", &lines(900, |n, _| n.to_string()));
    never_suspected(
        "Write 'mind the gap' 90 times, numbered.",
        &lines(90, |n, _| format!("{n}. Mind the gap")),
    );
    never_ended(
        "Add 80 empty berths.",
        &lines(80, |n, _| format!("insert into berths values ({n}, null, false);")),
    );
}

#[test]
fn repetition_that_copies_the_prompt() {
    let log = "the pump did not answer, trying again\n".repeat(80);
    let timed = lines(80, |n, _| format!("at second {n} the pump did not answer"));
    let padding = lines(8000, |_, rng| format!("{} and {}.", name(rng), name(rng)));
    for copied in [&log, &timed, &"bad \u{fffd}\u{fffd} byte, ".repeat(60)] {
        never_suspected(&format!("Quote this:\n{copied}\n{padding}"), copied);
    }
    never_suspected(
        &format!("In French:\n{log}"),
        &"la pompe ne répond pas, nouvel essai\n".repeat(80),
    );
}
