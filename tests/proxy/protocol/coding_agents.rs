//! Claude Code and Codex themselves finish a task whose answer is cut or loops.
//!
//! Each runs with an empty environment, a dummy key and its other traffic off. It reaches only the proxy.

use std::path::Path;
use std::process::{Command, Output, Stdio};

use plumbline_test_support::*;

const DONE: &str = "The lamp is lit.";
const BEFORE_CALL: &str = "I will look at the lamp and then tell you whether it burns tonight.";

const CODEX_CONFIG: &str = r#"
model = "teller"
model_provider = "proxy"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features = { plugins = false, apps = false, shell_snapshot = false }
[model_providers.proxy]
name = "proxy"
env_key = "DUMMY_KEY"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0
"#;

fn command(program: &str, home: &Path) -> Command {
    let folder = std::env::var("PLUMBLINE_AGENTS").expect("set PLUMBLINE_AGENTS");
    let mut command = Command::new("timeout");
    command.args(["120", &format!("{folder}/node_modules/.bin/{program}")]).env_clear();
    command.env("PATH", std::env::var("PATH").unwrap()).env("HOME", home).env("TMPDIR", home);
    command.current_dir(home).stdin(Stdio::null());
    command
}

fn claude_code(proxy: &Proxy, home: &Path) -> Output {
    let switches = [
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
        "DISABLE_TELEMETRY",
        "DISABLE_ERROR_REPORTING",
        "DISABLE_AUTOUPDATER",
        // Or it would hide a failed rescue by asking again.
        "CLAUDE_CODE_DISABLE_NONSTREAMING_FALLBACK",
    ];
    let mut claude = command("claude", home);
    claude.envs(switches.map(|name| (name, "1"))).env("CLAUDE_CODE_MAX_RETRIES", "0");
    claude.env("ANTHROPIC_BASE_URL", &proxy.url).env("ANTHROPIC_API_KEY", "dummy");
    claude.args(["-p", QUESTION, "--model", MODEL]).output().unwrap()
}

fn codex(proxy: &Proxy, home: &Path) -> Output {
    let config = format!("{CODEX_CONFIG}base_url = \"{}/v1\"", proxy.url);
    std::fs::write(home.join("config.toml"), config).unwrap();
    let mut codex = command("codex", home);
    codex.env("CODEX_HOME", home).env("DUMMY_KEY", "dummy");
    codex
        .args(["exec", "--skip-git-repo-check", "--ephemeral", "-s", "read-only", QUESTION])
        .output()
        .unwrap()
}

/// A model that calls a tool, and is done once it has the result.
fn model(first_turn: Script) -> RunningBackend {
    let has_result = |call: &Call| {
        let body = String::from_utf8_lossy(&call.request.body);
        ["\"tool_use_id\"", "\"function_call_output\"", "\"tool_call_id\""]
            .iter()
            .any(|it| body.contains(it))
    };
    let script =
        move |call: &Call| if has_result(call) { Script::of(DONE) } else { first_turn.clone() };
    MockBackend::new(Vllm).script_by(script).start()
}

fn finishes_its_task(agent: fn(&Proxy, &Path) -> Output, call: &str) {
    let turn =
        format!("<think>\n{THOUGHT}\n</think>\n\n{BEFORE_CALL}<tool_call>{call}</tool_call>");
    for (place, until) in [("reasoning", "stairs"), ("text", "tell you"), ("a call", "echo the")] {
        let start = &turn[..turn.find(until).unwrap() + until.len()];
        // Tags and a call's name are in no delta.
        let name = call.split_inclusive('=').next().unwrap();
        let hidden = ["<think>", "</think>", "<tool_call>", name];
        let shown = hidden.iter().fold(start.to_owned(), |text, it| text.replace(it, ""));
        let steps = Model::chatml().encode(&shown).len();
        let faults = [
            ("cut", Script::of(&turn).fails_after(steps - 1, Fault::Cut)),
            ("loop", Script::looping(start, " and then up the stairs again,")),
        ];
        for (cause, fault) in faults {
            let (a, b) = (model(fault), model(Script::of(&turn)));
            let proxy = Proxy::in_front_of(&[&a, &b], "");
            let output = agent(&proxy, tempfile::tempdir().unwrap().path());
            let said = String::from_utf8_lossy(&output.stdout);
            assert!(
                output.status.success() && said.trim() == DONE,
                "a {cause} in {place}: {output:?}"
            );
            proxy.expect_metric("failovers_total", &[&format!("cause={cause}")], 1);
            assert_eq!(
                proxy.metric("failovers_total", &["method=regenerate"]),
                0,
                "{cause} {place}"
            );
            let history = String::from_utf8_lossy(&a.last_call().request.body).into_owned();
            assert!(history.contains("echo the lamp burns") && history.contains("burns tonight."));
        }
    }
}

#[test]
#[ignore = "needs Claude Code in PLUMBLINE_AGENTS"]
fn agent_claude_code_finishes_its_task() {
    finishes_its_task(claude_code, r#"Bash={"command":"echo the lamp burns"}"#);
}

#[test]
#[ignore = "needs Codex in PLUMBLINE_AGENTS"]
fn agent_codex_finishes_its_task() {
    finishes_its_task(codex, r#"exec_command={"cmd":"echo the lamp burns"}"#);
}
