//! All of the vendors' services, on one loopback port.

use std::{
    collections::HashMap,
    io::{BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
};

use anchorite_collateral::Services;

#[derive(Clone)]
pub struct Reply {
    pub status: u16,
    pub header: Option<String>,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn ok(body: &[u8]) -> Self {
        Self { status: 200, header: None, body: body.into() }
    }

    pub fn status(status: u16) -> Self {
        Self { status, ..Self::ok(b"") }
    }

    pub fn with(self, header: impl Into<String>) -> Self {
        Self { header: Some(header.into()), ..self }
    }
}

/// Closes the connection without a word.
pub const HANG_UP: u16 = 0;

#[derive(Default)]
pub struct State {
    /// By path and request body. Anything else is a 404.
    pub routes: HashMap<(String, Vec<u8>), Reply>,
    /// Answers every request in place of the routes.
    pub trouble: Option<Reply>,
    /// The head of each request.
    pub seen: Vec<String>,
}

pub struct Mock {
    address: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        thread::spawn(move || listener.incoming().for_each(|it| answer(it.unwrap(), &shared)));
        Self { address, state }
    }

    pub fn services(&self) -> Services {
        Services {
            require_revocation: true,
            amd: self.address.clone(),
            intel: format!("{}/", self.address),
            intel_root_crl: format!("{}/root.der", self.address),
            google: self.address.clone(),
            nvidia_rim: self.address.clone(),
            nvidia_ocsp: format!("{}/ocsp", self.address),
            nvidia_key: Some("service-key".into()),
            proxy_from_environment: false,
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn serve(&self, path: &str, reply: Reply) {
        self.state().routes.insert((path.into(), Vec::new()), reply);
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state().seen)
    }
}

fn answer(mut stream: TcpStream, state: &Mutex<State>) {
    let (mut reader, mut head) = (BufReader::new(&stream), String::new());
    while reader.read_line(&mut head).unwrap() > "\r\n".len() {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.map_or(0, |text| text.parse().unwrap())];
    reader.read_exact(&mut body).unwrap();

    let mut state = state.lock().unwrap();
    let route = (head.split(' ').nth(1).unwrap().to_owned(), body);
    state.seen.push(head);
    let reply = state.trouble.as_ref().or(state.routes.get(&route)).cloned();
    let Reply { status, header, body } = reply.unwrap_or(Reply::status(404));
    if status != HANG_UP {
        let header = header.map_or(String::new(), |header| header + "\r\n");
        let head = format!(
            "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {}\r\n{header}\r\n",
            body.len()
        );
        // The client hangs up on a body that is too large.
        let _ = stream.write_all(&[head.as_bytes(), &body].concat());
    }
}
