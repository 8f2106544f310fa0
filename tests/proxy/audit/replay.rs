//! `plumbline replay`.

use std::fs;
use std::path::Path;
use std::time::Duration;

use plumbline_test_support::*;
use serde_json::{Value, json};

/// The exit code, the JSON report and stderr.
fn replay(file: &Path, urls: &[String], flags: &[&str]) -> (i32, Value, String) {
    let mut command = plumbline();
    command.args(["replay", "--json"]).args(flags).arg(file);
    for (name, url) in ["old", "new", "third"].iter().zip(urls) {
        command.arg(format!("--backend={name}={url}"));
    }
    let output = command.output().unwrap();
    let report = serde_json::from_slice(&output.stdout).unwrap_or_default();
    (output.status.code().unwrap(), report, String::from_utf8(output.stderr).unwrap())
}

fn saved(rows: impl IntoIterator<Item = Value>) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, String::from_iter(rows.into_iter().map(|row| format!("{row}\n")))).unwrap();
    file
}

fn worse(comparison: &Value) -> Vec<&str> {
    let measures = comparison["measures"].as_array().unwrap().iter();
    measures.filter(|it| it["worse"] == true).map(|it| it["name"].as_str().unwrap()).collect()
}

#[test]
fn each_kind_of_regression_is_named_and_an_equal_server_passes() {
    let file = saved((0..12).map(|at| {
        request(
            [CHAT, RESPONSES][at % 2],
            json!({"stream": at % 3 == 0, "tools": tools([CHAT, RESPONSES][at % 2])}),
        )
    }));
    let (old, equal) = (healthy_backend(), healthy_backend());
    let slow = MockBackend::new(Vllm).script_by(|_| {
        std::thread::sleep(Duration::from_secs(1));
        Script::of(STORY)
    });
    for (new, name) in [
        (scripted_backend(looping()), "loops"),
        (scripted_backend(Script::of("<function=log>{}</function>")), "broken"),
        (scripted_backend(Script::fails(Fault::Status(500))), "errors"),
        (scripted_backend(Script::of("He lit it.")), "length"),
        (MockBackend::new(Vllm).with(|it| it.after_message = "\n\n").start(), "prompts"),
        (slow.start(), "latency"),
    ] {
        let (code, report, stderr) = replay(file.path(), &[old.url(), new.url(), equal.url()], &[]);
        assert_eq!((code, &report["replayed"]), (1, &json!(12)), "{name} {stderr}");
        assert!(worse(&report["comparisons"][0]).contains(&name), "{name}: {report:#}");
        assert_eq!(worse(&report["comparisons"][1]), [""; 0], "{report:#}");
    }
    let looper = scripted_backend(looping());
    assert_eq!(
        replay(file.path(), &[looper.url(), equal.url()], &[]).0,
        0,
        "a server that is mended"
    );
    looper.crash();
    assert_eq!(replay(file.path(), &[looper.url(), equal.url()], &[]).0, 2);
}

#[test]
fn wrong_logits_are_found_with_and_without_a_reference() {
    let (healthy, divergent) = (Reference::healthy(), Reference::divergent());
    let file = saved((0..24).map(|number| numbered_request(number, json!({}))));
    let urls = [healthy.url(), divergent.url(), healthy.url()];
    let with_model = [
        "--precision=bf16",
        "--model",
        healthy.folder.path().to_str().unwrap(),
        "--reference",
        &healthy.url,
    ];
    for (flags, name) in [(&with_model[..1], "logprobs"), (&with_model[..], "wrong")] {
        let (code, report, _) = replay(file.path(), &urls, flags);
        assert!(code == 1 && worse(&report["comparisons"][0]).contains(&name), "{report:#}");
        assert!(!worse(&report["comparisons"][1]).contains(&name), "{report:#}");
    }
    let (_, mended, _) = replay(file.path(), &[divergent.url(), healthy.url()], &with_model);
    assert!(!worse(&mended["comparisons"][0]).contains(&"logprobs"), "{mended:#}");
}

