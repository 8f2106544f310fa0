//! Just enough HTTP/1.1, written by hand so that a response can be split or broken at any byte.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use serde_json::Value;
use tokio::net::TcpSocket;

use crate::wait::Gate;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// With its query.
    pub path: String,
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

impl Request {
    /// Null if the body isn't JSON.
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    /// Its path without the query.
    pub fn route(&self) -> &str {
        self.path.split('?').next().unwrap()
    }
}

/// A port that stays ours, whether or not anything listens on it.
pub struct Port {
    pub address: SocketAddr,
    _reserved: TcpSocket,
    listening: Mutex<Option<(Arc<AtomicBool>, JoinHandle<()>)>>,
}

impl Port {
    pub fn reserve() -> Self {
        Self::at(([127, 0, 0, 1], 0).into())
    }

    pub fn at(address: SocketAddr) -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(address).unwrap();
        Self { address: socket.local_addr().unwrap(), _reserved: socket, listening: None.into() }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// A handler's error closes its connection.
    pub fn open(
        &self,
        handle: impl Fn(Request, &mut ResponseWriter) -> io::Result<()> + Clone + Send + 'static,
    ) {
        let listener = TcpListener::bind(self.address).unwrap();
        // std's backlog of 128 would drop part of a burst of connections.
        rustix::net::listen(&listener, 1024).unwrap();
        let closing = Arc::new(AtomicBool::new(false));
        let is_closing = Arc::clone(&closing);
        let accepting = std::thread::spawn(move || {
            let mut open: Vec<Weak<TcpStream>> = Vec::new();
            for socket in listener.incoming().flatten() {
                if is_closing.load(Ordering::SeqCst) {
                    break;
                }
                let (socket, handle) = (Arc::new(socket), handle.clone());
                open.push(Arc::downgrade(&socket));
                std::thread::spawn(move || -> io::Result<()> {
                    socket.set_nodelay(true)?;
                    let mut reader = BufReader::new(&*socket);
                    let mut is_reused = false;
                    loop {
                        let mut out = ResponseWriter { is_reused, ..ResponseWriter::new(&socket) };
                        handle(read(&mut reader)?, &mut out)?;
                        is_reused = true;
                    }
                });
            }
            drop(listener);
            for socket in open.iter().filter_map(Weak::upgrade) {
                let _ = socket.shutdown(Shutdown::Both);
            }
        });
        *self.listening.lock().unwrap() = Some((closing, accepting));
    }

    /// As a crash would: it refuses connections, and cuts those that it has.
    pub fn close(&self) {
        if let Some((closing, accepting)) = self.listening.lock().unwrap().take() {
            closing.store(true, Ordering::SeqCst);
            let _wakes_it = TcpStream::connect(self.address);
            accepting.join().unwrap();
        }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.close();
    }
}

fn read(reader: &mut impl BufRead) -> io::Result<Request> {
    let start = line(reader)?;
    let mut words = start.split(' ').map(str::to_owned);
    let (method, path) = (words.next().unwrap(), words.next().unwrap());
    let mut headers = BTreeMap::new();
    while let Some((name, value)) = line(reader)?.split_once(": ") {
        headers.insert(name.to_ascii_lowercase(), value.to_owned());
    }
    assert!(!headers.contains_key("transfer-encoding"), "every request here has a known length");
    let mut body = vec![0; headers.get("content-length").map_or(0, |size| size.parse().unwrap())];
    reader.read_exact(&mut body)?;
    Ok(Request { method, path, headers, body })
}

fn line(reader: &mut impl BufRead) -> io::Result<String> {
    reader.lines().next().unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()))
}

/// What a handler returns to close its connection.
pub(crate) fn cut() -> io::Result<()> {
    Err(io::Error::other("cut on purpose"))
}

pub struct ResponseWriter<'a> {
    socket: &'a TcpStream,
    /// The most bytes in one HTTP chunk. The proxy reads each as a piece of its own.
    pub piece: usize,
    /// Unless it is set, the head tells the client not to use the connection again.
    pub keeps_connection: bool,
    /// Whether the connection has carried an earlier request.
    pub is_reused: bool,
    is_chunked: bool,
    closes: bool,
    /// What has been written and not sent, while writes are batched.
    batch: Option<Vec<u8>>,
}

impl<'a> ResponseWriter<'a> {
    fn new(socket: &'a TcpStream) -> Self {
        Self {
            socket,
            piece: usize::MAX,
            keeps_connection: true,
            is_reused: false,
            is_chunked: true,
            closes: false,
            batch: None,
        }
    }

    /// The body is chunked unless `headers` have `content-length` or `connection: close`.
    pub fn head(&mut self, status: u16, headers: &[(&str, &str)]) -> io::Result<()> {
        self.closes = headers.contains(&("connection", "close"));
        self.is_chunked = !self.closes && headers.iter().all(|(name, _)| *name != "content-length");
        let mut head = format!("HTTP/1.1 {status} \r\nx-served-by: mock\r\n");
        let chunked = self.is_chunked.then_some(&("transfer-encoding", "chunked"));
        let last = (!self.keeps_connection && !self.closes).then_some(&("connection", "close"));
        for (name, value) in headers.iter().chain(chunked).chain(last) {
            head += &format!("{name}: {value}\r\n");
        }
        self.send((head + "\r\n").as_bytes())
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_each(bytes.chunks(self.piece))
    }

    pub(crate) fn write_each<'b>(
        &mut self,
        pieces: impl Iterator<Item = &'b [u8]>,
    ) -> io::Result<()> {
        let mut framed = Vec::new();
        for piece in pieces.filter(|piece| !piece.is_empty()) {
            if self.is_chunked {
                write!(framed, "{:x}\r\n", piece.len())?;
            }
            framed.extend_from_slice(piece);
            if self.is_chunked {
                framed.extend_from_slice(b"\r\n");
            }
        }
        self.send(&framed)
    }

    pub fn end(&mut self) -> io::Result<()> {
        match (self.is_chunked, self.closes) {
            (true, _) => self.send(b"0\r\n\r\n"),
            (_, true) => cut(),
            _ => Ok(()),
        }
    }

    pub fn reply(&mut self, status: u16, content_type: &str, body: &[u8]) -> io::Result<()> {
        self.head(status, &[("content-type", content_type)])?;
        self.write(body)?;
        self.end()
    }

    /// From now on, sends only at a wait or a flush. A busy machine can then open no gap between
    /// two events, which the other side might take for a stall.
    pub(crate) fn batch_writes(&mut self) {
        self.batch = Some(Vec::new());
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        self.socket.write_all(&self.batch.as_mut().map(std::mem::take).unwrap_or_default())
    }

    /// Bytes as they are, with no framing.
    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        match &mut self.batch {
            Some(batch) => batch.write_all(bytes),
            None => self.socket.write_all(bytes),
        }
    }

    /// Sends nothing until the other side hangs up.
    pub fn hang(&mut self) -> io::Result<()> {
        self.wait_for(&Gate::default())
    }

    /// Sends nothing until `gate` opens. An error if the other side hangs up first.
    pub(crate) fn wait_for(&mut self, gate: &Gate) -> io::Result<()> {
        self.flush()?;
        self.socket.set_nonblocking(true)?;
        while !gate.opens_within(Duration::from_millis(20)) {
            match self.socket.read(&mut [0]) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ => return Err(io::ErrorKind::ConnectionAborted.into()),
            }
        }
        self.socket.set_nonblocking(false)
    }
}
