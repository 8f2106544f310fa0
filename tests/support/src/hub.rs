//! A Hugging Face Hub with one model, for the faults that the real one can't produce on demand.
//! Like the real one, it redirects a large file to storage at another origin.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

pub const MODEL: &str = "acme/tiny";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const LARGE_ETAG: &str = "large0etag";

pub struct MockHub {
    pub url: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    /// Each request's head, in lower case.
    pub requests: Vec<String>,
    /// Storage cuts the connection after this many bytes of a body.
    pub cut_after: Option<usize>,
    /// Storage answers 503 to a request for a range.
    pub refuse_ranges: bool,
    /// Storage sends the whole file whatever was asked.
    pub ignore_ranges: bool,
    pub down: bool,
    /// So many requests get 429.
    pub limited: usize,
    /// In place of [`LARGE_ETAG`].
    pub etag: Option<&'static str>,
    /// A `config.json`, and the size that the model's weights are said to have.
    pub checkpoint: Option<(String, u64)>,
}

impl MockHub {
    pub fn start(tokenizer: String, template: &'static str) -> Self {
        let [hub, storage] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [url, storage_url] =
            [&hub, &storage].map(|l| format!("http://{}", l.local_addr().unwrap()));
        let state = Arc::new(Mutex::new(State::default()));
        let size = tokenizer.len();
        serve(hub, &state, move |head, state| {
            let etag = state.etag.unwrap_or(LARGE_ETAG);
            let path = head.split(' ').nth(1).unwrap();
            let file = ["main", COMMIT]
                .iter()
                .find_map(|at| path.strip_prefix(&format!("/{MODEL}/resolve/{at}/")));
            let commit = format!("x-repo-commit: {COMMIT}\r\n");
            match file {
                None => reply(401, "", b""),
                Some("chat_template.jinja") => {
                    reply(200, &format!("{commit}etag: W/\"small\"\r\n"), template.as_bytes())
                }
                Some("tokenizer.json") => {
                    let linked = format!("x-linked-etag: \"{etag}\"\r\nx-linked-size: {size}\r\n");
                    reply(302, &format!("{commit}{linked}location: {storage_url}/blob\r\n"), b"")
                }
                Some("config.json") if let Some((config, _)) = &state.checkpoint => {
                    reply(200, &format!("{commit}etag: W/\"config\"\r\n"), config.as_bytes())
                }
                Some("model.safetensors") if let Some((_, size)) = state.checkpoint => {
                    let linked = format!("x-linked-etag: \"weights\"\r\nx-linked-size: {size}\r\n");
                    reply(302, &format!("{commit}{linked}location: {storage_url}/blob\r\n"), b"")
                }
                Some(_) => reply(404, &commit, b""),
            }
        });
        serve(storage, &state, move |head, state| {
            let range = head.split_once("range: bytes=").filter(|_| !state.ignore_ranges);
            let from =
                range.map(|(_, range)| range.split('-').next().unwrap().parse::<usize>().unwrap());
            let body = &tokenizer.as_bytes()[from.unwrap_or(0)..];
            let mut bytes = match from {
                Some(_) if state.refuse_ranges => return reply(503, "", b""),
                Some(from) => reply(
                    206,
                    &format!("content-range: bytes {from}-{}/{size}\r\n", size - 1),
                    body,
                ),
                None => reply(200, "", body),
            };
            bytes
                .truncate(bytes.len() - body.len().saturating_sub(state.cut_after.unwrap_or(size)));
            bytes
        });
        Self { url, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn serve(
    listener: TcpListener,
    state: &Arc<Mutex<State>>,
    answer: impl Fn(&str, &State) -> Vec<u8> + Send + 'static,
) {
    let state = Arc::clone(state);
    let handle = move |mut stream: TcpStream| {
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        let head =
            lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n").to_lowercase();
        let mut state = state.lock().unwrap();
        let bytes = match state.limited {
            0 if state.down => reply(503, "", b""),
            0 => answer(&head, &state),
            _ => reply(429, "retry-after: 1\r\n", b""),
        };
        state.limited = state.limited.saturating_sub(1);
        state.requests.push(head);
        let _ = stream.write_all(&bytes);
    };
    thread::spawn(move || listener.incoming().flatten().for_each(handle));
}

fn reply(status: u16, headers: &str, body: &[u8]) -> Vec<u8> {
    let head = format!(
        "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n",
        body.len()
    );
    [head.as_bytes(), body].concat()
}
