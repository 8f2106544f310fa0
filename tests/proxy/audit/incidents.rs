//! What incidents hold, how many are kept, and how they are found and replayed.

use std::fs;
use std::path::Path;

use plumbline_test_support::*;
use serde_json::{Value, json};

const KEEP: &str = "incidents.keep_requests = true\n";
const LOST_CALL: &str = "<function=log>{\"steps\": 214}</function>";

fn offline(folder: &Path, words: &[&str]) -> (i32, String) {
    let output =
        plumbline().arg("incidents").args(words).arg("--state-dir").arg(folder).output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

fn gist(incident: &Value) -> String {
    let words = [&incident["kind"], &incident["decision"]["action"]].map(|it| it.as_str().unwrap());
    format!("{} {}", words[0], words[1])
}

#[test]
fn observe_says_what_guard_then_does() {
    let (a, b) = (healthy_backend(), healthy_backend());
    for (script, has_fallback, observed, done) in [
        (looping(), true, "loop move", "rescue move"),
        (looping(), false, "loop steer", "rescue end"),
        (Script::of(LOST_CALL), true, "broken move", "rescue move"),
        (cut_after(5), true, "failure move", "rescue move"),
        (Script::fails(Fault::Status(500)), true, "failure move", "rescue move"),
        (cut_after(5), false, "failure fail", "failure fail"),
    ] {
        a.set_script(script);
        let backends = [&a, &b];
        let rule = format!(
            "{NO_ADMISSION}rules = [{{ when = '\"x-watch\" in headers', mode = 'observe' }}]"
        );
        let proxy = Proxy::in_front_of(&backends[..1 + usize::from(has_fallback)], &rule);
        let request = streamed(json!({"tools": tools(CHAT), "temperature": 0}));
        proxy.chat_with(&[("x-watch", "1")], request.clone());
        proxy.incidents(1);
        proxy.chat(request);
        let incidents = proxy.incidents(2);
        assert_eq!([gist(&incidents[0]), gist(&incidents[1])], [observed, done]);
        assert_eq!([0, 1].map(|at| incidents[at]["decision"]["taken"] == true), [false, true]);
        assert!(!json!(incidents).to_string().contains("keeper"), "{incidents:?}");
    }
}

#[test]
fn a_healthy_answer_and_a_backend_that_is_down_leave_none() {
    let (a, b) = (healthy_backend(), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], KEEP);
    proxy.assert_serves(2);
    a.crash();
    proxy.wait_for_states(&["down", "healthy"]);
    proxy.assert_serves(2);
    proxy.incidents(0);
}

#[test]
fn with_consent_it_has_the_request_and_the_answers_as_written_and_as_delivered() {
    let (a, b) = (scripted_backend(looping()), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a, &b], &format!("{NO_ADMISSION}{KEEP}"));
    let mut count = 0;
    for (route, stream) in TEXT_APIS.into_iter().flat_map(|route| [(route, true), (route, false)]) {
        let reply = proxy.post(route, json!({"stream": stream}));
        count += 1;
        let incident = proxy.incidents(count).pop().unwrap();
        assert_eq!(incident["request"], request(route, json!({"stream": stream})));
        assert_eq!(incident["request_id"], reply.header("x-request-id").unwrap());
        assert_eq!(
            (&incident["route"], &incident["delivered"]["content"]),
            (&json!(route), &json!(STORY))
        );
        let written = |at: usize, part: &str| {
            incident["answers"][at][part]["content"].as_str().unwrap_or("").to_owned()
        };
        assert!(written(0, "text").matches(BEFORE_LOOP).count() > 2, "{incident}");
        assert_eq!(written(1, "handed") + &written(1, "text"), STORY);
    }
}

#[test]
fn an_answer_that_is_steered_or_ended_is_kept_as_its_client_got_it() {
    for backend in [loops_unless_nudged(Vllm), scripted_backend(looping())] {
        let proxy = Proxy::in_front_of(&[&backend], &format!("{NO_ADMISSION}{KEEP}"));
        for (count, stream) in [(1, true), (2, false)] {
            let answer = proxy.ask(CHAT, json!({"stream": stream}));
            assert_eq!(
                proxy.incidents(count).pop().unwrap()["delivered"]["content"],
                answer.content()
            );
        }
    }
}