#[test]
fn every_kind_of_file_gives_the_same_requests() {
    let (old, new, folder) = (healthy_backend(), healthy_backend(), tempfile::tempdir().unwrap());
    let requests = TEXT_APIS.map(|route| {
        (
            route,
            request(
                route,
                if route == MESSAGES { json!({"system": "Be brief."}) } else { json!({}) },
            ),
        )
    });
    let bodies = Vec::from_iter(requests.iter().map(|it| &it.1));
    let lines = |row: &dyn Fn(&str, &Value) -> Value| {
        String::from_iter(
            requests.iter().map(|(route, body)| format!("{}\r\n\r\n", row(route, body))),
        )
    };
    let texts = [
        format!("\u{feff}{}", lines(&|_, body| body.clone())),
        lines(
            &|route, body| json!({"custom_id": "c", "method": "POST", "url": route, "body": merged(body.clone(), json!({"model": "gpt-4o"}))}),
        ),
        json!(bodies).to_string(),
        format!("{:#}", json!(bodies)),
        String::from_iter(bodies.iter().map(|body| format!("{body:#}\n"))),
    ];
    fs::create_dir(folder.path().join("incidents")).unwrap();
    for (number, (route, body)) in requests.iter().enumerate() {
        let incident = json!({"version": 2, "kind": "loop", "route": route, "request": body});
        fs::write(folder.path().join(format!("incidents/{number}.json")), format!("{incident:#}"))
            .unwrap();
    }
    let files = texts.iter().enumerate().map(|(number, text)| {
        let file = folder.path().join(number.to_string());
        fs::write(&file, text).unwrap();
        file
    });
    for (round, file) in (1..).zip(files.chain([folder.path().to_owned()])) {
        let (code, report, stderr) = replay(&file, &[old.url(), new.url()], &[]);
        assert_eq!((code, &report["answered"]), (0, &json!(4)), "{file:?} {stderr} {report}");
        let is_replayed = |sent: &&Value| sent.to_string().contains("lighthouse");
        let sent = [RESPONSES, MESSAGES]
            .map(|route| new.requests_to(route).iter().filter(is_replayed).count());
        assert_eq!(sent, [round; 2]);
    }
    assert!(new.requests_to(RESPONSES).iter().all(|sent| sent["store"] == false));
}

#[test]
fn side_effects_are_never_replayed_and_a_bad_row_costs_only_itself() {
    let (old, new) = (healthy_backend(), healthy_backend());
    let file = saved([
        request(
            RESPONSES,
            json!({"input": "launch", "tools": [{"type": "mcp", "server_url": "x"}]}),
        ),
        request(RESPONSES, json!({"input": "launch", "background": true})),
        json!({"messages": [{"role": "user", "content": "launch"}], "mcp_servers": [{}]}),
        json!({"custom_id": "c", "url": "/v1/files", "body": {"prompt": "launch"}}),
        json!({"version": 2, "kind": "loop"}),
        json!("launch"),
        whole(json!({})),
    ]);
    let (code, report, stderr) = replay(file.path(), &[old.url(), new.url()], &[]);
    assert_eq!((code, &report["replayed"]), (2, &json!(1)));
    assert_eq!(
        report["skipped"],
        json!({"bad_row": 1, "not_kept": 1, "other_route": 1, "side_effects": 3})
    );
    assert!(stderr.contains("line 6: it is not a JSON object"), "{stderr}");
    assert!(
        [old, new]
            .iter()
            .flat_map(RunningBackend::requests)
            .all(|it| !String::from_utf8_lossy(&it.body).contains("launch"))
    );
}

#[test]
fn the_page_and_the_text_show_the_worst_examples_side_by_side() {
    let (old, new) =
        (healthy_backend(), scripted_backend(Script::looping("<script>", BEFORE_LOOP)));
    let (file, page) = (saved(vec![whole(json!({})); 3]), tempfile::NamedTempFile::new().unwrap());
    let mut command = plumbline();
    command
        .args(["replay", "-", "--backend", &old.url(), "--backend", &new.url(), "--html"])
        .arg(page.path());
    let output = command.stdin(fs::File::open(&file).unwrap()).output().unwrap();
    let (text, page) =
        (String::from_utf8(output.stdout).unwrap(), fs::read_to_string(page).unwrap());
    assert!(output.status.code() == Some(1) && text.contains("|  <script>The keeper"), "{text}");
    assert!(
        page.contains("lamp burned")
            && page.contains("&lt;script&gt;")
            && !page.contains("<script")
    );
}

#[test]
fn scan_reads_a_saved_response_of_any_api_and_not_its_framing() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (script, code) in [(Script::of(story_with_reasoning()), 0), (looping(), 1)] {
        let server = scripted_backend(script);
        let proxy = Proxy::in_front_of(
            &[&server],
            &format!("{NO_ADMISSION}mode = 'observe'\nincidents.keep_requests = true"),
        );
        let replies = TEXT_APIS.into_iter().flat_map(|route| {
            [true, false].map(|stream| proxy.post(route, json!({"stream": stream})).text())
        });
        let mut texts: Vec<String> = replies.collect();
        let body: Value = texts[1].parse().unwrap();
        texts.push(format!(
            "{0}\n{0}\n",
            json!({"custom_id": "c", "response": {"status_code": 200, "body": body}})
        ));
        texts.push(format!("{:#}", json!([{"request": whole(json!({})), "response": body}])));
        texts.push(texts[0].replace("\n\n", "\r\n").repeat(3));
        texts.extend(proxy.incidents(8 * code as usize).first().map(|it| format!("{it:#}")));
        for text in texts {
            fs::write(&file, &text).unwrap();
            for flags in [&[][..], &["--jsonl"]] {
                let output = plumbline().arg("scan").args(flags).arg(file.path()).output().unwrap();
                assert_eq!(output.status.code(), Some(code), "{flags:?} {:.300}: {output:?}", text);
                assert!(String::from_utf8_lossy(&output.stdout).contains("content"), "{output:?}");
            }
        }
    }
}
