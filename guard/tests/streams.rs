//! What the proxy relies on while an answer streams.

mod watched;

use plumbline_guard::{Channel, Guard, Level, Prompt};
use watched::Watched;

const PROSE: &str = "The survey began in March, when divers inspected every pile under the north \
    pier. Most were sound, although two had rotted near the waterline and need replacing soon. ";

fn guard() -> Guard {
    Guard::new(Channel::Content, Prompt::default())
}

/// What gets out of `text`, fed one code point at a time, before suspicion falls.
fn delivered(text: &str) -> String {
    let (mut guard, mut released) = (guard(), 0);
    for char in text.chars() {
        guard.push(char.encode_utf8(&mut [0; 4]));
        if guard.alarm().is_some() {
            break;
        }
        released = released.max(guard.hold_from().unwrap_or(guard.position()));
    }
    text.chars().take(released).collect()
}

#[test]
fn none_of_a_second_clause_gets_out() {
    let first = "灰衣男子坐在桌前，身体前倾，";
    assert_eq!(delivered(&format!("{first}{}", "身体前倾，".repeat(5))), first);
    let first = "It was late, the tide was out, ";
    assert_eq!(delivered(&format!("{first}{}", "the tide was out, ".repeat(5))), first);
}

#[test]
fn less_than_half_of_a_longer_second_copy_gets_out() {
    assert!(delivered(&PROSE.repeat(3)).len() < PROSE.len() * 3 / 2);
}

#[test]
fn a_broken_opening_shows_nothing() {
    for flood in ["!", ".", "\u{fffd}", "\n", " ,"] {
        assert_eq!(delivered(&flood.repeat(400)), "");
    }
    assert_eq!(delivered("**👍"), "**👍");
}

#[test]
fn a_flood_in_mid_answer_shows_little() {
    for (flood, most) in [("!", 0), ("\u{fffd}", 0), ("@", 1), ("\n", 8), ("-", 24)] {
        let leaked = delivered(&format!("{PROSE}{}", flood.repeat(400))).len() - PROSE.len();
        assert!(leaked <= most, "{leaked} of {flood:?}");
    }
}

#[test]
fn healthy_text_goes_out() {
    assert_eq!(delivered(PROSE), PROSE);
}

#[test]
fn every_alarm_clears_when_new_text_follows() {
    let mut guard = guard();
    guard.push(&"and then it sank, ".repeat(6));
    let first = guard.alarm().unwrap();
    assert_eq!((first.level, guard.hold_from()), (Level::Suspect, Some(first.onset)));

    guard.push(PROSE);
    assert_eq!((guard.alarm(), guard.hold_from()), (None, None));

    guard.push(&"over the side it went, ".repeat(5));
    assert!(guard.alarm().unwrap().onset > PROSE.len());

    guard.push(&"over the side it went, ".repeat(20));
    guard.push(include_str!("../src/lib.rs").get(..400).unwrap());
    assert_eq!((guard.alarm(), guard.worst().unwrap().level), (None, Level::Certain));
}

#[test]
fn a_loop_is_caught_however_late_it_starts() {
    let (mut watched, mut rng) = (Watched::new(Channel::Content, ""), fastrand::Rng::with_seed(1));
    for _ in 0..30_000 {
        watched.push(&format!("{}{}{}ing, ", rng.lowercase(), rng.lowercase(), rng.lowercase()));
    }
    assert_eq!(watched.rises, []);
    let mut guard = watched.guard;
    let onset = guard.position() + PROSE.len();
    guard.push(&PROSE.repeat(5));
    let alarm = guard.alarm().unwrap();
    assert_eq!((alarm.level, alarm.period), (Level::Certain, Some(PROSE.len())));
    assert!(alarm.onset.abs_diff(onset) < 4);
}

#[test]
fn a_guard_can_move_between_threads() {
    let mut guard = guard();
    let read = std::thread::spawn(move || {
        guard.push("né");
        guard.position()
    });
    assert_eq!(read.join().unwrap(), 2);
}

fn jumble(rng: &mut fastrand::Rng) -> String {
    const PIECES: &[&str] = &[
        "the ",
        "pier",
        ", ",
        "\n",
        "\\",
        "\\u",
        "\\n",
        "d83d",
        "9",
        "99999999999",
        "身",
        "İ",
        "!",
        "\u{fffd}",
        "🌊",
        "\0",
        "A:",
        " times ",
        "hundred ",
        "000",
        "٣",
        "repeat ",
        "  ",
        "ß",
        "½",
    ];
    let stretch = |_| {
        let unit: String =
            (0..rng.usize(1..8)).map(|_| PIECES[rng.usize(..PIECES.len())]).collect();
        let copies = if rng.u8(..8) == 0 { rng.usize(..60) } else { 1 };
        unit.repeat(copies) + &rng.char(..).to_string()
    };
    (0..30).map(stretch).collect()
}

#[test]
fn any_text_gives_the_same_result_in_any_chunks() {
    let state = |guard: &Guard| (guard.position(), guard.hold_from(), guard.alarm());
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (prompt, text) = (Prompt::new(jumble(&mut rng)), jumble(&mut rng));
        let [mut single, mut chunked] =
            [(); 2].map(|()| Guard::new(Channel::Content, prompt.clone()));
        let mut chars = text.chars().peekable();
        while chars.peek().is_some() {
            let chunk: String = chars.by_ref().take(rng.usize(..200)).collect();
            chunked.push(&chunk);
            chunk.chars().for_each(|char| single.push(char.encode_utf8(&mut [0; 4])));
            assert_eq!(state(&single), state(&chunked), "seed {seed}");
            assert!(single.hold_from().is_none_or(|from| from <= single.position()), "seed {seed}");
            assert!(single.alarm().is_none_or(|alarm| alarm.onset < alarm.at), "seed {seed}");
        }
    }
}

#[test]
fn a_huge_prompt_keeps_both_of_its_ends() {
    let filler = "яблоко, груша; ".repeat(100_000);
    for prompt in [format!("Say ahoy 300 times.{filler}"), format!("{filler}Say ahoy 300 times.")] {
        let mut watched = Watched::new(Channel::Content, &prompt);
        watched.push(&"ahoy ".repeat(300));
        assert_eq!(watched.rises, []);
    }
}

#[test]
fn a_suspicion_of_stutter_stands_between_doublings() {
    let (mut guard, mut rng) = (guard(), fastrand::Rng::with_seed(1));
    let mut first = None;
    for _ in 0..20 {
        let words = (0..15).map(|_| (0..6).map(|_| rng.lowercase()).collect::<String>() + ", ");
        guard.push(&format!("the the {}", words.collect::<String>()));
        first = first.or(guard.alarm());
        assert_eq!(guard.alarm(), first);
    }
    assert!(first.is_some());
}
