//! Keeps the receipt of each reply before the application sees that reply's end.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::SystemTime,
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    Response, StatusCode,
    body::{Body, Frame, Incoming},
    header::{CONTENT_TYPE, HeaderValue},
};
use tokio::{sync::mpsc, task};

use super::{
    reply::{CUT_SHORT, ErrorShape, Failure, Reply, boxed, refusal},
    report::Reporter,
};
use crate::{
    VerifiedBoot,
    receipt::{self, AnyRoute, Flaw, MAX_REPLY_BYTES, Record, Texts, Transcript},
    sse::{DONE, Line, Lines, MESSAGE_STOP},
};

pub type Keeper =
    dyn Fn(&Record<AnyRoute>, &[u8], &Transcript) -> Result<(), Failure> + Send + Sync;

const CODE: &str = "receipt_failed";

/// One request whose reply is on its way.
pub struct Pending {
    pub keeper: Arc<Keeper>,
    pub boot: Arc<VerifiedBoot>,
    pub request: Bytes,
    pub errors: ErrorShape,
    pub reporter: Arc<Reporter>,
}

impl Pending {
    pub async fn relay(self, response: Response<Incoming>) -> Reply {
        let (head, body) = response.into_parts();
        if head.headers.get(CONTENT_TYPE).is_some_and(|kind| kind == "text/event-stream") {
            let (application, pieces) = mpsc::channel(1);
            tokio::spawn(async move {
                tokio::select! {
                    () = application.closed() => {}
                    _ = self.relay_stream(body, &application) => {}
                }
            });
            return Response::from_parts(head, boxed(Relayed(pieces)));
        }
        let whole = match Limited::new(body, 2 * MAX_REPLY_BYTES).collect().await {
            Ok(whole) => whole.to_bytes(),
            Err(_) => {
                return refusal(StatusCode::BAD_GATEWAY, "request_interrupted", CUT_SHORT);
            }
        };
        match async { self.keep(Transcript::of(&whole)?).await }.await {
            Ok(()) => Response::from_parts(head, boxed(Full::new(whole))),
            Err(failure) => {
                let mut reply =
                    refusal(StatusCode::INTERNAL_SERVER_ERROR, CODE, &withheld(&failure));
                // OpenAI's SDKs would otherwise pay for the same answer twice more.
                reply.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
                reply
            }
        }
    }

    /// Passes on whole lines, so that an error can always take the place of the stream's end.
    async fn relay_stream(
        self,
        mut body: Incoming,
        application: &mpsc::Sender<Piece>,
    ) -> Option<()> {
        let (mut unread, mut transcript) = (Lines::default(), Transcript::default());
        let mut progress = Progress::Streaming;
        loop {
            match body.frame().await? {
                Ok(frame) => frame.data_ref().into_iter().for_each(|piece| unread.push(piece)),
                Err(error) => return application.send(Err(error)).await.ok(),
            }
            let (mut lines, mut failure) = (Vec::new(), None);
            while let Some(line) = unread.next() {
                let parsed = Line::parse(line);
                if let Line::Name(b"response.completed" | b"response.incomplete") = parsed {
                    progress = Progress::Holding(Vec::new());
                }
                let read = match (&progress, parsed) {
                    (Progress::Kept, _) => Ok(()),
                    (_, Line::Data { data: DONE, .. } | Line::Name(MESSAGE_STOP)) => {
                        let kept = self.keep(std::mem::take(&mut transcript)).await;
                        let was = std::mem::replace(&mut progress, Progress::Kept);
                        kept.map(|()| lines.extend(was.into_held()))
                    }
                    _ => transcript.add_line(line).map_err(Into::into),
                };
                failure = read.err();
                match &mut progress {
                    _ if failure.is_some() => break,
                    Progress::Holding(held) => held.extend(line),
                    Progress::Streaming | Progress::Kept => lines.extend(line),
                }
            }
            let overlong = (unread.unread_bytes() > MAX_REPLY_BYTES).then(|| Flaw::NotText.into());
            if let Some(failure) = failure.or(overlong) {
                let message = withheld(&failure);
                self.reporter.reply_broke(CODE, &message);
                lines.extend(self.errors.event(CODE, &message).bytes());
                return application.send(Ok(lines.into())).await.ok();
            }
            application.send(Ok(lines.into())).await.ok()?;
        }
    }

    async fn keep(&self, reply: Transcript) -> Result<(), Failure> {
        let (keeper, boot, request) =
            (self.keeper.clone(), self.boot.clone(), self.request.clone());
        task::spawn_blocking(move || {
            let receipt = reply.receipt_any().ok_or(Flaw::Missing)??;
            let claims = boot.appraisal().all_claims().ok_or(Flaw::NoClaims)?;
            let texts = Texts { request: Some(&request), reply: Some(&reply) };
            match receipt::flaws(&receipt, claims, texts, SystemTime::now()).first() {
                Some(&flaw) => Err(flaw.into()),
                None => keeper(&Record::new(receipt, boot.attestation().clone()), &request, &reply),
            }
        })
        .await?
    }
}

enum Progress {
    Streaming,
    /// An application takes a Response's last event for its end, so that waits for the receipt too.
    Holding(Vec<u8>),
    Kept,
}

impl Progress {
    fn into_held(self) -> Vec<u8> {
        if let Self::Holding(held) = self { held } else { Vec::new() }
    }
}

fn withheld(failure: &Failure) -> String {
    format!("the reply's receipt could not be kept: {failure}")
}

type Piece = Result<Bytes, hyper::Error>;

struct Relayed(mpsc::Receiver<Piece>);

impl Body for Relayed {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, hyper::Error>>> {
        self.0.poll_recv(context).map(|piece| piece.map(|piece| piece.map(Frame::data)))
    }
}
