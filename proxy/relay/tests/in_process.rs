//! The relay alone, with no listener, no health checks and no audit: the test plays their parts.

#![cfg(test)]

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use http::{Method, Request};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use plumbline_config::{Config, RequestFacts};
use plumbline_fleet::backend::Backend;
use plumbline_fleet::generation::Generation;
use plumbline_fleet::health::Event;
use plumbline_fleet::probe;
use plumbline_net::body::Response;
use plumbline_protocol::defect::DefectKind;
use plumbline_protocol::routes;
use plumbline_relay::Relay;
use plumbline_request::exchange::Exchange;
use plumbline_request::observer::{Inspection, Observer, Part, Report};
use plumbline_request::process::Process;
use plumbline_test_support::{Backend as _, *};
use serde_json::json;

struct Setup {
    process: Arc<Process>,
    generation: Arc<Generation>,
    relay: Relay,
    heard: Heard,
}

/// One line for each call, and the latest answer's parts.
#[derive(Clone, Default)]
struct Heard(Arc<Mutex<Vec<String>>>, Arc<Mutex<Vec<Part>>>);

impl Observer for Heard {
    fn wants_text(&self) -> bool {
        true
    }

    fn backend_failed(&self, backend: &Backend) {
        self.0.lock().push(format!("{} failed", backend.name()));
    }

    fn backend_looped(&self, backend: &Backend) {
        self.0.lock().push(format!("{} looped", backend.name()));
    }

    fn inspected(&self, _: &Backend, _: Inspection) {}

    fn is_systematic(&self, _: &Backend, _: DefectKind) -> bool {
        false
    }

    fn took_over(&self, backend: &Backend) {
        self.0.lock().push(format!("{} took over", backend.name()));
    }

    fn concluded(&self, report: Report<'_>) {
        let authors: Vec<&str> = report.parts.iter().map(|part| part.backend.name()).collect();
        let outcome = report.outcome.name(report.rescued.is_some());
        self.0.lock().push(format!("{outcome}, by {}", authors.join(" and ")));
        *self.1.lock() = report.parts;
    }
}

impl Setup {
    /// `a` serves and `b` is its fallback.
    async fn new(a: &RunningBackend, b: &RunningBackend) -> Self {
        let (a, b) = (a.url(), b.url());
        let file = format!(
            "backends = [{{ name = 'a', url = '{a}' }}, {{ name = 'b', url = '{b}', role = 'fallback' }}]"
        );
        let config = Arc::new(Config::parse(&file, Path::new("plumbline.toml"), false).unwrap());
        let generation = Arc::new(Generation::new(Arc::clone(&config), None, None).unwrap());
        for backend in generation.fleet.all() {
            probe::identify(backend).await;
            backend.apply(Event::Admitted);
        }
        let process = Arc::new(Process::new().unwrap());
        Self { process, generation, relay: Relay::new(&config, None), heard: Heard::default() }
    }

    async fn ask(&self, stream: bool) -> Response {
        let api = routes::api_of(&Method::POST, CHAT).unwrap();
        let (head, ()) = Request::post(CHAT).body(()).unwrap().into_parts();
        let message = json!({"role": "user", "content": QUESTION});
        let body = json!({"model": MODEL, "messages": [message], "stream": stream});
        let parsed = api.read(&head.headers, Bytes::from(body.to_string())).unwrap();
        let plan = self.generation.config.plan(&RequestFacts::default());
        let (process, generation) = (Arc::clone(&self.process), Arc::clone(&self.generation));
        let exchange = Exchange::new(
            process,
            generation,
            tokio::time::Instant::now(),
            head,
            api,
            parsed,
            plan,
        );
        self.relay.answer(exchange.into(), Box::new(self.heard.clone())).await
    }

    fn heard(&self) -> Vec<String> {
        std::mem::take(&mut self.heard.0.lock())
    }
}

async fn read(response: Response) -> Answer {
    let (head, body) = response.into_parts();
    let body = body.collect().await.unwrap().to_bytes().into();
    Reply { status: head.status.as_u16(), headers: head.headers, body, broke: false }.answer(CHAT)
}

#[tokio::test(flavor = "multi_thread")]
async fn the_observer_hears_the_same_of_a_stream_and_of_a_whole_answer() {
    let (a, b) = (healthy_backend(), healthy_backend());
    let setup = Setup::new(&a, &b).await;
    for (script, heard) in [
        (Script::of(STORY), &["complete, by a"][..]),
        (looping(), &["a looped", "b took over", "rescued, by a and b"]),
        (Script::fails(Fault::Status(500)), &["a failed", "b took over", "rescued, by b"]),
    ] {
        a.set_script(script);
        for stream in [true, false] {
            assert_eq!(read(setup.ask(stream).await).await.content(), STORY);
            assert_eq!(setup.heard(), heard);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_silent_stream_moves_once_its_backend_is_down() {
    let (a, b) =
        (scripted_backend(Script::of(STORY).fails_after(5, Fault::Stall)), healthy_backend());
    let setup = Setup::new(&a, &b).await;
    let response = setup.ask(true).await;
    setup.generation.fleet.primary().apply(Event::Refused);
    assert_eq!(read(response).await.content(), STORY);
    assert_eq!(setup.heard(), ["a failed", "b took over", "rescued, by a and b"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_response_that_is_dropped_is_abandoned_and_frees_its_backend() {
    let (a, b) =
        (scripted_backend(Script::of(STORY).fails_after(5, Fault::Stall)), healthy_backend());
    let setup = Setup::new(&a, &b).await;
    let (response, first) = (setup.ask(true).await, setup.generation.fleet.primary());
    assert_eq!(first.in_flight(), 1);
    drop(response);
    assert_eq!((first.in_flight(), setup.heard()), (0, vec!["abandoned, by a".to_owned()]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_shutdown_ends_a_stream_without_blaming_its_backend_or_asking_another() {
    let (a, b) =
        (scripted_backend(Script::of(STORY).fails_after(5, Fault::Stall)), healthy_backend());
    let setup = Setup::new(&a, &b).await;
    let response = setup.ask(true).await;
    setup.process.lifecycle.out_of_time.set(true);
    let body = response.into_body().collect().await.unwrap().to_bytes();
    assert!(str::from_utf8(&body).unwrap().contains("shutting_down"));
    assert_eq!((setup.heard(), b.calls().len()), (vec!["failed, by a".to_owned()], 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rescue_is_reported_as_its_backend_saw_it_and_not_as_the_client_did() {
    let a = scripted_backend(Script::of("The keeper\n\n\nclimbed").fails_after(3, Fault::Cut));
    let b = healthy_backend();
    let setup = Setup::new(&a, &b).await;
    let delivered = read(setup.ask(true).await).await.content().to_owned();
    assert!(delivered.starts_with("The keeper\n"), "{delivered:?}");
    let rescue = setup.heard.1.lock().pop().unwrap();
    assert_eq!(rescue.handed.1, b.last_call().prefix);
    assert_eq!(rescue.handed.1 + &rescue.answer.content, STORY);
}
