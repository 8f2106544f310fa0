//! Each mistake is shown once, at its line, with its fix.

use std::path::Path;

use plumbline_config::{Backend, Config, Role};

use crate::{BACKEND, load, mistakes};

/// Each line that has `#!` after it must be blamed in those words, and no other line.
#[track_caller]
fn check(marked: &str) {
    let lines = marked.lines().map(|line| line.split_once(" #! ").unwrap_or((line, "")));
    let text = Vec::from_iter(lines.clone().map(|(line, _)| line));
    let expected = Vec::from_iter((1..).zip(lines).filter(|(_, (_, words))| !words.is_empty()));
    for text in [text.join("\n"), format!("\u{feff}{}\r\n", text.join("\r\n"))] {
        let (found, report) = (mistakes(&text), load(&text).unwrap_err());
        let lines = Vec::from_iter(found.iter().map(|(line, _)| *line));
        assert_eq!(lines, Vec::from_iter(expected.iter().map(|(line, _)| *line)), "{report}");
        for ((_, block), (_, (_, words))) in found.iter().zip(&expected) {
            assert!(block.contains(words), "{words:?} is not in:\n{block}");
        }
    }
}

#[test]
fn a_file_full_of_mistakes_shows_them_all() {
    check(
        r#"mode = "obsreve" #! did you mean "observe"?
listen = 8080 #! put it in quotes
admin = ":9090" #! put 0.0.0.0 before the port
max_hold = "1s" #! it belongs in [guard]
client_keys = "one" #! put it in brackets
model = "Qwen/Qwen3-32B" #! write [model], and `source = ...` below it

[[backends]]
name = "a"
url = "http://127.0.0.1:1"
mode = "observe" #! at the top of the file
tolerance = -1 #! above 0
probe_key = { env = "PLUMBLINE_TEST_UNSET" } #! PLUMBLINE_TEST_UNSET is not set

[[backends]]
name = "a" #! two backends are named `a`
url = "http://127.0.0.1:2"
precision = "fp9" #! did you mean "fp8"?
logprobs = "true" #! leave out the quotes

[gaurd] #! did you mean `guard`?
nudge = true

[guard]
max-hold = "2s" #! did you mean `max_hold`?
stall_timeout = 30 #! must be a time like "2s"
first_token_timeout = "0s" #! would fail every answer
retry_burst = -1 #! a whole number, 0 or more

[shadow]
sample = 5 #! write 5% as 0.05
probe_share = "5%" #! write 5% as 0.05
gpu_memory = "lots" #! not a size
gpu_share = 0 #! must be above 0
colour = "red" #! the keys here are `sample`, `url`

[rollout]
min_step = "900years" #! longer than a day
steps = [0.1, 50] #! 50 is not a share

[[rules]]
when = "image > 0" #! did you mean `images`?
sample = 1 #! did you mean `shadow.sample`?
guard.retry_budget = 1 #! holds for all requests, so it goes in [guard]
guard.on_loop = "never" #! "failover", "stop", "observe" or "off"
backends = ["a", "b"] #! no backend is named `b`

[[rules]] #! [[rules]] needs `when`
backends = ["a"]"#,
    );
}

#[test]
fn syntax_errors_do_not_hide_the_rest() {
    check(
        r#"mode = observe #! goes in quotes
listen: "0.0.0.0:80" #! write `key = value`
[[backends]]
url = "http://127.0.0.1:1"
rol = "serve" #! did you mean `role`?
name = “a” #! use straight quotes
[guard]
max_hold = 2s #! goes in quotes
nudge = 1 #! true or false
[[rules]]
when = "headers["x"] == 'y'" #! single quotes around a condition"#,
    );
    check("[[backends]]\nurl = http://h #! goes in quotes\n[guard #! not TOML\nnudge = true");
    check(&format!("{BACKEND}[guard]\nnudge = true\n[guard] #! a section appears once"));
}

