//! Configuration files, read through the public API.
#![cfg(test)]

mod mistakes;
mod reading;
mod rules;
mod secrets;
mod unread;

use std::path::Path;

use plumbline_config::Config;

/// Two lines, so what follows starts at line 3.
const BACKEND: &str = "[[backends]]\nurl = 'http://127.0.0.1:1'\n";

fn load(text: &str) -> Result<Config, String> {
    let config = Config::parse(text, Path::new("f.toml"), false).map_err(|e| e.to_string())?;
    config.validate().map_err(|error| error.to_string())?;
    Ok(config)
}

/// The line and the text of each mistake.
fn mistakes(text: &str) -> Vec<(usize, String)> {
    let report = load(text).unwrap_err();
    let line = |block: &str| block.split_once("f.toml:")?.1.split([':', '\n']).next()?.parse().ok();
    report.split("\n\n").map(|block| (line(block).unwrap_or(0), block.to_owned())).collect()
}
