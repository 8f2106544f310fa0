//! Good files, however they were saved and wherever they lie.

use std::path::Path;

use plumbline_config::{BaseUrl, Config};

use crate::{BACKEND, load};

const EXAMPLES: [&str; 3] = [
    include_str!("../../examples/plumbline.toml"),
    include_str!("../../examples/canary.toml"),
    include_str!("every_section.toml"),
];

fn syntax_only(text: &str) -> Config {
    let config = Config::parse(text, Path::new("f.toml"), true).unwrap_or_else(|e| panic!("{e}"));
    config.validate().unwrap_or_else(|error| panic!("{error}"));
    config
}

#[test]
fn the_examples_read_the_same_when_saved_on_windows() {
    for example in EXAMPLES {
        let saved = format!("\u{feff}\r\n{}", example.replace('\n', "\r\n"));
        let (clean, saved) = (syntax_only(example), syntax_only(&saved));
        assert_eq!(format!("{saved:?}"), format!("{clean:?}"));
        assert_eq!(clean.warnings(), [""; 0]);
    }
}

#[test]
fn each_default_in_the_schema_is_what_an_empty_file_gets() {
    let mut text = String::new();
    for (name, key) in Config::json_schema()["properties"].as_object().unwrap() {
        let inner = key["properties"].as_object().into_iter().flatten();
        let inner = inner.map(|(inner, key)| (format!("{name}.{inner}"), key));
        let is_optional = key.get("required").is_some();
        for (name, key) in inner.filter(|_| !is_optional).chain([(name.clone(), key)]) {
            text.extend(key.get("default").map(|default| format!("{name} = {default}\n")));
        }
    }
    assert!(text.contains("guard.nudge = true") && text.contains("gpu_memory = \"3GiB\""));
    let (stated, empty) = (syntax_only(&(text + BACKEND)), syntax_only(BACKEND));
    assert_eq!(format!("{stated:?}"), format!("{empty:?}"));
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
fn relative_paths_start_at_the_files_folder() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    for name in ["key", "t.jinja", "p.toml", "ca.pem", "cert.pem", "key.pem"] {
        std::fs::write(at(name), "\u{feff}sesame\r\n").unwrap();
    }
    std::fs::create_dir(at("weights")).unwrap();
    let text = format!(
        "state_dir = 'state'\nclient_keys = [{{ file = 'key' }}]\n\
         tls = {{ cert = 'cert.pem', key = 'key.pem', client_ca = 'ca.pem' }}\n\
         model = {{ source = 'weights', template = 't.jinja', profile = 'p.toml' }}\n\
         shadow.tls.ca = 'ca.pem'\n{BACKEND}tls.ca = 'ca.pem'"
    );
    std::fs::write(at("f.toml"), text).unwrap();

    let config = Config::load(&at("f.toml")).unwrap_or_else(|error| panic!("{error}"));
    assert_eq!(config.client_keys[0].key.expose(), "sesame");
    assert_eq!(config.files(), ["key", "t.jinja", "p.toml"].map(at));
    assert_eq!(config.state_dir, Some(at("state")));
    let (tls, model) = (config.tls.unwrap(), config.model.unwrap());
    assert_eq!(
        [tls.cert, tls.key, tls.client_ca.unwrap()],
        ["cert.pem", "key.pem", "ca.pem"].map(at)
    );
    assert_eq!(config.backends[0].tls, config.shadow.tls);
    assert_eq!(config.shadow.tls.unwrap().ca, Some(at("ca.pem")));
    assert_eq!(
        [model.source, model.profile.unwrap()].map(std::path::PathBuf::from),
        ["weights", "p.toml"].map(at)
    );
}

#[test]
fn names_of_models_and_profiles_are_not_paths() {
    let text =
        format!("model = {{ source = 'org/model', profile = 'hunyuan-image-3' }}\n{BACKEND}");
    let config = Config::parse(&text, Path::new("/etc/plumbline/f.toml"), false).unwrap();
    let model = config.model.unwrap();
    assert_eq!((&*model.source, model.profile.as_deref()), ("org/model", Some("hunyuan-image-3")));
}

#[test]
fn syntax_only_needs_nothing_outside_the_file() {
    let report = load(EXAMPLES[1]).unwrap_err();
    for absent in ["PLUMBLINE_ADMIN_TOKEN is not set", "secrets/client-key", "secrets/ca.pem"] {
        assert!(report.contains(absent), "{report}");
    }
    syntax_only(&format!("listen = 'pod.invalid:80'\n{BACKEND}"));
}
