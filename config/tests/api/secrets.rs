//! No report repeats a secret, whatever is wrong around it.

use crate::{BACKEND, load};

const SECRET: &str = "hunter2";

#[track_caller]
fn assert_hidden(text: &str) {
    let shown = load(text).map_or_else(|report| report, |config| format!("{config:?}"));
    assert!(!shown.contains(SECRET), "{text}\n\n{shown}");
}

#[test]
fn a_secret_is_hidden_wherever_people_put_it() {
    for line in [
        "probe_key = 'hunter2 '2",
        "probe_key = 'hunter2 and more'",
        "probe_key = hunter2",
        "probe_key = ['hunter2']",
        "probe_key = { env = 'hunter2' }",
        "probe_key = { value = 'hunter2' }",
        "probe_key: hunter2",
        "password = 'hunter2'",
        "client_keys = ['hunter2']",
        "role = 'servr' # was hunter2",
        "tls.key = '''-----BEGIN PRIVATE KEY-----hunter2'''",
        "tls = 'hunter2'",
        "[[backends]]\nurl = 'http://me:hunter2@host'",
        "[[backends]]\nurl = 'http://host?key=hunter2'",
        "[[backends]]\nurl = 'http://host key=hunter2'",
        "[client_keys]\nhunter2 = 'alice'",
        "[[rules]]\nwhen = 'headers[\"authorization\"] == \"Bearer hunter2\" && imgs > 0'",
        "[[rules]]\nwhen = 'headers[\"x-api-key\"] \"hunter2\"'",
        "[[rules]]\nwhen = 'headers[\"x-api-key\"] == hunter2'",
    ] {
        let text = format!("{BACKEND}{line}");
        load(&text).unwrap_err();
        assert_hidden(&text);
    }
}

#[test]
fn a_slip_of_one_key_on_the_keyboard_shows_no_secret() {
    let text = r#"admin_token = "hunter2"
client_keys = [
  "hunter2",
  'hunter2==',
]
shadow = { device = "cpu", key = "hunter2", sample = 1 }
[[backends]]
name = "a"
api_key = "hunter2"
url = "http://127.0.0.1:1"
"#;
    load(text).unwrap();
    for at in 0..text.len() {
        let (before, after) = text.split_at(at);
        assert_hidden(&format!("{before}{}", &after[1..]));
        for slip in ["\"", "'", "\n", "[", "{", "=", "#", "x", ".", "\\", "\"\""] {
            assert_hidden(&format!("{before}{slip}{after}"));
        }
    }
}

#[test]
fn a_key_with_a_name_is_read_in_every_form_and_hidden_in_every_mistake() {
    let keys = "[{ name = 'a', key = 'hunter2' }, { name = 'b', env = 'CARGO_PKG_NAME' }, { key = 'c' }, 'd']";
    let config = load(&format!("client_keys = {keys}\n{BACKEND}")).unwrap();
    let read =
        Vec::from_iter(config.client_keys.iter().map(|it| (it.name.as_deref(), it.key.expose())));
    assert_eq!(
        read,
        [(Some("a"), "hunter2"), (Some("b"), "plumbline-config"), (None, "c"), (None, "d")]
    );
    for (keys, words) in [
        ("[{ name = 'hunter2' }]", "a key must be"),
        ("[{ name = 7, key = 'hunter2' }]", "`name` must be text"),
        ("[{ name = '', key = 'hunter2' }]", "printable"),
        ("[{ name = 'a', key = 'hunter2 2' }]", "one word"),
        ("[{ name = 'a', key = 'hunter2' }, { name = 'b', key = 'hunter2' }]", "another name"),
    ] {
        let text = format!("client_keys = {keys}\n{BACKEND}");
        assert!(load(&text).unwrap_err().contains(words), "{:?}", load(&text));
        assert_hidden(&text);
    }
}
