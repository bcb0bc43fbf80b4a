//! A model hub on loopback, which can misbehave.

use std::{
    collections::VecDeque,
    io::{self, BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    sync::{Arc, Mutex},
    thread,
};

use anchorite_loader::testing::Files;
use anchorite_protocol::Hex;
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Busy,
    /// Closes the connection after half of the body.
    Cut,
    /// Sends half of the body, and then nothing.
    Stall,
    Corrupt,
}

#[derive(Default)]
pub struct State {
    /// Each is used up by the next download of the file that it names.
    pub faults: VecDeque<(&'static str, Fault)>,
    /// The name and first byte of each download.
    pub downloads: Vec<(String, usize)>,
    stalled: Vec<TcpStream>,
}

pub struct Hub {
    pub url: String,
    pub state: Arc<Mutex<State>>,
}

impl Hub {
    /// It has these files as `org/tiny`, at `main`, `v1` and [`COMMIT`].
    pub fn serving(files: Files) -> Self {
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::default());
        let hub = Self { url: format!("http://{}", listener.local_addr().unwrap()), state };
        let state = hub.state.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let _ = answer(stream, &files, &mut state.lock().unwrap());
            }
        });
        hub
    }
}

fn answer(mut stream: TcpStream, files: &Files, state: &mut State) -> io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let (method, path) = head[0].trim_end_matches(" HTTP/1.1").split_once(' ').unwrap();
    let mut refuse = |status, code| {
        write!(
            stream,
            "HTTP/1.1 {status} No\r\nx-error-code: {code}\r\ncontent-length: 0\r\nconnection: close\r\n\r\n"
        )
    };
    let name = ["main", "v1", COMMIT]
        .iter()
        .find_map(|it| path.strip_prefix(&format!("/org/tiny/resolve/{it}/")));
    let Some(name) = name else { return refuse(404, "RevisionNotFound") };
    let Some((_, bytes)) = files.iter().find(|(own, _)| own == name) else {
        return refuse(404, "EntryNotFound");
    };
    let range = head
        .iter()
        .find_map(|line| line.strip_prefix("range: bytes=")?.trim_end_matches('-').parse().ok());
    let (start, length, mut fault) = (range.unwrap_or(0), bytes.len(), None);
    if method == "GET" {
        state.downloads.push((name.into(), start));
        fault = state.faults.pop_front_if(|(file, _)| *file == name).map(|(_, fault)| fault);
    }
    if fault == Some(Fault::Busy) {
        return refuse(503, "Busy");
    }
    let blob = [format!("blob {length}\0").as_bytes(), bytes].concat();
    let etag = match name.ends_with(".safetensors") {
        true => Hex::<32>(digest(&SHA256, bytes).as_ref().try_into().unwrap()).to_string(),
        false => Hex::<20>(digest(&SHA1_FOR_LEGACY_USE_ONLY, &blob).as_ref().try_into().unwrap())
            .to_string(),
    };
    let (status, mut body) = (if start == 0 { 200 } else { 206 }, bytes[start..].to_vec());
    write!(
        stream,
        "HTTP/1.1 {status} Yes\r\nx-repo-commit: {COMMIT}\r\netag: \"{etag}\"\r\nconnection: close\r\n\
         content-range: bytes {start}-{}/{length}\r\ncontent-length: {}\r\n\r\n",
        length - 1,
        body.len()
    )?;
    match fault {
        _ if method == "HEAD" => body.clear(),
        Some(Fault::Cut | Fault::Stall) => body.truncate(body.len() / 2),
        Some(Fault::Corrupt) => body[9] ^= 1,
        _ => {}
    }
    stream.write_all(&body)?;
    state.stalled.extend((fault == Some(Fault::Stall)).then_some(stream));
    Ok(())
}
