//! Each kind of loop is caught, and soon.

mod watched;

use plumbline_guard::{Alarm, Channel, Level, LoopKind};
use watched::Watched;

const OPENING: &str = "Here is what the survey of the harbour found last spring. ";

/// The first alarm and the first certain one that `text` raises.
fn alarms(channel: Channel, prompt: &str, text: &str) -> (Alarm, Alarm) {
    let mut watched = Watched::new(channel, prompt);
    watched.push(text);
    let ends = watched.reached(Level::Suspect).zip(watched.reached(Level::Certain));
    ends.unwrap_or_else(|| panic!("no certainty for {text:.200}"))
}

/// Checks that `looping` is suspected and certain within so many of its code points.
#[track_caller]
fn check(looping: &str, kind: LoopKind, suspect: usize, certain: usize) {
    let (first, last) = alarms(Channel::Content, "", &format!("{OPENING}{looping}"));
    assert!(first.at <= OPENING.len() + suspect, "{first:?}");
    assert!(last.at <= OPENING.len() + certain, "{last:?}");
    assert_eq!(last.kind, kind);
}

fn pick<'a>(rng: &mut fastrand::Rng, choices: &[&'a str]) -> &'a str {
    choices[rng.usize(..choices.len())]
}

fn invented_word(rng: &mut fastrand::Rng) -> String {
    (0..rng.usize(3..9)).map(|_| rng.lowercase()).collect()
}

#[test]
fn verbatim_loops_in_any_script() {
    check(&"the north pier needs new piles, ".repeat(40), LoopKind::Exact, 110, 330);
    check(&"причал нужно отремонтировать, ".repeat(40), LoopKind::Exact, 110, 330);
    check(&"يحتاج الرصيف إلى إصلاح، ".repeat(40), LoopKind::Exact, 110, 330);
    check(&"घाट की मरम्मत ज़रूरी है। ".repeat(40), LoopKind::Exact, 110, 330);
    check(&"码头需要修理，".repeat(40), LoopKind::Exact, 30, 100);
    check(&"ท่าเรือต้องได้รับการซ่อมแซม".repeat(80), LoopKind::Exact, 300, 1300);
    check(&"⚓🌊".repeat(200), LoopKind::Exact, 60, 300);
}

#[test]
fn every_period_up_to_2000() {
    let mut rng = fastrand::Rng::with_seed(1);
    for period in (1..40).chain((40..=2000).step_by(49)) {
        let sentences = std::iter::repeat_with(|| {
            format!("a {} of {}, ", invented_word(&mut rng), invented_word(&mut rng))
        });
        let unit: String = sentences.take(period).collect::<String>()[..period].into();
        let text = format!("{OPENING}{}", unit.repeat(4 + 1500 / period));
        let (first, last) = alarms(Channel::Reasoning, "", &text);
        assert!(first.at <= OPENING.len() + 2 * period + 220, "{period}: {first:?}");
        assert_eq!((last.level, last.period), (Level::Certain, Some(period)));
    }
}

#[test]
fn a_unit_that_is_itself_repetitive() {
    check(&"|   |   |   |   |\n|   |   |   |\n".repeat(60), LoopKind::Exact, 320, 800);
}

#[test]
fn counting_loops() {
    let lines = |line: fn(u32) -> String| (1..400).map(line).collect::<String>();
    check(
        &lines(|n| format!("\n{n}. Check the mooring lines again.")),
        LoopKind::Counting,
        400,
        600,
    );
    check(
        &lines(|n| format!("In {} it was rebuilt. ", 1800 + 7 * n)),
        LoopKind::Counting,
        400,
        1100,
    );
    check(&lines(|n| format!("图片{n}保持不变，")), LoopKind::Counting, 150, 400);
    check(&lines(|n| format!("{n} ")), LoopKind::Counting, 300, 900);
    let letters =
        ('A'..='Z').map(|letter| format!("\nPlan {letter}: dredge the whole outer channel"));
    check(&letters.collect::<String>(), LoopKind::Counting, 400, 900);
}

#[test]
fn sentences_that_return_reworded() {
    let mut rng = fastrand::Rng::with_seed(2);
    let sentence = |_| {
        format!(
            "{} the tide {} be the cause of the damage. {} the pier would have failed {}. ",
            pick(&mut rng, &["Wait, maybe", "But perhaps", "Hmm, so"]),
            pick(&mut rng, &["could", "might"]),
            pick(&mut rng, &["In that case", "If so", "Then"]),
            pick(&mut rng, &["much earlier", "last year"]),
        )
    };
    check(&(0..60).map(sentence).collect::<String>(), LoopKind::Drift, 1000, 2500);
}

