//! `model.deferred`: the engine downloads the model's files after the proxy has started.

use std::fs;
use std::path::Path;

use plumbline_test_support::*;
use serde_json::json;

fn deferred(folder: &Path) -> String {
    format!("model.source = {folder:?}\nmodel.deferred = true\nshadow.sample = 0\n")
}

fn download(model: &Model, folder: &Path) {
    for file in fs::read_dir(model.path()).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.join(file.file_name())).unwrap();
    }
}

#[test]
fn half_a_download_is_not_read_and_the_first_request_is_checked() {
    let (model, folder) = (Model::chatml(), tempfile::tempdir().unwrap());
    download(&model, folder.path());
    // What transformers reads in preference, once it is there.
    let template = folder.path().join("chat_template.jinja");
    fs::write(&template, "not yet the template").unwrap();
    let a = MockBackend::new(Vllm).with(|a| a.model = model.clone()).down();
    let proxy = Proxy::in_front_of(&[&a], &deferred(folder.path()));
    proxy.reload(&format!("guard.nudge = false\n{}", proxy.config()));
    assert_eq!(proxy.metric("config_reloads_total", &["result=refused"]), 0);

    fs::remove_file(template).unwrap();
    download(&model, folder.path());
    a.come_up();
    wait_until("it is ready", || proxy.admin("/readyz").status == 200);
    proxy.chat(whole(json!({}))).whole();

    proxy.expect_metric("prompt_checks_total", &["result=same"], 1);
}

#[test]
fn files_that_are_missing_cost_only_the_checks_until_they_come() {
    let (model, folder) = (Model::chatml(), tempfile::tempdir().unwrap());
    let a = MockBackend::new(Vllm).with(|a| a.model = model.clone()).start();
    let proxy = Proxy::in_front_of(&[&a], &deferred(folder.path()));
    proxy.logged("cannot read the model yet");
    proxy.chat(whole(json!({}))).whole();

    download(&model, folder.path());
    // Sooner than the next try by itself.
    proxy.reload(&proxy.config());
    proxy.logged("the model's files are loaded");
    proxy.chat(whole(json!({}))).whole();

    proxy.expect_metric("prompt_checks_total", &[], 1);
}
