//! HTTP/1.1 by hand.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpStream;

use http::{HeaderMap, HeaderName};

use super::{Reply, address};
use crate::TIMEOUT;

pub struct RawConnection(pub BufReader<TcpStream>);

impl RawConnection {
    pub fn to(url: &str) -> Self {
        let socket = TcpStream::connect(address(url)).unwrap();
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self(BufReader::new(socket))
    }

    /// A connection that has sent a `POST`'s head, which promises `length` bytes.
    pub fn promising(url: &str, path: &str, length: usize) -> Self {
        Self::to(url)
            .send(format!("POST {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {length}\r\n\r\n"))
    }

    /// As [`Self::promising`], once the server has accepted the head and asks for the body.
    #[track_caller]
    pub fn awaited(url: &str, path: &str, length: usize) -> Self {
        let headers = format!("host: x\r\nexpect: 100-continue\r\ncontent-length: {length}");
        let mut connection =
            Self::to(url).send(format!("POST {path} HTTP/1.1\r\n{headers}\r\n\r\n"));
        assert_eq!(connection.reply().status, 100);
        connection
    }

    /// Whether nothing has arrived that hasn't been read.
    pub fn is_silent(&mut self) -> bool {
        self.0.get_ref().set_nonblocking(true).unwrap();
        let is_silent = self.0.fill_buf().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        self.0.get_ref().set_nonblocking(false).unwrap();
        is_silent
    }

    #[track_caller]
    pub fn send(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
        self
    }

    /// A response's head, and its body if that has a `Content-Length`.
    #[track_caller]
    pub fn reply(&mut self) -> Reply {
        let mut lines = (&mut self.0).lines().map(Result::unwrap);
        let status = lines.next().expect("no response")[9..12].parse().unwrap();
        let headers = lines.take_while(|line| !line.is_empty()).map(|line| {
            let (name, value) = line.split_once(": ").unwrap();
            (name.parse::<HeaderName>().unwrap(), value.parse().unwrap())
        });
        let headers: HeaderMap = headers.collect();
        let length = headers.get("content-length").map(|length| length.to_str().unwrap());
        let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
        self.0.read_exact(&mut body).unwrap();
        Reply { status, headers, body, broke: false }
    }

    /// What arrives until the other side closes.
    #[track_caller]
    pub fn rest(mut self) -> String {
        let mut rest = String::new();
        self.0.read_to_string(&mut rest).unwrap();
        rest
    }
}
