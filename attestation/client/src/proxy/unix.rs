//! The proxy on a Unix socket.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
};

use tokio::net::{UnixListener, UnixStream};

use super::{Proxy, listener::Listener, monitor};

impl Proxy {
    /// As [`bind`](Self::bind), on a socket of mode 660 that is removed at the end. Any user can
    /// take a port before the proxy does, but none can take a path in a folder closed to them.
    pub async fn bind_unix(path: &Path, api_key: Option<String>) -> io::Result<Self> {
        let listener = Listener::Unix(SocketFile::bind(path).await?);
        Ok(Self::new(listener, "http://localhost/v1".into(), api_key))
    }

    /// As [`probe`](Self::probe), for a Unix socket.
    pub async fn probe_unix(path: &Path) -> io::Result<()> {
        monitor::probe(UnixStream::connect(path)).await
    }
}

/// Removes its file when dropped.
pub struct SocketFile {
    pub listener: UnixListener,
    path: PathBuf,
}

impl SocketFile {
    /// Takes the place of a socket that a killed process left, and of no other file.
    async fn bind(path: &Path) -> io::Result<Self> {
        let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
        let is_dead = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
        if is_socket && UnixStream::connect(path).await.is_err_and(is_dead) {
            fs::remove_file(path)?;
        }
        let socket = Self { listener: UnixListener::bind(path)?, path: path.into() };
        fs::set_permissions(path, Permissions::from_mode(0o660))?;
        Ok(socket)
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
