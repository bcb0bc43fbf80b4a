//! The network between a client and a rig. It sees the lengths of TLS records, and can cut a connection.

use std::{
    mem,
    sync::{Arc, Mutex, MutexGuard},
};

use anchorite_client::Endpoint;
use tokio::{
    io::{self, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

#[derive(Default)]
pub struct Seen {
    /// The length of each record from a client.
    pub records: Vec<usize>,
    /// The head of each CONNECT, whose target is not heeded.
    pub tunnels: String,
    pub opened: usize,
    pub closed_by_client: usize,
    /// Closes the connection that next brings a record, as if the cell just had.
    pub cut_next: bool,
}

pub struct Relay {
    pub port: u16,
    seen: Arc<Mutex<Seen>>,
}

impl Relay {
    pub async fn to(cell_port: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let relay = Self { port: listener.local_addr().unwrap().port(), seen: Arc::default() };
        let seen = relay.seen.clone();
        tokio::spawn(async move {
            loop {
                let (client, _) = listener.accept().await.unwrap();
                seen.lock().unwrap().opened += 1;
                tokio::spawn(pass_on(client, cell_port, seen.clone()));
            }
        });
        relay
    }

    pub fn endpoint(&self) -> Endpoint {
        format!("127.0.0.1:{}", self.port).parse().unwrap()
    }

    pub fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap()
    }
}

/// The client never learns that the cell has closed, so it closes only of its own accord.
async fn pass_on(client: TcpStream, port: u16, seen: Arc<Mutex<Seen>>) -> io::Result<()> {
    let (mut from_cell, mut to_cell) = TcpStream::connect(("127.0.0.1", port)).await?.into_split();
    let (from_client, mut to_client) = client.into_split();
    let mut from_client = BufReader::new(from_client);
    if from_client.fill_buf().await?.starts_with(b"C") {
        let mut head = String::new();
        while from_client.read_line(&mut head).await? > "\r\n".len() {}
        seen.lock().unwrap().tunnels += &head;
        to_client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    }
    let requests = async {
        let mut header = [0; 5];
        while from_client.read_exact(&mut header).await.is_ok() {
            let mut record = vec![0; u16::from_be_bytes([header[3], header[4]]).into()];
            from_client.read_exact(&mut record).await?;
            if mem::take(&mut seen.lock().unwrap().cut_next) {
                return Ok(());
            }
            seen.lock().unwrap().records.push(record.len());
            let _ = to_cell.write_all(&[&header[..], &record].concat()).await;
        }
        seen.lock().unwrap().closed_by_client += 1;
        Ok(())
    };
    let replies = async {
        let _ = io::copy(&mut from_cell, &mut to_client).await;
        std::future::pending().await
    };
    tokio::select! {
        outcome = requests => outcome,
        never = replies => never,
    }
}
