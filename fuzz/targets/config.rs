//! A configuration file.
#![no_main]

use std::path::Path;

use plumbline_config::Config;

const SECRET: &str = "hunter2-hunter2";

/// Without looking up the variables, files and hosts that the fuzzer makes up.
fn read(text: &str) -> Result<Config, String> {
    let config = Config::parse(text, Path::new("f.toml"), true).map_err(|e| e.to_string())?;
    config.validate().map_err(|error| error.to_string())?;
    Ok(config)
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    if text.contains("hunter") {
        return;
    }
    let text = format!("admin_token = '{SECRET}'\n{text}");
    let result = read(&text);
    assert!(!format!("{result:?}").contains(SECRET));
    if let Err(report) = &result {
        assert!(!report.contains(['\u{1b}', '\r', '\0']), "a terminal would act on {report:?}");
        assert!(report.contains("f.toml"), "{report:?} names no place");
    }
    if !text.contains('\r') {
        let on_windows = read(&format!("\u{feff}{}", text.replace('\n', "\r\n")));
        assert_eq!(on_windows.is_ok(), result.is_ok());
    }
});
