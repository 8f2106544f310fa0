//! Just enough HTTP/1.1, written by hand so that a response can be split or broken at any byte.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// With its query.
    pub path: String,
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
}

/// A port that stays ours, whether or not anything listens on it.
pub struct Port {
    pub address: SocketAddr,
    _reserved: tokio::net::TcpSocket,
    listening: Mutex<Option<(Arc<AtomicBool>, JoinHandle<()>)>>,
}

impl Port {
    pub fn reserve() -> Self {
        Self::at(([127, 0, 0, 1], 0).into())
    }

    pub fn at(address: SocketAddr) -> Self {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(address).unwrap();
        Self { address: socket.local_addr().unwrap(), _reserved: socket, listening: None.into() }
    }

    /// A handler's error closes its connection.
    pub fn open(
        &self,
        handle: impl Fn(Request, &mut Wire) -> io::Result<()> + Clone + Send + 'static,
    ) {
        let listener = TcpListener::bind(self.address).unwrap();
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
                    loop {
                        handle(read(&mut reader)?, &mut Wire::new(&socket))?;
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

/// One response's way out.
pub struct Wire<'a> {
    socket: &'a TcpStream,
    /// The most bytes in one HTTP chunk. The proxy reads each as a piece of its own.
    pub piece: usize,
}

impl<'a> Wire<'a> {
    fn new(socket: &'a TcpStream) -> Self {
        Self { socket, piece: usize::MAX }
    }

    pub fn head(&mut self, status: u16, content_type: &str) -> io::Result<()> {
        let head = format!(
            "HTTP/1.1 {status} \r\ncontent-type: {content_type}\r\nx-served-by: stand-in\r\n\
             transfer-encoding: chunked\r\n\r\n"
        );
        self.socket.write_all(head.as_bytes())
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let framed = (bytes.chunks(self.piece)).flat_map(|piece| {
            [format!("{:x}\r\n", piece.len()).as_bytes(), piece, b"\r\n"].concat()
        });
        self.socket.write_all(&framed.collect::<Vec<u8>>())
    }

    pub fn end(&mut self) -> io::Result<()> {
        self.socket.write_all(b"0\r\n\r\n")
    }

    pub fn reply(&mut self, status: u16, content_type: &str, body: &[u8]) -> io::Result<()> {
        self.head(status, content_type)?;
        self.write(body)?;
        self.end()
    }

    /// Sends nothing until `gate` opens. An error if the other side hangs up first.
    pub fn wait_for(&mut self, gate: &AtomicBool) -> io::Result<()> {
        self.socket.set_read_timeout(Some(Duration::from_millis(5)))?;
        while !gate.load(Ordering::SeqCst) {
            match self.socket.read(&mut [0]) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                _ => return Err(io::ErrorKind::ConnectionAborted.into()),
            }
        }
        self.socket.set_read_timeout(None)
    }
}
