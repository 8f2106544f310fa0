//! `plumbline scan` through the real binary, and the guard's targets on the loop corpus.

#![allow(clippy::unwrap_used, reason = "helpers of tests")]

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

struct Scanned {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Scanned {
    fn rows(&self) -> Vec<Value> {
        parse(&self.stdout)
    }
}

fn parse(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn saved(content: impl AsRef<[u8]>) -> tempfile::NamedTempFile {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(content.as_ref()).unwrap();
    file
}

fn scan(args: &[&str], input: impl AsRef<[u8]>) -> Scanned {
    let input = saved(input);
    let mut command = Command::new(env!("CARGO_BIN_EXE_plumbline"));
    let output =
        command.arg("scan").args(args).arg("-").stdin(input.reopen().unwrap()).output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Scanned { code: output.status.code().unwrap(), stdout, stderr }
}

#[test]
fn a_healthy_row_is_delivered_whole() {
    let scanned =
        scan(&["--jsonl"], r#"{"id": 123456789012345678901234567890, "text": "Déjà vu 🌊"}"#);
    let row = r#"{"id":123456789012345678901234567890,"suspect_at":null,"certain_at":null,"delivered":9,"held":0,"waits_at":null,"proven_at":null,"action":"pass"}"#;
    assert_eq!((scanned.code, scanned.stdout.trim_end()), (0, row));
}

#[test]
fn a_loop_is_held_from_the_chunk_in_which_it_begins() {
    let text = format!("灰衣男子坐在桌前，{}", "身体前倾，".repeat(40));
    let scanned = scan(&["--jsonl"], json!({"id": "a", "text": text}).to_string());
    let row = &scanned.rows()[0];
    assert_eq!((scanned.code, &row["delivered"], &row["held"]), (1, &json!(12), &json!(209 - 12)));
    assert!(row["suspect_at"].as_u64().unwrap() < 40);
    assert!(row["certain_at"].as_u64().unwrap() < 110);
}

#[test]
fn what_is_only_suspect_lags_by_a_thousand_characters() {
    // An opening without a letter is held, and this one never repeats.
    let mut rng = fastrand::Rng::with_seed(1);
    let drawing: String = (0..1600).map(|_| rng.char('─'..='╿')).collect();
    let row = &scan(&["--jsonl"], json!({"text": drawing + &"!".repeat(99)}).to_string()).rows()[0];
    assert_eq!(row["delivered"], row["suspect_at"].as_u64().unwrap().next_multiple_of(4) - 1004);
}

#[test]
fn it_says_what_serve_would_do() {
    let list: String = (1..60).map(|n| format!("{n}. Check the mooring lines again.\n")).collect();
    let copies = |count| "The tide was out. ".repeat(count);
    for (text, finish, action) in [
        (list.clone(), "stop", "ask"),
        (list, "length", "move"),
        (copies(40), "stop", "move"),
        (copies(40), "length", "end"),
        (copies(300), "stop", "end"),
    ] {
        let row = json!({"text": text, "finish_reason": finish}).to_string();
        let row = &scan(&["--jsonl"], row).rows()[0];
        assert_eq!((&row["action"], row["proven_at"].is_u64()), (&json!(action), action == "end"));
        assert!(row["certain_at"].is_u64());
    }
    let told = scan(&["--finish-reason", "length"], copies(40)).stdout;
    assert!(told.contains("proven   at character 720") && told.contains("or else end it"));
}

#[test]
fn a_bad_row_costs_only_itself() {
    let input = [
        &b"\xEF\xBB\xBF{\"id\": 1, \"text\": \"Fine.\"}\r\n\r\n{\"id\": 2,\n{\"id\": 3}\n"[..],
        b"{\"id\": 4, \"text\": \"\", \"channel\": \"audio\"}\n\xFF\n{\"id\": 6, \"text\": 5}\n[]\n",
        b"{\"id\": 8, \"text\": \"\", \"prompt\": null, \"channel\": \"tool_arguments\"}",
    ];
    let scanned = scan(&["--jsonl"], input.concat());
    let rows = scanned.rows();
    assert_eq!((scanned.code, rows.len()), (2, 8));
    assert_eq!(
        (&rows[0]["delivered"], &rows[2]["id"], &rows[7]["delivered"]),
        (&json!(5), &json!(3), &json!(0))
    );
    let causes = [
        "line 3: not JSON",
        "line 4: `text` is missing",
        "line 5: `channel` must be",
        "line 6: not UTF-8",
        "line 7: `text` must be a string",
        "line 8: a row must be an object",
    ];
    for (row, cause) in rows[1..].iter().zip(causes) {
        assert!(row["error"].as_str().unwrap().contains(cause), "{row}");
        assert!(scanned.stderr.contains(cause));
    }
}

#[test]
fn the_prompt_comes_from_a_flag_a_file_or_the_row() {
    let (prompt, text) = ("Say ahoy 200 times.", "ahoy ".repeat(200));
    let file = saved(prompt);
    assert_eq!(scan(&[], &text).code, 1);
    assert_eq!(scan(&["--prompt", prompt], &text).code, 0);
    assert_eq!(scan(&["--prompt-file", file.path().to_str().unwrap()], &text).code, 0);
    assert_eq!(scan(&["--prompt-file", "-"], &text).code, 2);
    let rows = format!("{}\n{}", json!({"text": text}), json!({"text": text, "prompt": "Hi"}));
    let rows = scan(&["--jsonl", "--prompt", prompt], rows).rows();
    assert!(rows[0]["suspect_at"].is_null() && rows[1]["suspect_at"].is_u64());
}

#[test]
fn reasoning_is_given_more_room() {
    let text: String = (1..=11).map(|n| format!("Attempt {n} does not fit either. ")).collect();
    assert_eq!(scan(&[], &text).code, 1);
    assert_eq!(scan(&["--channel", "reasoning"], &text).code, 0);
}

#[test]
fn a_person_sees_where_and_why() {
    let text = format!("Boats float.\nThey do\x1b[2J:{}", " up and down,".repeat(30));
    let scanned = scan(&[], &text);
    assert!(
        scanned.stdout.starts_with("Loop (exact) from line 2, column 26 (character 38)\n"),
        "{}",
        scanned.stdout
    );
    assert!(
        scanned.stdout.contains(r#"" up and down," comes 30 times in a row, with a period of 13"#)
    );
    assert!(!scanned.stdout.contains('\x1b'));
    assert_eq!(scan(&[], format!("\u{feff}{}", text.replace('\n', "\r\n"))).stdout, scanned.stdout);

    let list: String = (1..40).map(|n| format!("{n}. Check the mooring lines again.\n")).collect();
    assert!(
        scan(&[], list)
            .stdout
            .contains("add nothing but a count; \"Check the mooring lines \" has come")
    );
    assert!(scan(&[], "").stdout.starts_with("No loop in 0 characters"));
}

/// A corpus row and what `scan` made of it.
struct Case {
    row: Value,
    result: Value,
}

impl Case {
    fn load(file: &str) -> Vec<Self> {
        let folder = std::env::var_os("PLUMBLINE_TEST_DATA").expect("set PLUMBLINE_TEST_DATA");
        let rows =
            std::fs::read_to_string(PathBuf::from(folder).join("corpus/loops").join(file)).unwrap();
        let (results, rows) = (scan(&["--jsonl"], &rows).rows(), parse(&rows));
        assert_eq!(rows.len(), results.len());
        rows.into_iter().zip(results).map(|(row, result)| Self { row, result }).collect()
    }

    fn onset(&self) -> Option<f64> {
        self.row["onset"].as_f64()
    }

    /// An alarm more than 200 characters before the onset is a miss.
    fn has(&self, alarm: &str) -> bool {
        self.result[alarm].as_f64().is_some_and(|at| at + 200.0 >= self.onset().unwrap_or(0.0))
    }

    fn text(&self) -> Vec<char> {
        self.row["text"].as_str().unwrap().chars().collect()
    }

    /// How much the client saw past the onset.
    fn leak(&self) -> f64 {
        (self.result["delivered"].as_f64().unwrap() - self.onset().unwrap()).max(0.0)
    }

    /// The period, up to 200, with which the text repeats from its onset on.
    fn period(&self) -> Option<f64> {
        let (text, onset) = (self.text(), self.onset()? as usize);
        let repeats = |&period: &usize| {
            let copies = text[onset..].iter().zip(&text[onset - period..]);
            copies.take((2 * period).max(40)).all(|(copy, original)| copy == original)
        };
        let period = (1..=onset.min(200)).find(repeats).filter(|_| self.row["kind"] == "exact");
        period.map(|period| period as f64)
    }
}

/// Shares are in percent, of the loops and then of the healthy rows.
struct Figures {
    suspect: [f64; 2],
    certain: [f64; 2],
    leak: f64,
    copies: f64,
    held: f64,
}

fn measure<'a>(name: &str, cases: impl Iterator<Item = &'a Case>) -> Figures {
    println!("{name}");
    let (loops, healthy): (Vec<_>, Vec<_>) = cases.partition(|case| case.onset().is_some());
    let [suspect, certain] = ["suspect_at", "certain_at"].map(|alarm| {
        [("loops", &loops), ("healthy", &healthy)].map(|(label, cases)| {
            let count = cases.iter().filter(|case| case.has(alarm)).count();
            let share = 100.0 * count as f64 / cases.len() as f64;
            println!("  {alarm}, {label}: {count} of {} ({share:.2}%)", cases.len());
            share
        })
    });
    let median = |mut values: Vec<f64>| {
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    };
    let leak = median(loops.iter().map(|case| case.leak()).collect());
    let copies =
        median(loops.iter().filter_map(|case| Some(case.leak() / case.period()?)).collect());
    let held: f64 = healthy.iter().map(|case| case.result["held"].as_f64().unwrap()).sum();
    let held = 100.0 * held / healthy.iter().map(|case| case.text().len() as f64).sum::<f64>();
    println!("  seen past the onset: {leak} characters, {copies:.2} copies; held: {held:.2}%");
    Figures { suspect, certain, leak, copies, held }
}

#[test]
#[ignore = "needs the loop corpus in PLUMBLINE_TEST_DATA"]
fn corpus_of_public_answers() {
    let cases = Case::load("public-answers.jsonl");
    let all = measure("all public answers", cases.iter());
    assert!(all.suspect[0] >= 96.0 && all.suspect[1] <= 1.0);
    assert!(all.certain[0] >= 88.0 && all.certain[1] <= 0.07);
    assert!(all.leak <= 150.0 && all.copies < 1.0 && all.held <= 5.0);
}

#[test]
#[ignore = "needs the loop corpus in PLUMBLINE_TEST_DATA"]
fn corpus_of_hard_cases() {
    let cases: Vec<_> = ["reported.jsonl", "dev.jsonl"].into_iter().flat_map(Case::load).collect();
    let all = measure("hard cases", cases.iter());
    assert!(all.suspect[0] >= 85.0 && all.certain[1] <= 10.0);
    let is_motivating = |case: &&Case| case.row["id"].as_str().unwrap().starts_with("motivating/");
    let suspected: Vec<_> =
        cases.iter().filter(is_motivating).map(|case| case.has("suspect_at")).collect();
    assert_eq!(suspected, [true; 10]);
}
