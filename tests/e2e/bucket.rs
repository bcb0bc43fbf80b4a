//! The sealed cache on a stand-in for an S3 store that lacks the bulk delete call.

use std::{collections::BTreeMap, convert::Infallible, net::TcpListener, thread};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Method, Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::sync::watch;

use crate::{operations::operate, support::*};

/// No write is answered until so many have arrived.
const SIDE_BY_SIDE: usize = 4;

#[derive(Default)]
struct Contents {
    objects: BTreeMap<String, Bytes>,
    writes: usize,
    deletes: usize,
    most_bytes: usize,
}

type Bucket = watch::Sender<Contents>;

async fn answer(bucket: Bucket, request: Request<Incoming>) -> (u16, Bytes) {
    let (head, body) = request.into_parts();
    let key = head.uri.path().strip_prefix("/blocks/").unwrap_or_default().to_owned();
    match head.method {
        Method::PUT => {
            let Ok(body) = body.collect().await else { return (400, Bytes::new()) };
            bucket.send_modify(|it| it.writes += 1);
            drop(bucket.subscribe().wait_for(|it| it.writes >= SIDE_BY_SIDE).await);
            bucket.send_modify(|it| {
                it.objects.insert(key, body.to_bytes());
                it.most_bytes = it.most_bytes.max(it.objects.values().map(Bytes::len).sum());
            });
            (200, Bytes::new())
        }
        Method::DELETE => {
            bucket.send_modify(|it| it.deletes += usize::from(it.objects.remove(&key).is_some()));
            (204, Bytes::new())
        }
        // One tenant uses the bucket, so every key has the prefix that is asked for.
        Method::GET if key.is_empty() => {
            let entry = |(key, body): (&String, &Bytes)| {
                format!(
                    "<Contents><Key>{key}</Key><Size>{}</Size>\
                     <LastModified>2020-01-01T00:00:00Z</LastModified></Contents>",
                    body.len()
                )
            };
            let entries: String = bucket.borrow().objects.iter().map(entry).collect();
            (200, format!("<ListBucketResult>{entries}</ListBucketResult>").into())
        }
        Method::GET => {
            bucket.borrow().objects.get(&key).map_or((404, Bytes::new()), |it| (200, it.clone()))
        }
        _ => (501, "<Error><Code>NotImplemented</Code></Error>".into()),
    }
}

/// The store has a thread of its own, since tests block theirs while a command runs.
fn rig_and_bucket(settings: &str) -> (Rig, Bucket) {
    let (listener, bucket) = (TcpListener::bind("127.0.0.1:0").unwrap(), Bucket::default());
    let (address, served) = (listener.local_addr().unwrap(), bucket.clone());
    let service = service_fn(move |request| {
        let answer = answer(served.clone(), request);
        async {
            let (status, body) = answer.await;
            let response = Response::builder().status(status).header("etag", "\"0\"");
            Ok::<_, Infallible>(response.body(Full::new(body)).unwrap())
        }
    });
    listener.set_nonblocking(true).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    thread::spawn(move || {
        runtime.block_on(async {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((socket, _)) = listener.accept().await {
                let socket = TokioIo::new(socket);
                tokio::spawn(http1::Builder::new().serve_connection(socket, service.clone()));
            }
        })
    });
    let rig = Rig::from(Plan {
        settings: format!(
            "{settings}\n[store.s3]\nbucket = 'blocks'\nendpoint = 'http://{address}'"
        ),
        wrapper: &["env", "AWS_ACCESS_KEY_ID=test", "AWS_SECRET_ACCESS_KEY=test", "NO_PROXY=*"],
        ..Plan::default()
    });
    (rig, bucket)
}

#[tokio::test]
async fn writes_run_side_by_side_and_forget_and_remove_need_no_bulk_delete() {
    let (mut rig, bucket) = rig_and_bucket("");
    let (request, stored) =
        (prompt(&"a long story ".repeat(40), 2), || bucket.borrow().objects.len());
    ask(&rig.client(0), &request).await;
    until("blocks are stored", || stored() >= SIDE_BY_SIDE).await;
    rig.restart().await;
    assert!(cached(&ask(&rig.client(0), &request).await) > 500);

    let output = anchorite(rig.folder.path(), &format!("key forget {}", rig.target(0)));
    assert!(output.status.success() && stored() == 0, "{output:?}");

    ask(&rig.client(0), &request).await;
    until("blocks are stored again", || stored() > 0).await;
    operate(&rig, "tenant remove t0").unwrap();
    assert_eq!(stored(), 0);
    assert!(!rig.log().contains("store_failed"), "{}", rig.log());
}

#[tokio::test]
async fn writes_side_by_side_evict_and_never_pass_the_quota() {
    let (mut rig, bucket) = rig_and_bucket("quota.host_storage = '300KiB'");
    ask(&rig.client(0), &prompt(&"a long story ".repeat(160), 2)).await;
    until("blocks are evicted", || bucket.borrow().deletes > 0).await;
    rig.stop(rustix::process::Signal::TERM).await;
    assert!((200 << 10..=300 << 10).contains(&bucket.borrow().most_bytes));
    assert!(!rig.log().contains("store_failed"), "{}", rig.log());
}
