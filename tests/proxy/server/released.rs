//! What each release wrote, read and showed still works. Its files are in tests/released.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use plumbline_test_support::*;
use serde_json::{Value, json};

fn entries(folder: &Path) -> Vec<PathBuf> {
    let entries: Vec<_> = fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()).collect();
    assert!(!entries.is_empty(), "{folder:?}");
    entries
}

fn releases() -> Vec<PathBuf> {
    entries(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released"))
}

fn read(release: &Path, file: &str) -> String {
    fs::read_to_string(release.join(file)).unwrap()
}

#[test]
fn configurations_are_accepted() {
    let (folder, ca) = (tempfile::tempdir().unwrap(), CertificateAuthority::generate());
    let secrets = folder.path().join("secrets");
    fs::create_dir(&secrets).unwrap();
    fs::write(secrets.join("client-key"), "key").unwrap();
    fs::copy(ca.path(), secrets.join("ca.pem")).unwrap();
    for release in releases() {
        for name in ["plumbline.toml", "canary.toml"] {
            let file = folder.path().join(name);
            fs::write(&file, read(&release, name)).unwrap();
            let mut command = plumbline();
            command.env("PLUMBLINE_ADMIN_TOKEN", "token").env("VLLM_API_KEY", "key");
            let output = command.args(["config", "check"]).arg(file).output().unwrap();
            assert!(output.status.success(), "{release:?} {name}: {output:?}");
        }
    }
}

#[test]
fn a_saved_rollout_is_resumed() {
    for release in releases() {
        let (old, new, state) =
            (healthy_backend(), healthy_backend(), tempfile::tempdir().unwrap());
        let text = read(&release, "state/rollout.json");
        let saved: Value = text.parse().unwrap();
        let [name, url, revision] =
            ["name", "url", "revision"].map(|key| saved["canary"][key].as_str().unwrap());
        // A canary is known by its URL too, and the mock's port can't be chosen.
        fs::write(state.path().join("rollout.json"), text.replace(url, &new.url())).unwrap();
        let proxy = Proxy::probed(&format!(
            "state_dir = {:?}{}{}",
            state.path(),
            backend_entry("old", &old, ""),
            backend_entry(name, &new, &format!("{CANARY}\nrevision = '{revision}'")),
        ));
        let rollout = proxy.rollout();
        for key in ["state", "step", "reason", "since"] {
            assert_eq!(rollout[key], saved[key], "{release:?} {key}");
        }
        assert_eq!(rollout["paused"], Value::Null);
    }
}

#[test]
fn check_replays_an_incident() {
    let model = Model::with_zero_weights();
    for file in releases().iter().flat_map(|release| entries(&release.join("state/incidents"))) {
        let incident: Value = fs::read_to_string(&file).unwrap().parse().unwrap();
        let name = incident["request"]["model"].as_str().unwrap().to_owned().leak();
        let backend = MockBackend::new(Vllm).with(|backend| backend.name = name).start();
        let mut command = plumbline();
        command.args(["check", "--json", "--device=cpu", "--backend", &backend.url()]);
        let output =
            command.arg("--model").arg(model.path()).arg("--request").arg(&file).output().unwrap();
        assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(report["requests"][0]["answer"].is_string(), "{report}");
        let sent = backend.requests_to(CHAT);
        assert!(sent.iter().any(|sent| sent["messages"] == incident["request"]["messages"]));
    }
}

/// Some metrics and keys appear only with a canary or a shadow, or after a rescue.
fn proxy_that_shows_everything() -> (Proxy, impl Sized) {
    let [a, b, c] = [scripted_backend(cut_after(3)), healthy_backend(), healthy_backend()];
    let entries = [(&a, ""), (&b, FALLBACK), (&c, CANARY)];
    let (model, reference) = (Model::chatml(), MockBackend::new(Vllm).down());
    let shadow = format!("model.source = {:?}\nshadow.url = '{}'", model.path(), reference.url());
    let proxy = Proxy::with_entries(&entries, &format!("{shadow}\nrollout.steps = [0.000001]"));
    assert_eq!(proxy.chat(streamed(json!({}))).stream().content(), STORY);
    proxy.expect_metric("answers_total", &["outcome=rescued"], 1);
    (proxy, ([a, b, c, reference], model))
}

#[test]
fn every_metric_is_still_there() {
    let (proxy, _servers) = proxy_that_shows_everything();
    let page = proxy.admin("/metrics").text();
    for release in releases() {
        let names = read(&release, "metrics.txt");
        let is_missing = |name: &&str| !page.contains(&format!("# TYPE {name} "));
        assert_eq!(names.lines().filter(is_missing).collect::<Vec<_>>(), [""; 0], "{release:?}");
    }
}

/// The path of each key, such as `.backends[].name`.
fn keys(json: &Value, path: &str) -> BTreeSet<String> {
    let below: Vec<_> = match json {
        Value::Object(fields) => {
            fields.iter().map(|(key, value)| keys(value, &format!("{path}.{key}"))).collect()
        }
        Value::Array(items) => items.iter().map(|item| keys(item, &format!("{path}[]"))).collect(),
        _ => Vec::new(),
    };
    below.into_iter().flatten().chain([path.to_owned()]).collect()
}

#[test]
fn every_key_of_the_status_is_still_there() {
    let (proxy, _servers) = proxy_that_shows_everything();
    let shown = keys(&proxy.status(), "");
    for release in releases() {
        let released = keys(&read(&release, "status.json").parse().unwrap(), "");
        assert_eq!(&released - &shown, BTreeSet::new(), "{release:?}");
    }
}

/// The commands and flags that a command's help lists, as against those that it only mentions.
fn listed_in_help(command: &[&str]) -> BTreeSet<String> {
    let output = plumbline().args(command).arg("--help").output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    let help = String::from_utf8(output.stdout).unwrap();
    let names = help.lines().filter(|line| line.starts_with("  ")).filter_map(|line| {
        line.split_whitespace().find(|word| !word.ends_with(',')).map(str::to_owned)
    });
    names.collect()
}

#[test]
fn every_command_and_flag_is_still_in_the_help() {
    for release in releases() {
        for line in read(&release, "commands.txt").lines() {
            let (flags, command): (Vec<_>, Vec<_>) =
                line.split(' ').partition(|word| word.starts_with("--"));
            let (name, parent) = command.split_last().unwrap();
            assert!(listed_in_help(parent).contains(*name), "{release:?}: {command:?}");
            let listed = listed_in_help(&command);
            for flag in flags {
                assert!(listed.contains(flag), "{release:?}: {command:?} {flag}");
            }
        }
    }
}
