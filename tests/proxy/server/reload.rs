//! The configuration changes under a running proxy.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use plumbline_test_support::*;
use rustix::process::Signal;
use serde_json::json;

fn mode(proxy: &Proxy) -> String {
    proxy.status()["mode"].as_str().unwrap().to_owned()
}

#[test]
fn modes_switch_by_reload_and_each_does_what_it_says() {
    let (a, b) = (scripted_backend(looping()), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "mode = 'bypass'");
    let file = proxy.config();
    for (mode, is_rescued, loops) in
        [("observe", false, 1), ("guard", true, 2), ("bypass", false, 2)]
    {
        proxy.reload(&file.replace("bypass", mode));
        let answer = proxy.chat(streamed(json!({}))).stream();
        assert_eq!(answer.content() == STORY, is_rescued, "{mode}");
        proxy.expect_metric("loops_total", &["level=suspect"], loops);
    }
}

#[test]
fn an_open_stream_outlives_its_backends_removal_and_is_still_rescued() {
    let a = scripted_backend(Script::of(STORY).fails_after(5, Fault::Stall));
    let (b, c) = (healthy_backend(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let mut live = proxy.begin(streamed(json!({})));
    live.until("The");
    proxy.reload(&backend_entry("c", &c, ""));
    proxy.wait_for_states(&["healthy"]);
    assert_eq!(proxy.chat(whole(json!({}))).whole().content(), STORY);
    assert_eq!(c.calls().len(), 1);

    a.crash();
    assert_eq!((live.finish().stream().content(), b.calls().len()), (STORY, 1));
}

#[test]
fn a_bad_file_changes_nothing_until_it_is_mended() {
    let a = healthy_backend();
    let proxy = Proxy::in_front_of(&[&a], "");
    let good = proxy.config();
    let no_model = format!("mode = 'observe'\n{good}\n[model]\nsource = '/no/such/folder'");
    for bad in
        [&format!("mode = 'observe'\nnudge = 1\n{good}"), "mode = 'observe'", "[[", &no_model]
    {
        proxy.reload(bad);
        assert_eq!(
            (proxy.metric("config_valid", &[]), mode(&proxy).as_str()),
            (0, "guard"),
            "{bad}"
        );
        assert_eq!(proxy.chat(whole(json!({}))).whole().content(), STORY);
    }
    proxy.logged("no/such/folder");
    proxy.reload(&format!("\u{feff}mode = 'observe'\n{good}").replace('\n', "\r\n"));
    assert_eq!((proxy.metric("config_valid", &[]), mode(&proxy).as_str()), (1, "observe"));
}

#[test]
fn a_config_maps_symlink_swap_is_noticed_without_a_signal() {
    let a = healthy_backend();
    let mount = tempfile::tempdir().unwrap();
    let publish = |version: &str, mode: &str| {
        let folder = mount.path().join(version);
        fs::create_dir(&folder).unwrap();
        fs::write(
            folder.join("f.toml"),
            format!("mode = '{mode}'\n{}", backend_entry("a", &a, "")),
        )
        .unwrap();
        symlink(version, mount.path().join("..data_tmp")).unwrap();
        fs::rename(mount.path().join("..data_tmp"), mount.path().join("..data")).unwrap();
    };
    publish("..1", "observe");
    let file = mount.path().join("f.toml");
    symlink("..data/f.toml", &file).unwrap();
    let proxy = Proxy::start("", &["--config", file.to_str().unwrap()]);
    for (version, wanted) in [("..2", "guard"), ("..3", "bypass")] {
        publish(version, wanted);
        wait_until(wanted, || mode(&proxy) == wanted);
    }
    proxy.expect_metric("config_reloads_total", &[], 2);
}

#[test]
fn a_rotated_key_file_takes_effect_and_the_backend_stays_admitted() {
    let a = healthy_backend();
    let folder = tempfile::tempdir().unwrap();
    let key = folder.path().join("key");
    fs::write(&key, "old\n").unwrap();
    let secret = format!("{{ file = '{}' }}", key.display());
    let file =
        format!("client_keys = [{secret}]\n{}probe_key = {secret}", backend_entry("a", &a, ""));
    let proxy = Proxy::start(&file, &[]);
    proxy.wait_for_states(&["healthy"]);
    let status = |key| proxy.chat_with(&[("authorization", key)], whole(json!({}))).status;
    assert_eq!((status("Bearer old"), status("Bearer new")), (200, 401));

    fs::write(&key, "new\n").unwrap();
    wait_until("the new key opens", || status("Bearer new") == 200);
    assert_eq!((status("Bearer old"), proxy.metric("exams_total", &[])), (401, 1));
}

#[test]
fn a_model_added_by_reload_is_probed_for_and_then_enforced() {
    let a = MockBackend::new(Trtllm).start();
    let proxy = Proxy::in_front_of(&[&a], "canonicalize.mode = 'enforce'");
    let model = Model::chatml();
    proxy.reload(&format!("{}\n{}", model.config(), proxy.config()));
    wait_until("ids are sent", || {
        assert_eq!(proxy.chat(whole(json!({}))).whole().content(), STORY);
        a.last_call().is_forced
    });
}

#[test]
fn a_rule_keeps_a_tenant_off_a_backend_for_rescues_too() {
    let a = scripted_backend(cut_after(5));
    let b = healthy_backend();
    let proxy = Proxy::in_front_of(&[&a, &b], "");
    let rule = |team: &str, backend: &str| {
        format!("[[rules]]\nwhen = 'headers[\"x-team\"] == \"{team}\"'\nbackends = ['{backend}']\n")
    };
    proxy.reload(&(proxy.config() + &rule("private", "a") + &rule("spare", "b")));
    let ask = |team| proxy.chat_with(&[("x-team", team)], streamed(json!({}))).stream();

    assert!(ask("private").error.is_some());
    assert_eq!(b.calls().len(), 0);
    let answer = ask("spare");
    assert_eq!((answer.content(), answer.rescued.as_deref(), a.calls().len()), (STORY, None, 1));
    assert_eq!(ask("other").content(), STORY);

    a.crash();
    assert_eq!(proxy.chat_with(&[("x-team", "private")], whole(json!({}))).status, 502);
    assert_eq!(b.calls().len(), 2);
}

/// Its certificates are watched for as long as anything holds a configuration.
#[test]
fn neither_the_shadow_nor_a_removed_backends_evidence_keeps_an_old_configuration() {
    let (good, bad, spare) =
        (Reference::healthy(), Reference::divergent(), MockBackend::new(Vllm).down());
    let ca = CertificateAuthority::generate();
    let serving = |url: &str| {
        format!(
            "model.source = {:?}\nshadow.url = '{}'\nshadow.sample = 1\n\
            admission.enabled = false\n[[backends]]\nname = 'a'\nurl = '{url}'\n",
            good.folder.path(),
            good.url,
        )
    };
    let fallback = backend_entry("spare", &spare, "").replace("http:", "https:")
        + &format!("role = 'fallback'\ntls.ca = {:?}\n", ca.path());
    let proxy = Proxy::start(&(serving(&bad.url) + &fallback), &[]);
    wait_until("it is admitted", || proxy.states()[0] == "healthy");
    proxy.expect_metric("shadow_reference_up", &[], 1);
    send_until(&proxy, || convictions(&proxy) > 0);
    fs::write(ca.path(), "").unwrap();
    wait_until("the CA is missed", || proxy.metric("certificates_valid", &[]) == 0);

    proxy.reload(&serving(&good.url));
    proxy.expect_metric("certificates_valid", &[], 1);
}

#[test]
fn a_configuration_from_a_pipe_stays_in_force() {
    let (a, folder) = (healthy_backend(), tempfile::tempdir().unwrap());
    let pipe = folder.path().join("pipe");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let writing = pipe.clone();
    std::thread::spawn(move || fs::write(writing, "client_keys = ['tenant']"));
    let proxy = Proxy::start("", &["--config", pipe.to_str().unwrap(), "--backend", &a.url()]);
    proxy.signal(Signal::HUP);
    proxy.logged("can't be reloaded");
    assert_eq!(proxy.chat(whole(json!({}))).status, 401);
}

#[test]
fn a_backend_that_came_up_in_bypass_is_examined_once_that_ends() {
    let broken =
        MockBackend::new(Vllm).with(|s| s.scripts_all_prompts = true).script(looping()).start();
    let proxy = Proxy::in_front_of(&[&broken], "mode = 'bypass'");
    assert_eq!(proxy.states(), ["healthy"]);
    proxy.reload(&proxy.config().replace("bypass", "guard"));
    proxy.wait_for_states(&["ejected"]);
}
