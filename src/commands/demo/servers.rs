//! The demo's two servers: the model as it is, and the same weights with a wrong RoPE base and
//! no tool parser.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};
use plumbline_canonicalizer::ModelFiles;
use serde_json::json;
use tempfile::TempDir;

/// The sort of mistake that a misread config makes.
const ROPE_ERROR_FACTOR: f64 = 100.0;
/// What transformers assumes if the config names none.
const DEFAULT_ROPE_BASE: f64 = 10_000.0;

pub struct Servers {
    pub healthy: Server,
    pub faulty: Server,
    pub right_base: f64,
    pub wrong_base: f64,
    _faulty_files: TempDir,
}

/// A `plumbline reference` that lives as long as this value, and never longer than this process.
pub struct Server {
    pub url: String,
    process: Child,
}

impl Servers {
    pub fn start(program: &Path, model: &str) -> Result<Self> {
        let files = ModelFiles::open(model)?;
        let (Some(config_path), Some(mut config)) =
            (files.get("config.json")?, files.json("config.json")?)
        else {
            bail!("{model} has no config.json");
        };
        // It downloads whatever is missing, which the faulty copy then links to.
        let healthy = Server::start(program, model.as_ref(), model, &["--parse-calls"])?;

        let rope = if config["rope_parameters"].is_object() {
            &mut config["rope_parameters"]
        } else {
            &mut config
        };
        let right_base = rope["rope_theta"].as_f64().unwrap_or(DEFAULT_ROPE_BASE);
        let wrong_base = right_base / ROPE_ERROR_FACTOR;
        let rope =
            rope.as_object_mut().with_context(|| format!("{model} has a malformed config.json"))?;
        rope.insert("rope_theta".into(), json!(wrong_base));

        let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
        let source = std::path::absolute(&config_path)?;
        for entry in source.parent().context("config.json is in no folder")?.read_dir()? {
            let entry = entry?;
            if entry.file_name() != "config.json" {
                std::os::unix::fs::symlink(entry.path(), folder.path().join(entry.file_name()))?;
            }
        }
        std::fs::write(folder.path().join("config.json"), config.to_string())?;
        let faulty = Server::start(program, folder.path(), model, &[])?;
        Ok(Self { healthy, faulty, right_base, wrong_base, _faulty_files: folder })
    }
}

impl Server {
    fn start(program: &Path, model: &Path, name: &str, flags: &[&str]) -> Result<Self> {
        let mut command = Command::new(program);
        command.args(["reference", "--supervised", "--device=cpu", "--listen=127.0.0.1:0"]);
        command.arg("--served-model-name").arg(name).arg("--model").arg(model).args(flags);
        if std::env::var_os("PLUMBLINE_LOG").is_none() {
            command.env("PLUMBLINE_LOG", "warn");
        }
        let process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut server = Self { url: String::new(), process };
        let mut line = String::new();
        BufReader::new(server.process.stdout.take().context("the server has no output")?)
            .read_line(&mut line)?;
        let Some(url) = line.trim_end().strip_prefix("listening on ") else {
            // It has said why on our stderr, and one message is enough.
            if server.process.wait()?.code() == Some(2) {
                std::process::exit(2);
            }
            bail!("the server for {} stopped before it was ready", model.display());
        };
        server.url = url.to_owned();
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
