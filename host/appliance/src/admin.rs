//! The admin interface: a Unix socket that only the appliance's own user, and root, can use.
//! A connection carries one line of JSON each way.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind},
    os::{
        fd::AsRawFd,
        unix::fs::{FileTypeExt, MetadataExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use anchorite_files as files;
use anchorite_protocol::TenantId;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::{mpsc, oneshot},
    task::{JoinHandle, JoinSet},
    time,
};

use crate::{
    config::Config,
    status::{LiveStatus, Status},
};

const MAX_REQUEST_BYTES: u64 = 1024;
const MAX_REPLY_BYTES: u64 = 16 << 20;
const REQUEST_WAIT: Duration = Duration::from_secs(5);
const REPLY_WAIT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Status,
    Change(Change),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    /// Read the config's tenants again.
    Reload,
    /// Delete a removed tenant's blocks from the store.
    Purge(TenantId),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Status(Box<Status>),
    /// With the tenants that the guest did not admit, and why.
    Done(Vec<(TenantId, String)>),
    Failed(String),
}

/// Lets a socket lie in a folder whose path is longer than a socket's address may be.
fn with_address<T>(path: &Path, work: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let (folder, name) =
        (File::open(files::folder_of(path))?, path.file_name().unwrap_or_default());
    work(Path::new("/proc/self/fd").join(folder.as_raw_fd().to_string()).join(name))
}

/// `None` if nothing listens there.
fn connect(path: &Path) -> io::Result<Option<std::os::unix::net::UnixStream>> {
    match with_address(path, std::os::unix::net::UnixStream::connect) {
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
        {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

/// Keeps a socket that is bound, but does not listen yet, from being removed as stale.
fn lock_folder(socket: &Path) -> Option<File> {
    File::open(files::folder_of(socket)).ok().filter(|folder| folder.try_lock().is_ok())
}

/// Removes the socket of an appliance that was killed. Returns whether one runs there.
fn remove_unless_live(path: &Path) -> io::Result<bool> {
    let live = connect(path)?.is_some();
    if !live && fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket()) {
        fs::remove_file(path)?;
    }
    Ok(live)
}

async fn read<T: DeserializeOwned>(
    socket: &mut UnixStream,
    limit: u64,
    wait: Duration,
) -> Result<T> {
    let (mut reader, mut line) = (BufReader::new(socket.take(limit)), Vec::new());
    time::timeout(wait, reader.read_until(b'\n', &mut line)).await.context("no answer")??;
    ensure!(!line.is_empty(), "the connection was closed");
    Ok(serde_json::from_slice(&line)?)
}

async fn write(socket: &mut UnixStream, message: &impl Serialize) -> Result<()> {
    Ok(socket.write_all((serde_json::to_string(message)? + "\n").as_bytes()).await?)
}

/// `None` if no appliance runs with this config file, by this name or the one that it links to.
pub async fn ask(config: &Path, request: Request) -> Result<Option<Reply>> {
    let mut mistake = None;
    for path in [config.into()].into_iter().chain(config.canonicalize()) {
        // An appliance outlives a mistake in its file, and that is when its operator asks.
        let socket = match Config::load(&path) {
            Ok(config) => config.admin_socket(&path),
            Err(error) => {
                mistake.get_or_insert(error);
                path.with_extension("sock")
            }
        };
        if let Some(reply) = ask_at(&socket, request).await? {
            return Ok(Some(reply));
        }
    }
    mistake.map_or(Ok(None), Err)
}

async fn ask_at(path: &Path, request: Request) -> Result<Option<Reply>> {
    let exchange = async {
        let Some(socket) = connect(path)? else {
            if let Some(_lock) = lock_folder(path) {
                let _ = remove_unless_live(path);
            }
            return Ok(None);
        };
        socket.set_nonblocking(true)?;
        let mut socket = UnixStream::from_std(socket)?;
        write(&mut socket, &request).await?;
        anyhow::Ok(Some(read(&mut socket, MAX_REPLY_BYTES, REPLY_WAIT).await?))
    };
    exchange.await.with_context(|| format!("cannot reach the appliance at {}", path.display()))
}

/// Removes its socket when dropped.
pub struct Admin {
    path: PathBuf,
    task: JoinHandle<()>,
    changes: mpsc::Receiver<(Change, oneshot::Sender<Reply>)>,
}

impl Admin {
    pub fn listen(path: PathBuf, live_status: LiveStatus) -> Result<Self> {
        let bind = || {
            // Whoever holds the lock for longer is not removing a socket.
            let pause = || std::thread::sleep(Duration::from_millis(10));
            let _lock = (0..100).find_map(|_| lock_folder(&path).ok_or_else(pause).ok());
            if remove_unless_live(&path)? {
                bail!("another appliance is using it");
            }
            let listener = with_address(&path, UnixListener::bind)?;
            fs::set_permissions(&path, Permissions::from_mode(0o600))?;
            Ok((listener, fs::metadata(&path)?.uid()))
        };
        let (listener, owner) =
            bind().with_context(|| format!("cannot make {} the `admin_socket`", path.display()))?;
        let (sender, changes) = mpsc::channel(16);
        Ok(Self { path, task: tokio::spawn(accept(listener, owner, live_status, sender)), changes })
    }

    pub async fn next_change(&mut self) -> Option<(Change, oneshot::Sender<Reply>)> {
        self.changes.recv().await
    }

    /// From now on only `status` is answered.
    pub fn refuse_changes(&mut self) {
        self.changes.close();
        while self.changes.try_recv().is_ok() {}
    }
}

impl Drop for Admin {
    fn drop(&mut self) {
        self.task.abort();
        let _ = fs::remove_file(&self.path);
    }
}

async fn accept(
    listener: UnixListener,
    owner: u32,
    live_status: LiveStatus,
    changes: mpsc::Sender<(Change, oneshot::Sender<Reply>)>,
) {
    let mut clients = JoinSet::new();
    loop {
        while clients.try_join_next().is_some() {}
        let Ok((mut socket, _)) = listener.accept().await else {
            time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        // Someone else could have connected before the socket got its mode.
        if !socket.peer_cred().is_ok_and(|peer| [0, owner].contains(&peer.uid())) {
            continue;
        }
        let (live_status, changes) = (live_status.clone(), changes.clone());
        clients.spawn(async move {
            let reply = match read(&mut socket, MAX_REQUEST_BYTES, REQUEST_WAIT).await {
                Ok(Request::Status) => Reply::Status(Box::new(live_status.status())),
                Ok(Request::Change(change)) => {
                    let (sender, reply) = oneshot::channel();
                    let _ = changes.send((change, sender)).await;
                    reply.await.unwrap_or(Reply::Failed("the appliance is stopping".into()))
                }
                Err(_) => Reply::Failed("this release does not know that request".into()),
            };
            let _ = time::timeout(REQUEST_WAIT, write(&mut socket, &reply)).await;
        });
    }
}
