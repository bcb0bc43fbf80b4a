//! `anchorite._native`. No thread of ours ever calls Python: a [`Task`] says that it is done on
//! a socket, which Python can wait on in a thread or in any event loop.

use std::{
    io,
    net::Shutdown,
    os::{fd::AsRawFd, unix::net::UnixStream},
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
};

use anchorite_bindings::Failure;
use pyo3::{create_exception, exceptions::PyException, prelude::*, types::PyBytes};
use tokio::runtime::{self, Handle};

create_exception!(_native, NativeError, PyException, "Its argument is a failure, as JSON.");

fn raise(failure: Failure) -> PyErr {
    NativeError::new_err(failure.to_json())
}

/// A forked child has none of its parent's threads, so each process starts its own.
fn runtime() -> io::Result<Handle> {
    static STARTED: Mutex<Option<(u32, Handle)>> = Mutex::new(None);
    let mut started = STARTED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, handle)) = started.as_ref().filter(|it| it.0 == std::process::id()) {
        return Ok(handle.clone());
    }
    let runtime = runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .thread_name("anchorite")
        .enable_all()
        .build()?;
    let handle = Box::leak(Box::new(runtime)).handle().clone();
    std::mem::forget(started.replace((std::process::id(), handle.clone())));
    Ok(handle)
}

type Outcome = Result<Vec<u8>, Failure>;

#[pyclass(frozen)]
struct Task {
    done: UnixStream,
    outcome: Arc<Mutex<Option<Outcome>>>,
}

impl Task {
    fn spawn<T: Into<Vec<u8>>>(
        work: impl Future<Output = Result<T, Failure>> + Send + 'static,
    ) -> PyResult<Self> {
        let ((done, working), outcome) = (UnixStream::pair()?, Arc::new(Mutex::new(None)));
        let place = outcome.clone();
        runtime()?.spawn(async move {
            let outcome = work.await.map(Into::into);
            *place.lock().unwrap_or_else(PoisonError::into_inner) = Some(outcome);
            // A child that was forked meanwhile would keep it open.
            let _ = working.shutdown(Shutdown::Write);
        });
        Ok(Self { done, outcome })
    }
}

#[pymethods]
impl Task {
    /// Readable once there is a result.
    fn fileno(&self) -> i32 {
        self.done.as_raw_fd()
    }

    fn result<'py>(&self, python: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let outcome = self.outcome.lock().unwrap_or_else(PoisonError::into_inner).take();
        let outcome = outcome.ok_or_else(|| io::Error::other("the task has no result"))?;
        Ok(PyBytes::new(python, &outcome.map_err(raise)?))
    }
}

#[pyclass(frozen)]
struct Session(anchorite_bindings::Session);

#[pymethods]
impl Session {
    #[new]
    fn new(python: Python, settings: &str) -> PyResult<Self> {
        python.detach(|| anchorite_bindings::Session::open(settings)).map(Self).map_err(raise)
    }

    fn verify(&self, save_evidence: Option<PathBuf>) -> PyResult<Task> {
        Task::spawn(self.0.clone().verify(save_evidence))
    }
}

#[pyclass(frozen)]
struct Exchange(anchorite_bindings::Exchange);

#[pymethods]
impl Exchange {
    #[new]
    fn new() -> Self {
        Self(Default::default())
    }

    fn send(&self, session: &Session, head: String, body: &[u8]) -> PyResult<Task> {
        Task::spawn(self.0.clone().send(session.0.clone(), head, body.into()))
    }

    fn read(&self) -> PyResult<Task> {
        Task::spawn(self.0.clone().read())
    }

    fn cancel(&self) {
        self.0.cancel();
    }
}

#[pyfunction]
fn check_evidence(python: Python, arguments: &str) -> PyResult<String> {
    python.detach(|| anchorite_bindings::check_evidence(arguments)).map_err(raise)
}

#[pyfunction]
fn check_receipt(python: Python, arguments: &str) -> PyResult<String> {
    python.detach(|| anchorite_bindings::check_receipt(arguments)).map_err(raise)
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{Exchange, NativeError, Session, Task, check_evidence, check_receipt};
}
