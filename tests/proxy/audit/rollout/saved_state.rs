//! What a rollout remembers through crashes and reloads. A proxy that is dropped is killed.

use std::fs;

use plumbline_test_support::*;
use serde_json::json;
use tempfile::TempDir;

fn remembering(old: &RunningBackend, new: &RunningBackend, settings: &str) -> (TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    let settings = format!("state_dir = {:?}\n{settings}", folder.path());
    (folder, rollout_config(old, new, &settings))
}

#[test]
fn a_decision_survives_a_crash_and_a_reload() {
    let (old, new) = (healthy_backend(), healthy_backend());
    let (_folder, config) = remembering(&old, &new, "rollout.steps = [0.9]");
    for (verb, state, asked) in [("rollback", "rolled_back", 0), ("promote", "promoted", 10)] {
        let proxy = Proxy::probed(&config);
        proxy.command(&[verb]).unwrap();
        wait_until("it is saved", || proxy.rollout()["saved"] == true);
        drop(proxy);

        let proxy = Proxy::probed(&config);
        proxy.reload(&format!("guard.nudge = false\n{config}"));
        proxy.assert_serves(10);
        assert_eq!((&proxy.rollout()["state"], new.calls().len()), (&json!(state), asked));
    }
}

#[test]
fn a_restart_goes_on_at_the_step_that_was_reached() {
    let (old, new) = (healthy_backend(), healthy_backend());
    let steps = format!("{QUICK_ROLLOUT}rollout.steps = [0.4, 0.5, 0.5, 0.5]");
    let (_folder, config) = remembering(&old, &new, &steps);
    let proxy = Proxy::probed(&config);
    wait_until("a step is passed", || {
        proxy.assert_serves(1);
        proxy.rollout()["step"] == 2
    });
    wait_until("it is saved", || proxy.rollout()["saved"] == true);
    drop(proxy);
    let rollout = Proxy::probed(&config).rollout();
    assert_eq!((&rollout["step"], &rollout["share"]), (&json!(2), &json!(0.5)));
}

#[test]
fn a_new_name_url_or_revision_starts_afresh() {
    let (old, new, other) = (healthy_backend(), healthy_backend(), healthy_backend());
    let (_folder, config) = remembering(&old, &new, "");
    let changed = [
        config.replace("'new'", "'newer'"),
        config.replace(&format!("{}'", new.url()), &format!("{}'", other.url())),
        format!("{config}revision = '2'"),
    ];
    for changed in changed {
        let proxy = Proxy::probed(&config);
        proxy.command(&["eject", "new"]).unwrap();
        proxy.reload(&changed);
        proxy.wait_for_states(&["healthy", "healthy"]);
        assert_eq!(proxy.rollout()["state"], "running");
        proxy.command(&["rollback"]).unwrap();
        drop(proxy);
        assert_eq!(Proxy::probed(&config).rollout()["state"], "running");
    }
}

#[test]
fn a_file_that_cannot_be_read_is_kept_and_keeps_traffic_from_the_canary() {
    for (text, cause) in [(r#"{"version": 1, "sta"#, "EOF"), (r#"{"version": 2}"#, "format 2")] {
        let (old, new) = (healthy_backend(), healthy_backend());
        let (folder, config) = remembering(&old, &new, "rollout.steps = [0.9]");
        let file = folder.path().join("rollout.json");
        fs::write(&file, text).unwrap();
        let proxy = Proxy::probed(&config);
        proxy.assert_serves(10);
        assert!(proxy.rollout()["paused"].as_str().unwrap().contains(cause));
        assert_eq!((new.calls().len(), &*fs::read_to_string(&file).unwrap()), (0, text));

        proxy.command(&["promote"]).unwrap();
        wait_until("it is saved", || proxy.rollout()["saved"] == true);
        let mut files = fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
        assert!(files.any(|path| fs::read_to_string(path).unwrap() == text));
        assert_eq!(Proxy::probed(&config).rollout()["state"], "promoted");
    }
}

#[test]
fn a_folder_that_cannot_be_written_holds_up_no_decision_and_loses_no_file() {
    let (old, new) = (healthy_backend(), healthy_backend());
    let (folder, config) = remembering(&old, &new, "");
    let [file, unfinished] = ["rollout.json", "rollout.tmp"].map(|name| folder.path().join(name));
    let proxy = Proxy::probed(&config);
    wait_until("it is saved", || proxy.rollout()["saved"] == true);
    let before = fs::read(&file).unwrap();

    fs::create_dir(&unfinished).unwrap();
    let text = proxy.command(&["rollback"]).unwrap();
    assert!(text.contains("is rolled back") && text.contains("NOT SAVED"), "{text}");
    proxy.logged("cannot save the rollout");
    assert_eq!(fs::read(&file).unwrap(), before);

    fs::remove_dir(&unfinished).unwrap();
    wait_until("it is saved after all", || proxy.rollout()["saved"] == true);
    assert_eq!(Proxy::probed(&config).rollout()["state"], "rolled_back");
}
