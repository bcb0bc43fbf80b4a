//! Takes an adapter from its client, and packs it as it arrives.

use std::{
    io::{self, Cursor, Read},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use anchorite_loader::adapter::{AdapterError, Plan};
use anchorite_protocol::{
    Grant, Hex,
    adapter::{self, MAX_ARCHIVE_BYTES},
};
use aws_lc_rs::digest::{Context, SHA256};
use http_body_util::BodyExt;
use hyper::body::Body;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time,
};

use super::{Identity, hold, reserve, sealed};
use crate::{
    CellState,
    blocking::run_blocking_and_scrub,
    failure::Failure,
    http::{self, BODY_WAIT, Request, Response},
    lease,
    prepare::Admission,
};

/// On top of the time that any body has.
const WAIT_FOR_EACH_MIB: Duration = Duration::from_secs(1);

/// Each upload keeps one of the cell's few threads, and a tensor's worth of memory.
pub struct Turns(Arc<Semaphore>);

impl Default for Turns {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(2)))
    }
}

/// The body, as a thread that may block reads it.
struct Archive {
    pieces: mpsc::Receiver<Vec<u8>>,
    piece: Cursor<Vec<u8>>,
    hash: Context,
    _turn: OwnedSemaphorePermit,
}

impl Read for Archive {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        while self.piece.position() == self.piece.get_ref().len() as u64 {
            let Some(piece) = self.pieces.blocking_recv() else { return Ok(0) };
            self.piece = Cursor::new(piece);
        }
        self.piece.read(bytes).inspect(|&count| self.hash.update(&bytes[..count]))
    }
}

impl From<AdapterError> for Failure {
    fn from(error: AdapterError) -> Self {
        let (status, code) = match error {
            AdapterError::Damaged(_) => (400, "adapter_damaged"),
            AdapterError::Unsupported(_) => (400, "adapter_unsupported"),
            AdapterError::Shape(_) => (400, "adapter_mismatch"),
            AdapterError::TooLarge(_) => (413, "adapter_too_large"),
        };
        Self::new(status, code, error.to_string())
    }
}

pub async fn answer(
    cell: &Rc<CellState>,
    id: Identity,
    request: Request,
    grant: &Grant,
) -> Result<Response, Failure> {
    let (_admitted, mut body) = (Admission::request(cell, &grant.user)?, request.into_body());
    let Some(bytes) = body.size_hint().exact().filter(|&bytes| bytes <= MAX_ARCHIVE_BYTES as u64)
    else {
        let cause =
            format!("its length must be given, and be at most {} MiB", MAX_ARCHIVE_BYTES >> 20);
        return Err(AdapterError::TooLarge(cause).into());
    };
    let shapes = cell.models.served[id.model].tokenizer.projections().await?;
    let turn = cell.unless_draining(cell.adapters.uploads.0.clone().acquire_owned()).await?;
    let (sender, pieces) = mpsc::channel(64);
    let (hash, _turn) = (Context::new(&SHA256), turn.map_err(|_| Failure::internal())?);
    let mut archive = Archive { pieces, piece: Cursor::default(), hash, _turn };

    let receive = async move {
        while let Some(Ok(frame)) = body.frame().await {
            // A copy, so that the connection's buffer is wiped in place. Nobody takes the padding.
            let _ = sender.send(frame.data_ref().map_or(Vec::new(), |piece| piece.to_vec())).await;
        }
        Ok(())
    };
    let pack = async {
        let (plan, mut archive) = run_blocking_and_scrub(move || {
            Plan::read(&mut archive, &shapes).map(|it| (it, archive))
        })
        .await??;
        let room = reserve(cell, plan.bytes)?;
        let (packed, hash) = run_blocking_and_scrub(move || {
            plan.pack(&mut archive).map(|it| (it, archive.hash.finish()))
        })
        .await??;
        match hash
            .as_ref()
            .try_into()
            .is_ok_and(|secret| adapter::digest(&Hex(secret)) == id.digest)
        {
            true => Ok::<_, Failure>((packed, room)),
            false => {
                Err(AdapterError::Damaged("it does not have the digest that names it".into())
                    .into())
            }
        }
    };
    let wait = BODY_WAIT + WAIT_FOR_EACH_MIB * (bytes >> 20) as u32;
    let late = |_| Failure::new(408, "request_timeout", "the adapter did not arrive in time");
    let ((), (packed, room)) =
        time::timeout(wait, async { tokio::try_join!(receive, pack) }).await.map_err(late)??;

    let adapter = hold(cell, id, packed, room);
    let sealed =
        lease::may_seal(cell, grant) && sealed::store(cell, id, &adapter.packed).await.is_some();
    let status = serde_json::json!({"digest": id.digest, "sealed": sealed});
    Ok(http::json(cell.padding().body(status.to_string(), None)))
}
