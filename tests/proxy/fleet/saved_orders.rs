//! Orders last through a restart of the proxy. A proxy that is dropped is killed.

use std::fs;

use plumbline_test_support::*;
use serde_json::json;
use tempfile::TempDir;

fn remembering(a: &RunningBackend, b: &RunningBackend, b_entry: &str) -> (TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    let settings = format!("state_dir = {:?}\nshutdown.delay = '0s'", folder.path());
    (folder, config_with_entries(&[(a, ""), (b, b_entry)], &settings))
}

/// Gives an order, and waits for a disk that is slower than the proxy waits for.
fn order(proxy: &Proxy, verb: &str, name: &str) {
    proxy.command(&[verb, name]).unwrap();
    wait_until("it is saved", || proxy.status()["orders"]["saved"] == true);
}

#[test]
fn an_order_holds_from_the_first_request_after_a_crash_until_it_is_lifted() {
    for verb in ["drain", "eject"] {
        let (a, b) = (healthy_backend(), healthy_backend());
        let (_folder, config) = remembering(&a, &b, "");
        order(&Proxy::probed(&config), verb, "a");

        let proxy = Proxy::start(&config, &[]);
        proxy.assert_serves(4);
        assert_eq!((proxy.column("order"), a.call_count()), (json!([verb, null]), 0));
        proxy.logged("an order from before the restart stands");
        order(&proxy, "readmit", "a");
        drop(proxy);
        assert_eq!(Proxy::probed(&config).states(), ["healthy", "healthy"]);
    }
}

#[test]
fn a_saved_order_goes_by_name_but_a_new_canary_starts_afresh() {
    let (a, b) = (healthy_backend(), healthy_backend());
    for (role, after_upgrade) in [(FALLBACK, json!("drain")), (CANARY, json!(null))] {
        let (_folder, config) = remembering(&a, &b, role);
        order(&Proxy::probed(&config), "drain", "b");
        assert_eq!(Proxy::start(&config, &[]).column("order")[1], "drain");
        let upgraded = Proxy::start(&format!("{config}revision = '2'"), &[]);
        assert_eq!(upgraded.column("order")[1], after_upgrade);
    }
}

#[test]
fn an_order_goes_when_its_name_leaves_the_file() {
    let (a, b) = (healthy_backend(), healthy_backend());
    let (_folder, config) = remembering(&a, &b, "");
    let renamed = config.replace("'b'", "'c'");
    for by_reload in [true, false] {
        let mut proxy = Proxy::probed(&config);
        order(&proxy, "drain", "b");
        if by_reload {
            proxy.reload(&renamed);
        } else {
            proxy = Proxy::probed(&renamed);
        }
        wait_until("it is saved", || proxy.status()["orders"]["saved"] == true);
        assert_eq!(Proxy::start(&config, &[]).column("order"), json!([null, null]));
    }
}

#[test]
fn a_pods_hooks_leave_no_order_behind() {
    let (a, b) = (healthy_backend(), healthy_backend());
    let (folder, config) = remembering(&a, &b, FALLBACK);
    let mut proxy = Proxy::probed(&config);
    assert_eq!(proxy.admin("/drained").status, 200);
    proxy.stop();
    assert!(!folder.path().join("orders.json").exists());
    assert_eq!(Proxy::probed(&config).admin("/readyz").status, 200);
}

#[test]
fn a_file_that_cannot_be_read_is_reported_and_never_lost() {
    for (text, cause) in [(r#"{"version": 1, "ord"#, "EOF"), (r#"{"version": 2}"#, "format 2")] {
        let (a, b) = (healthy_backend(), healthy_backend());
        let (folder, config) = remembering(&a, &b, "");
        let file = folder.path().join("orders.json");
        fs::write(&file, text).unwrap();
        let proxy = Proxy::probed(&config);
        proxy.reload(&format!("guard.nudge = false\n{config}"));
        proxy.assert_serves(2);
        assert!(proxy.logged("no earlier order").contains(cause));
        assert!(proxy.command(&["status"]).unwrap().contains(cause));
        assert_eq!(fs::read_to_string(&file).unwrap(), text);

        order(&proxy, "drain", "a");
        proxy.logged("is kept aside");
        let mut files = fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
        assert!(files.any(|path| fs::read_to_string(path).unwrap() == text));
        assert_eq!(Proxy::start(&config, &[]).column("order")[0], "drain");
    }
}

#[test]
fn a_folder_that_cannot_be_written_refuses_no_order_and_says_so() {
    let (a, b) = (healthy_backend(), healthy_backend());
    let (folder, config) = remembering(&a, &b, "");
    let unfinished = folder.path().join("orders.tmp");
    fs::create_dir(&unfinished).unwrap();
    let proxy = Proxy::probed(&config);
    assert!(proxy.command(&["drain", "a"]).unwrap().starts_with("a is draining"));
    proxy.logged("cannot save the operator's orders");
    assert!(proxy.command(&["drain", "a"]).unwrap().contains("ORDERS NOT SAVED"));

    fs::remove_dir(&unfinished).unwrap();
    wait_until("it is saved after all", || proxy.status()["orders"]["saved"] == true);
    assert_eq!(Proxy::start(&config, &[]).column("order")[0], "drain");
}