#[test]
fn a_rule_keeps_one_clients_text_and_the_incident_names_both() {
    let a = scripted_backend(looping());
    let settings = format!(
        "{NO_ADMISSION}mode = 'observe'\nclient_keys = [{{ name = 'qa', key = 'k1' }}, 'k2']\n\
         rules = [{{ name = 'testers', when = 'client == \"qa\"', incidents.keep_requests = true }}]"
    );
    let proxy = Proxy::in_front_of(&[&a], &settings);
    for (count, key) in [(1, "k1"), (2, "k2")] {
        proxy.chat_with(&[("x-api-key", key)], whole(json!({})));
        let incident = proxy.incidents(count).pop().unwrap();
        let expected =
            if key == "k1" { json!(["qa", ["testers"], true]) } else { json!([null, [], false]) };
        assert_eq!(
            json!([incident["client"], incident["rules"], incident.to_string().contains("keeper")]),
            expected
        );
        assert_eq!(
            incident["completion_id"].as_str().map(|id| id.starts_with("chatcmpl")),
            Some(true)
        );
    }
}

#[test]
fn a_flood_of_one_kind_keeps_to_the_cap_and_leaves_the_rare_ones() {
    let (a, b, state) =
        (fails_on_request().start(), healthy_backend(), tempfile::tempdir().unwrap());
    fs::create_dir(state.path().join("incidents")).unwrap();
    fs::write(state.path().join("incidents/notes.json"), "the operator's own").unwrap();
    for folder in [format!("state_dir = {:?}", state.path()), String::new()] {
        let settings = format!("{NO_ADMISSION}incidents.max_size = '20KiB'\n{folder}");
        let proxy = Proxy::in_front_of(&[&a, &b], &settings);
        for fault in ["loop"].into_iter().chain(["cut"; 30]) {
            proxy.chat(streamed(json!({"user": fault})));
        }
        proxy.expect_metric("incidents_total", &["result=written"], 31);
        let total =
            |query| proxy.admin(&format!("/incidents?{query}")).json()["total"].as_u64().unwrap();
        assert!((5..=12).contains(&total("")));
        assert_eq!((total("kind=loop"), total("kind=failure")), (1, total("") - 1));
    }
    assert_eq!(fs::read_dir(state.path().join("incidents")).unwrap().count(), 1 + 5);
}

#[test]
fn replicas_list_each_others_and_keep_to_one_cap() {
    let (a, state) = (scripted_backend(cut_after(5)), tempfile::tempdir().unwrap());
    let settings =
        format!("{NO_ADMISSION}incidents.max_size = '20KiB'\nstate_dir = {:?}", state.path());
    let proxies = [0; 2].map(|_| Proxy::in_front_of(&[&a], &settings));
    proxies[0].chat(streamed(json!({})));
    proxies[1].incidents(1);
    proxies.iter().cycle().take(20).for_each(|proxy| _ = proxy.chat(streamed(json!({}))));
    proxies[1].expect_metric("incidents_total", &["result=written"], 10);
    wait_until("the cap holds", || {
        fs::read_dir(state.path().join("incidents")).unwrap().count() <= 5
    });
}

