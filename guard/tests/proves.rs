//! What proves a loop, and what never does.

mod watched;

use plumbline_guard::{Channel, Level};
use watched::Watched;

const OPENING: &str = "Here is what the survey of the harbour found last spring. ";

fn watch(text: &str) -> Watched {
    let mut watched = Watched::new(Channel::Content, "");
    watched.push(OPENING);
    watched.push(text);
    watched
}

/// How many KiB of `text` prove it.
fn proof(text: &str) -> Option<usize> {
    let at = watch(text).reached(Level::Proven)?.at - OPENING.len();
    Some(text.chars().take(at).map(char::len_utf8).sum::<usize>() >> 10)
}

fn is_proven_at_limit(text: &str) -> bool {
    let mut guard = watch(text).guard;
    guard.reach_limit();
    guard.alarm().is_some_and(|alarm| alarm.level == Level::Proven)
}

fn recycled(count: usize) -> String {
    let mut rng = fastrand::Rng::with_seed(1);
    let sentences = [
        "Maybe the tide did the damage. ",
        "But the pier would have failed sooner. ",
        "So it must be the storm after all. ",
        "Let me think about that again. ",
    ];
    (0..count).map(|_| sentences[rng.usize(..4)]).collect()
}

fn series(count: usize) -> String {
    (1..count).map(|n| format!("Berth {n} is free for the whole season.\n")).collect()
}

#[test]
fn each_kind_has_its_length() {
    for flood in ["!", "\u{fffd}", "?!"] {
        assert_eq!(proof(&flood.repeat(300)), Some(0));
    }
    for unit in ["the pier sways, ", "码头需要修理，", "0", "\n", "x = x + 1;\n"] {
        assert_eq!(proof(&unit.repeat(5000)), Some(4), "{unit}");
    }
    assert_eq!(proof(&"%".repeat(2000)), Some(1));
    assert_eq!(proof(&"0x00, ".repeat(4000)), Some(16));
    assert_eq!(proof(&recycled(700)), Some(16));
    assert_eq!(proof(&series(2000)), Some(64));
}

#[test]
fn a_series_with_values_or_words_of_its_own_is_never_proven() {
    let mut rng = fastrand::Rng::with_seed(1);
    let depths = (1..3000).map(|n| format!("Berth {n} has a depth of {} feet.\n", rng.u32(..500)));
    assert_eq!(proof(&depths.collect::<String>()), None);
    let mut name = || (0..7).map(|_| rng.lowercase()).collect::<String>();
    let boats = (1..3000).map(|_| format!("The next boat to come in was the {}.\n", name()));
    assert_eq!(proof(&boats.collect::<String>()), None);
}

#[test]
fn the_token_limit_proves_what_looks_endless_and_is_no_series() {
    assert!(is_proven_at_limit(&"the pier sways, ".repeat(15)));
    assert!(is_proven_at_limit(&recycled(60)));
    assert!(!is_proven_at_limit(&"the pier sways, ".repeat(5)));
    assert!(!is_proven_at_limit(&series(100)));
    let news =
        "Divers inspected every pile in March, and found that two had rotted near the waterline.";
    assert!(!is_proven_at_limit(&("the pier sways, ".repeat(99) + news)));
}

#[test]
fn the_token_limit_proves_a_long_run_of_words_but_not_one_of_numbers() {
    assert!(is_proven_at_limit(&"a 40-metre-long, ".repeat(20)));
    assert!(!is_proven_at_limit(&"a 40-metre-long, ".repeat(8)));
    assert!(!is_proven_at_limit(&"0x00, 0xff, 0x10, ".repeat(20)));
}

#[test]
fn what_looks_endless_waits_and_a_series_only_lags() {
    let guard = watch(&"the pier sways, ".repeat(200)).guard;
    assert!(guard.hold_from().unwrap() < OPENING.len() + 20);

    let mut guard = watch(&series(100)).guard;
    assert_eq!(guard.hold_from(), Some(guard.position() - 1000));
    guard.let_series_flow();
    assert_eq!(guard.hold_from(), None);
}

#[test]
fn no_cut_through_a_series_proves_it() {
    let seat = |n: usize| {
        let (row, seat) = (char::from(b'A' + (n / 12) as u8), n % 12 + 1);
        format!(
            "INSERT INTO seats (row_label, seat_number, status) VALUES ('{row}', {seat}, 'free');\n"
        )
    };
    let day = |n: usize| {
        let (month, day) = (["March", "April", "May", "June"][n / 30], n % 30 + 1);
        format!("- {month} {day}: [ ] Vitamin D in the morning  [ ] Iron in the evening\n")
    };
    let hour = |n: usize| {
        let (day, hour) = (n / 24 + 1, n % 24);
        format!(
            "2027-01-{day:02} {hour:02}:00 The pump was checked and found to be in good order.\n"
        )
    };
    for row in [&seat as &dyn Fn(usize) -> String, &day, &hour] {
        let text: String = (0..120).map(row).collect();
        for end in (500..text.len()).step_by(97) {
            assert!(!is_proven_at_limit(&text[..end]), "{}", &text[end - 200..end]);
        }
    }
}