#[test]
fn stutter() {
    let mut rng = fastrand::Rng::with_seed(3);
    let clause = |_| {
        let (word, other) = (invented_word(&mut rng), invented_word(&mut rng));
        format!("the {word} {word} of a {other}, ")
    };
    check(&(0..60).map(clause).collect::<String>(), LoopKind::Stutter, 200, 1300);
}

#[test]
fn floods() {
    let mut rng = fastrand::Rng::with_seed(4);
    let blanks: String = (0..2000).map(|_| pick(&mut rng, &[" ", "\n", "\t"])).collect();
    check(&blanks, LoopKind::Whitespace, 200, 600);
    check(&"\n".repeat(300), LoopKind::Whitespace, 60, 240);
    check(&"!".repeat(300), LoopKind::Exact, 40, 200);
    check(&"\u{fffd}".repeat(300), LoopKind::Garbage, 10, 60);
    check(&"-".repeat(2000), LoopKind::Exact, 220, 1150);
}

#[test]
fn token_soup_and_word_salad() {
    let mut rng = fastrand::Rng::with_seed(5);
    let scripts = ['а'..='я', '一'..='龥', 'ก'..='ฮ', 'ب'..='غ', 'a'..='z'];
    let letter = |_| {
        let script = scripts[rng.usize(..scripts.len())].clone();
        rng.char(script)
    };
    check(&(0..1000).map(letter).collect::<String>(), LoopKind::Garbage, 60, 300);
    let salad: String = (0..500).map(|_| invented_word(&mut rng) + " ").collect();
    check(&salad, LoopKind::Garbage, 700, 2400);
}

#[test]
fn loops_inside_json_escapes() {
    let arguments = |text: &str| format!(r#"{{"note": "{}"#, text.repeat(300));
    let (_, last) = alarms(Channel::ToolArguments, "", &arguments(r"\n"));
    assert_eq!((last.level, last.kind), (Level::Certain, LoopKind::Whitespace));
    let (_, last) = alarms(Channel::ToolArguments, "", &arguments(r"\u7801\u5934\uff0c"));
    assert_eq!((last.level, last.period), (Level::Certain, Some(18)));
}

#[test]
fn the_prompt_justifies_only_what_it_asks_for() {
    let is_ended =
        |prompt, text: String| alarms(Channel::Content, prompt, &text).1.level >= Level::Certain;
    assert!(is_ended("Write 'tie the boat up' 10 times.", "tie the boat up\n".repeat(60)));
    assert!(is_ended("Write 'tie the boat up' 500 times.", "and so forth, ".repeat(60)));
    assert!(is_ended("Hello! Name 500 fish.", "!".repeat(250)));
    assert!(is_ended("Why does the pier sway?", "Why does the pier sway? ".repeat(30)));
    assert!(is_ended("Do not repeat yourself. Tie the boat up.", "tie the boat up\n".repeat(30)));
    let list = (1..=20).map(|n| format!("{n}. Walk along the pier and watch the boats.\n"));
    let mut watched = Watched::new(Channel::Content, "Give me 20 ideas.");
    watched.push(&list.collect::<String>());
    assert!(watched.reached(Level::Suspect).is_some());
}

#[test]
fn a_frame_with_one_new_word_each_time() {
    let mut rng = fastrand::Rng::with_seed(6);
    let frame =
        |_| format!("Let me look once more at the {}.\nYes, going on.\n", invented_word(&mut rng));
    check(&(0..60).map(frame).collect::<String>(), LoopKind::Frame, 700, 1300);
}

#[test]
fn lines_that_grow_by_one_piece_each() {
    let line = |depth| format!("#include <linux/page_stat{}.h>\n", "_t".repeat(depth));
    let mut watched = Watched::new(Channel::Content, "");
    watched.push(&(1..14).map(line).collect::<String>());
    assert_eq!(watched.reached(Level::Suspect).map(|alarm| alarm.kind), Some(LoopKind::Stutter));
}

#[test]
fn random_tokens_but_not_a_list_of_names() {
    let mut rng = fastrand::Rng::with_seed(7);
    let token = |_| {
        let (lead, word) =
            (pick(&mut rng, &[" ", " ", " ", "", "_", ".", "());"]), invented_word(&mut rng));
        format!(
            "{lead}{}",
            if rng.u8(..3) == 0 { word[..1].to_uppercase() + &word[1..] } else { word }
        )
    };
    let soup: String = (0..100).map(token).collect();
    let names: String =
        (0..400).map(|_| format!("    \"{}\",\n", invented_word(&mut rng))).collect();
    for (text, is_gibberish) in [(soup, true), (names, false)] {
        let mut gibberish = plumbline_guard::Gibberish::default();
        gibberish.push(&format!("{OPENING}{text}"));
        assert_eq!(gibberish.finding(&Default::default()).is_some(), is_gibberish);
    }
}
