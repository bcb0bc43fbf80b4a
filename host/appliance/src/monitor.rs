//! `/metrics`, `/healthz` and `/readyz`. They change nothing, and need no credential.

use std::{convert::Infallible, sync::Arc, time::Duration};

use hyper::{
    Method, Request, Response, StatusCode, header::CONTENT_TYPE, server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, sync::Semaphore, time};

use crate::{
    metrics,
    status::{LiveStatus, Phase},
};

const MAX_CONNECTIONS: usize = 256;
const CONNECTION_LIFE: Duration = Duration::from_secs(5);

pub async fn serve(listener: TcpListener, live_status: LiveStatus) {
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let live_status = live_status.clone();
        let service = service_fn(move |request| std::future::ready(answer(&request, &live_status)));
        tokio::spawn(async move {
            let connection = http1::Builder::new()
                .keep_alive(false)
                .max_buf_size(16 << 10)
                .serve_connection(TokioIo::new(socket), service);
            let _ = (time::timeout(CONNECTION_LIFE, connection).await, slot);
        });
    }
}

fn answer<B>(
    request: &Request<B>,
    live_status: &LiveStatus,
) -> Result<Response<String>, Infallible> {
    let phase = live_status.phase();
    let verdict = |good| {
        let status = if good { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        (status, format!("{phase}\n"))
    };
    let (status, body) = match request.uri().path() {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into())
        }
        "/metrics" => (StatusCode::OK, metrics::render(&live_status.status())),
        "/healthz" => verdict(phase != Phase::Lost),
        "/readyz" => match live_status.cannot_attest().filter(|_| phase == Phase::Ready) {
            Some(cause) => (StatusCode::SERVICE_UNAVAILABLE, format!("cannot attest: {cause}\n")),
            None => verdict(phase == Phase::Ready),
        },
        _ => (StatusCode::NOT_FOUND, "try /metrics, /healthz or /readyz\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let text = hyper::header::HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
    response.headers_mut().insert(CONTENT_TYPE, text);
    Ok(response)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_appliance_that_cannot_attest_is_alive_and_not_ready() {
        let live_status = LiveStatus::default();
        let statuses = || {
            let ask = |path| answer(&Request::get(path).body(()).unwrap(), &live_status).unwrap();
            ["/healthz", "/readyz"].map(|path| ask(path).status().as_u16())
        };
        live_status.booted();
        for set in [LiveStatus::set_collateral_gap, LiveStatus::set_report_failure] {
            set(&live_status, Some("a cause".into()));
            assert!(statuses() == [200, 503] && !live_status.status().is_ready());
            set(&live_status, None);
            assert!(statuses() == [200, 200] && live_status.status().is_ready());
        }
    }
}
