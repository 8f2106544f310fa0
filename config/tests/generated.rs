//! Keeps the JSON schema and the reference in `docs/configuration.md` as the types have them.
#![cfg(test)]

use std::fmt::Write;
use std::path::Path;

use plumbline_config::Config;
use serde_json::Value;

const COMMAND: &str = "UPDATE=1 cargo test -p plumbline-config --test generated";

fn keep_fresh(file: &str, generate: impl FnOnce(&str) -> String) {
    let path = Path::new(&std::env::var("CARGO_MANIFEST_DIR").unwrap()).join(file);
    let committed = std::fs::read_to_string(&path).unwrap_or_default().replace("\r\n", "\n");
    let fresh = generate(&committed);
    if std::env::var_os("UPDATE").is_some() {
        std::fs::write(path, fresh).unwrap();
    } else {
        assert!(committed == fresh, "{file} is out of date. Run: {COMMAND}");
    }
}

#[test]
fn the_schema_is_fresh() {
    keep_fresh("plumbline.schema.json", |_| format!("{:#}\n", Config::json_schema()));
}

#[test]
fn the_reference_is_fresh() {
    keep_fresh("../docs/configuration.md", |committed| {
        let mark = format!("<!-- The rest is made from config/src by: {COMMAND} -->\n");
        let (written, _) = committed.split_once(&mark).expect("the page has lost its mark");
        let mut page = format!("{written}{mark}\n### Top level\n\n");
        let root = Config::json_schema();
        table(&mut page, root, |key| !is_section(one(key)));
        for (name, key) in keys(root).filter(|(_, key)| is_section(one(key))) {
            let header =
                if key["type"] == "array" { format!("[[{name}]]") } else { format!("[{name}]") };
            write!(page, "\n### `{header}`\n\n{}\n\n", description(name, key)).unwrap();
            table(&mut page, one(key), |_| true);
        }
        page.replace("(configuration.md#", "(#")
    });
}

fn table(page: &mut String, section: &Value, is_wanted: impl Fn(&Value) -> bool) {
    page.push_str("| key | value | default | |\n|---|---|---|---|\n");
    rows(page, section, "", &is_wanted);
}

fn rows(page: &mut String, section: &Value, prefix: &str, is_wanted: &dyn Fn(&Value) -> bool) {
    for (name, key) in keys(section).filter(|(_, key)| is_wanted(key)) {
        let is_required =
            section["required"].as_array().is_some_and(|all| all.contains(&name.into()));
        let default = match key.get("default") {
            Some(default) => format!("`{}`", default.to_string().replace(',', ", ")),
            None if is_required => "required".into(),
            None => String::new(),
        };
        // A table whose keys are explained elsewhere gets one row.
        let has_rows = is_section(key) && keys(key).all(|(_, it)| it.get("description").is_some());
        let mut words = description(name, key);
        if has_rows && !words.starts_with("As in") {
            writeln!(page, "| `{prefix}{name}` | table | | {words} |").unwrap();
            rows(page, key, &format!("{prefix}{name}."), &|_| true);
            continue;
        }
        if is_section(key) {
            let names = Vec::from_iter(keys(key).map(|(name, _)| format!("`{name}`")));
            write!(words, " Its keys are {}.", names.join(", ")).unwrap();
        }
        for choice in key["oneOf"].as_array().into_iter().flatten() {
            write!(words, "<br>`{}`: {}", choice["const"], description(name, choice)).unwrap();
        }
        writeln!(page, "| `{prefix}{name}` | {} | {default} | {words} |", kind(key)).unwrap();
    }
}

fn kind(key: &Value) -> String {
    if let Some(words) = key["enum"].as_array() {
        return Vec::from_iter(words.iter().map(|word| format!("`{word}`"))).join(", ");
    }
    match (key["title"].as_str(), key["type"].as_str()) {
        (Some(title), _) => title.into(),
        (_, Some("array")) => format!("list of {}s", kind(&key["items"])),
        (_, Some("object")) => "table".into(),
        (_, Some("string")) => "text".into(),
        (_, Some(other)) => other.into(),
        (_, None) => "word".into(),
    }
}

/// The first paragraph.
fn description(name: &str, key: &Value) -> String {
    let text = key["description"].as_str().unwrap_or_else(|| panic!("`{name}` has no doc comment"));
    text.lines().next().unwrap_or_default().replace('|', "\\|")
}

fn keys(section: &Value) -> impl Iterator<Item = (&str, &Value)> {
    let keys = section["properties"].as_object().into_iter().flatten();
    keys.map(|(name, key)| (name.as_str(), key))
}

fn one(key: &Value) -> &Value {
    key.get("items").unwrap_or(key)
}

fn is_section(key: &Value) -> bool {
    key.get("properties").is_some()
}