#[test]
fn the_command_lists_filters_and_shows_new_files_and_released_ones() {
    let (a, state) = (scripted_backend(looping()), tempfile::tempdir().unwrap());
    let folder = state.path().join("incidents");
    fs::create_dir(&folder).unwrap();
    let released =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released/82b3840/state/incidents");
    let old = fs::read_dir(released).unwrap().next().unwrap().unwrap();
    fs::copy(old.path(), folder.join(old.file_name())).unwrap();
    fs::write(folder.join("20200101T000000.000Z-loop-00000000.json"), "{\"vers").unwrap();
    let settings = format!(
        "{NO_ADMISSION}{KEEP}mode = 'observe'\nshutdown.delay = '0s'\nstate_dir = {:?}",
        state.path()
    );
    let mut proxy = Proxy::in_front_of(&[&a], &settings);
    proxy.chat_with(&[("x-request-id", "r/1")], streamed(json!({})));
    proxy.incidents(2);
    assert!(proxy.command(&["incidents", "r/1"]).unwrap().contains(BEFORE_LOOP));
    assert!(proxy.command(&["incidents", "nothing"]).unwrap_err().contains("there is no incident"));
    proxy.stop();

    let listed = |words: &[&str]| {
        offline(state.path(), &[words, &["--json"]].concat()).1.parse::<Value>().unwrap()
    };
    assert_eq!((&listed(&[])["total"], &listed(&[])["unreadable"]), (&json!(2), &json!(1)));
    for (filter, total) in [
        (["--kind", "loop"], 2),
        (["--kind", "rescue"], 1),
        (["--backend", "b"], 0),
        (["--request-id", "r/1"], 1),
        (["--action", "steer"], 1),
        (["--until", "2026-12-29 15:26"], 1),
        (["--since", "2099-01-01T00:00:00+02:00"], 0),
    ] {
        assert_eq!(listed(&filter)["total"], total, "{filter:?}");
    }
    assert!(offline(state.path(), &["--since", "1m"]).1.contains("would have done: steer 1"));
    assert_eq!(offline(state.path(), &["--since", "soon"]).0, 2);

    let (stored, shown) =
        (fs::read_to_string(old.path()).unwrap(), listed(&[old.file_name().to_str().unwrap()]));
    for (key, value) in stored.parse::<Value>().unwrap().as_object().unwrap() {
        assert_eq!(shown[key], *value, "{key}");
    }
}

#[test]
fn a_conviction_has_its_scores_its_exam_and_what_came_of_it_and_replays() {
    let (healthy, divergent) = (Reference::healthy(), Reference::divergent());
    for is_at_admission in [true, false] {
        let a = Interceptor::to(if is_at_admission { &divergent } else { &healthy });
        let proxy = healthy.shadowing(
            &[&a.url, &healthy.url],
            "precision = 'bf16'",
            "guard.on_loop = 'off'",
        );
        a.switch_to(&divergent);
        if !is_at_admission {
            send_until_convicted(&proxy, 5);
        }
        proxy.wait_for_states(&["ejected", "healthy"]);
        let listed = || {
            proxy.admin("/incidents?action=eject&backend=a").json()["incidents"][0]["id"]
                .as_str()
                .map(str::to_owned)
        };
        let file = proxy.folder.path().join("incident.json");
        let text =
            proxy.command(&["incidents", &wait_for("it is decided", listed), "--json"]).unwrap();
        fs::write(&file, &text).unwrap();
        let incident: Value = text.parse().unwrap();
        assert_eq!(
            (&incident["exam"]["grade"], &incident["version"]),
            (&json!("diverges"), &json!(2))
        );
        assert!(
            incident["exam"]["questions"]
                .as_array()
                .unwrap()
                .iter()
                .any(|it| it["scores"]["score"] == 1.0)
        );
        assert!(!text.contains("tangerine"));

        let flags = ["--precision=bf16", "--request", file.to_str().unwrap()];
        assert_eq!(
            [&divergent, &healthy].map(|it| super::check::check(&healthy, &it.url, &flags).0),
            [1, 0]
        );
    }
}

#[test]
fn check_replays_a_loop_of_any_api_without_a_model() {
    let (a, healthy) = (scripted_backend(looping()), healthy_backend());
    let proxy = Proxy::in_front_of(&[&a], &format!("{NO_ADMISSION}{KEEP}mode = 'observe'"));
    let file = proxy.folder.path().join("incident.json");
    for (count, route) in (1..).zip(TEXT_APIS) {
        proxy.post(route, json!({}));
        fs::write(&file, proxy.incidents(count).pop().unwrap().to_string()).unwrap();
        let check = |url: String| {
            plumbline().args(["check", "--backend", &url, "--request"]).arg(&file).output().unwrap()
        };
        assert_eq!(
            [a.url(), healthy.url()].map(|url| check(url).status.code()),
            [Some(1), Some(0)],
            "{route}"
        );
        assert!(!healthy.requests_to(route).is_empty());
    }
}
