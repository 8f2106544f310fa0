//! Several proxies on one state folder.

use std::fs::File;

use plumbline_test_support::*;
use serde_json::json;
use tempfile::TempDir;

fn two_replicas(old: &RunningBackend, new: &RunningBackend) -> (TempDir, [Proxy; 2]) {
    let folder = tempfile::tempdir().unwrap();
    let config = rollout_config(old, new, &format!("state_dir = {:?}\n", folder.path()));
    (folder, [0; 2].map(|_| Proxy::probed(&config)))
}

fn all_come_to(proxies: &[Proxy], state: &str) {
    let has_come =
        |proxy: &Proxy| proxy.rollout()["state"] == state && proxy.rollout()["saved"] == true;
    wait_until(state, || proxies.iter().all(has_come));
}

#[test]
fn each_follows_the_others_decisions() {
    let (old, new) = (healthy_backend(), healthy_backend());
    let (_folder, proxies) = two_replicas(&old, &new);
    for (at, verb, state) in
        [(0, "promote", "promoted"), (1, "rollback", "rolled_back"), (0, "promote", "promoted")]
    {
        proxies[at].command(&[verb]).unwrap();
        all_come_to(&proxies, state);
        let before = new.call_count();
        proxies[1 - at].assert_serves(1);
        assert_eq!(new.call_count() - before, usize::from(verb == "promote"));
    }
}

#[test]
fn of_two_decisions_at_once_the_rollback_wins() {
    let (old, new) = (healthy_backend(), healthy_backend());
    let (folder, proxies) = two_replicas(&old, &new);
    all_come_to(&proxies, "running");
    let lock = File::open(folder.path().join("rollout.lock")).unwrap();
    lock.lock().unwrap();
    assert!(proxies[0].command(&["rollback"]).unwrap().contains("NOT SAVED"));
    proxies[1].command(&["promote"]).unwrap();
    drop(lock);
    all_come_to(&proxies, "rolled_back");
    assert_eq!(Proxy::probed(&proxies[0].config()).rollout()["state"], "rolled_back");
}

#[test]
fn a_replica_with_an_earlier_canary_neither_loses_its_rollback_nor_erases_the_next() {
    let (old, new) = (healthy_backend(), healthy_backend());
    let (folder, proxies) = two_replicas(&old, &new);
    proxies[0].command(&["rollback"]).unwrap();
    all_come_to(&proxies, "rolled_back");
    proxies[1].reload(&format!("{}revision = '2'", proxies[0].config()));
    assert_eq!(proxies[1].rollout()["state"], "running");
    proxies[1].command(&["rollback"]).unwrap();
    let file = || std::fs::read_to_string(folder.path().join("rollout.json")).unwrap();
    wait_until("it has both", || file().matches("rolled_back").count() == 2);
    for proxy in &proxies {
        assert_eq!(Proxy::probed(&proxy.config()).rollout()["state"], "rolled_back");
    }
}

#[test]
fn orders_reach_every_replica_and_none_undoes_another() {
    let (garbage, b, c, folder) =
        (garbage_backend(), healthy_backend(), healthy_backend(), tempfile::tempdir().unwrap());
    let config = config_with_entries(
        &[(&garbage, ""), (&b, ""), (&c, "")],
        &format!("state_dir = {:?}", folder.path()),
    );
    let proxies = [0; 2].map(|_| Proxy::probed(&config));
    std::thread::scope(|threads| {
        threads.spawn(|| proxies[0].command(&["drain", "b"]).unwrap());
        threads.spawn(|| proxies[1].command(&["eject", "c"]).unwrap());
    });
    proxies.iter().for_each(|proxy| proxy.wait_for_states(&["ejected", "draining", "ejected"]));
    proxies[1].command(&["readmit", "b"]).unwrap();
    proxies[0].command(&["readmit", "a"]).unwrap();
    proxies.iter().for_each(|proxy| proxy.wait_for_states(&["healthy", "healthy", "ejected"]));

    // One that no longer has the backend doesn't lift the order for one that has.
    proxies[0].reload(&config.replace("'c'", "'d'"));
    proxies[0].command(&["drain", "d"]).unwrap();
    let file = || std::fs::read_to_string(folder.path().join("orders.json")).unwrap();
    wait_until("it has both", || file().contains("\"d\"") && file().contains("\"c\""));
    assert_eq!(proxies[1].column("order"), json!([null, null, "eject"]));
}