#[test]
fn one_mistake_does_not_breed_others() {
    let rule = "\n[[rules]]\nwhen = 'stream'\nbackends = ['a']";
    check(&format!("[[backends]]\nname = 'a'\nulr = 'http://h' #! did you mean `url`?{rule}"));
    check(&format!("[[backends]]\nname = 'a'\nurl = 'h:1' #! must start with http://{rule}"));
    check(&format!("[[backends]]\nnmae = 'a' #! did you mean `name`?\nurl = 'http://h'{rule}"));
    check(&format!("[backends] #! write [[backends]], with double\nurl = 'http://h'{rule}"));
    check(&format!("[[backend]] #! did you mean `backends`?\nurl = 'http://h'{rule}"));
    check(&format!("clientkeys = ['k'] #! `client_keys`?\n{BACKEND}api_key = 'k'"));
    check(&format!("{BACKEND}[[guard]] #! write [guard], and its keys\nnudge = true"));
    check("version = 2 #! format version 2\nnew_key = 1");
}

#[test]
fn values_that_do_not_go_together_are_shown_at_their_lines() {
    check(&format!("listen = '127.0.0.1:9090' #! listen and admin are both\n{BACKEND}"));
    check(&format!("{BACKEND}api_key = 'k' #! list the clients' keys"));
    check(&format!("{BACKEND}role = 'fallback' #! no backend serves"));
    check(&format!("{BACKEND}[[backends]] #! named `127.0.0.1:1`\nurl = 'http://127.0.0.1:1/v1'"));
    check(&format!("{BACKEND}[[rules]]\nwhen = 'stream'\nbackends = [] #! allows no backend"));
    check(&format!("{BACKEND}[model]\nsource = 'm'\ntemplate = 'absent.jinja' #! cannot read"));
    check(&format!(
        "{BACKEND}tls.server_name = 'a' #! write https://\n[limits]\njson_depth = 0 #! above 0"
    ));
    let canary = |name| format!("{BACKEND}name = '{name}'\nrole = 'canary'");
    check(&format!("{BACKEND}{}\n{} #! only one canary", canary("b"), canary("c")));
    check("[[backends]]\nurl = 'http://host:99999' #! its port");
    check("[[backends]]\nurl = 'http://host/v1/chat/completions' #! leave out the route");
    assert!(load(&BACKEND.replace('\n', "\r")).unwrap_err().contains("CRLF line ends"));
    assert!(load("").unwrap_err().contains("no backend serves"));
}

#[test]
fn a_flags_mistake_is_not_shown_at_the_files_line() {
    let mut config = Config::parse(BACKEND, Path::new("f.toml"), false).unwrap();
    config.backends = vec![Backend::from_flag("x=http://h", Role::Serve).unwrap(); 2];
    let report = config.validate().unwrap_err().to_string();
    assert!(report.contains("named `x`") && !report.contains("[[backends]]"), "{report}");
}

#[test]
fn the_mark_is_under_the_mistake() {
    let text =
        format!("{BACKEND}[[rules]]\nwhen = '''\n  model == \"é\" &&\n  temprature > 0'''  # hot");
    let expected = "\
unknown variable `temprature`
 --> f.toml:6:3
  |
6 |   temprature > 0'''
  |   ^^^^^^^^^^
  |
  = help: did you mean `temperature`?";
    assert_eq!(load(&text).unwrap_err(), expected);
}

#[test]
fn a_wrong_file_gets_a_short_report() {
    let keys: String = (0..5000).map(|number| format!("key{number} = 1\n")).collect();
    let values = "[[backends]]\nurl = 1\n".repeat(500);
    for text in [keys, values] {
        let found = mistakes(&text);
        assert_eq!(found.len(), 51);
        assert!(found[50].1.contains("more than these 50"));
    }
    assert_eq!(mistakes(&"not: toml\n".repeat(5000)).len(), 10);
    assert!(load(&format!("x = {}", "[".repeat(100_000))).unwrap_err().len() < 1000);
    assert!(load(&" ".repeat(5 << 20)).unwrap_err().contains("larger than 4 MiB"));
    assert!(!load("\"\\u001b[2J\\n\" = 1").unwrap_err().contains('\u{1b}'));
}
