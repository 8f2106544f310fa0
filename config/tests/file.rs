//! Configuration files, read through the public API.
#![cfg(test)]

use http::HeaderMap;
use plumbline_config::{BaseUrl, Config, OnLoop, RequestFacts};

const EXAMPLE: &str = include_str!("../examples/plumbline.toml");
const BACKEND: &str = "[[backends]]\nurl = 'http://127.0.0.1:1'\n";

fn load(text: &str) -> Result<Config, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let config = Config::load(file.path()).map_err(|error| error.to_string())?;
    config.validate().map_err(|error| error.to_string())?;
    Ok(config)
}

#[test]
fn a_file_saved_on_windows_reads_the_same() {
    let saved = format!("\u{feff}\r\n{}", EXAMPLE.replace('\n', "\r\n"));
    let (clean, saved) = (load(EXAMPLE).unwrap(), load(&saved).unwrap());
    assert_eq!(format!("{:?}", saved.backends), format!("{:?}", clean.backends));
    assert_eq!(saved.shadow.gpu_memory, Some(3 << 30));
    assert!(saved.warnings().is_empty());
}

#[test]
fn rules_apply_in_order_and_a_missing_header_is_false() {
    let later = "[[rules]]\nwhen = 'images > 3 && temperature < 1'\nshadow.sample = 1";
    let config = load(&format!("{EXAMPLE}\n{later}")).unwrap();
    let mut headers = HeaderMap::new();
    let plan = |images, headers: &HeaderMap| {
        config.plan(&RequestFacts { images, headers: Some(headers), ..Default::default() })
    };
    assert_eq!(plan(1, &headers).sample, 0.01);
    headers.insert("x-team", "ocr".parse().unwrap());
    assert_eq!([0, 1, 4].map(|images| plan(images, &headers).sample), [0.01, 0.2, 1.0]);
    assert_eq!(plan(0, &headers).guard.on_loop, OnLoop::Failover);
    headers.insert("user-agent", "loadgen/2".parse().unwrap());
    assert_eq!(plan(0, &headers).guard.on_loop, OnLoop::Off);
}

#[test]
fn a_url_may_end_as_clients_write_it() {
    for url in ["http://host:1", "http://host:1/", "http://host:1/v1", " http://host:1/v1/ "] {
        let url: BaseUrl = url.parse().unwrap();
        assert_eq!(url.join("/v1/models").unwrap(), "http://host:1/v1/models");
    }
    let behind_gateway: BaseUrl = "https://host/team/v1".parse().unwrap();
    assert_eq!(behind_gateway.join("/health").unwrap(), "https://host/team/health");
}

#[test]
fn each_mistake_is_named_at_its_line() {
    let deep = format!("[[rules]]\nwhen = '{}true{}'", "(".repeat(500), ")".repeat(500));
    for (text, expected) in [
        ("[guard]\nmax_hodl = '2s'", ":4: unknown field `max_hodl`"),
        ("[guard]\nmax_hold = '2'", ":4: `2` is not a time"),
        ("[guard]\nstall_timeout = '900years'", "longer than a day"),
        ("[shadow]\nsample = 5", ":4: 5 is not a share"),
        ("[shadow]\ngpu_memory = 'lots'", "not a size"),
        ("[[backends]]\nurl = 'host:8000'", "must start with http://"),
        ("[[backends]]\nurl = 'http://host:99999'", "port"),
        (BACKEND, "two backends are named `127.0.0.1:1`"),
        ("api_key = 'secret'", "client_keys"),
        ("probe_key = { env = 'PLUMBLINE_TEST_UNSET' }", "PLUMBLINE_TEST_UNSET is not set"),
        ("[[rules]]\nwhen = 'image > 0'", ":4: unknown variable `image`"),
        ("[[rules]]\nwhen = 'images >'", "not CEL"),
        ("[[rules]]\nwhen = 'images'", "true or false"),
        (&deep, "levels of brackets"),
        ("[model]\nsource = 'm'\ntemplate = 'absent.jinja'", "absent.jinja"),
    ] {
        let error = load(&format!("{BACKEND}{text}")).unwrap_err();
        assert!(error.contains(expected), "{text}: {error}");
    }
    assert!(load("").unwrap_err().contains("no backend serves"));
    assert!(load("version = 2").unwrap_err().contains("format version 2"));
}

#[test]
fn errors_do_not_repeat_credentials() {
    for line in ["probe_key = 'hunter2 '2", "[[backends]]\nurl = 'http://me:hunter2@host'"] {
        assert!(!load(&format!("{BACKEND}{line}")).unwrap_err().contains("hunter2"));
    }
}
