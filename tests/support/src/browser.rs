//! Chromium, for what a page really becomes.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

/// The document at `url`, once it has been loaded.
pub fn dom_in_browser(url: &str) -> String {
    let (profile, mut chromium) = (tempfile::tempdir().unwrap(), Command::new("chromium"));
    chromium.args([
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
    ]);
    chromium.args(["--disable-quic", "--disable-component-update", "--disable-sync", "--dump-dom"]);
    // Its sandbox doesn't start for root.
    if profile.path().metadata().unwrap().uid() == 0 {
        chromium.arg("--no-sandbox");
    }
    chromium.arg(format!("--user-data-dir={}", profile.path().display())).arg(url);
    String::from_utf8(chromium.output().unwrap().stdout).unwrap()
}
