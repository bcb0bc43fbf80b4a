//! Authenticates each request, and passes it on. Only the attestation route reads a body from a
//! client that has not authenticated.

use std::rc::Rc;

use anchorite_api::Endpoint;
use anchorite_protocol::{
    ACCESS_HEADER, ACCESS_PATH, ATTEST_PATH, Hex, KEY_PATH, adapter, usage::USERS_PATH,
};
use hyper::Method;

use crate::{
    access,
    adapters::{self, Choice},
    attest::{self, Asker},
    auth,
    clock::Clock,
    connection::Connection,
    failure::Failure,
    generate,
    http::{self, Request, Response},
    lease, user_totals,
};

pub async fn answer(connection: Rc<Connection>, exporter: Hex<32>, request: Request) -> Response {
    let (padding, uri) = (connection.cell.padding(), request.uri().clone());
    let path = adapter::split_path(uri.path()).map_or(uri.path(), |(_, route)| route);
    let mut response = dispatch(&connection, exporter, request)
        .await
        .inspect_err(|failure| connection.cell.tally.refuse(failure))
        .unwrap_or_else(|failure| {
            http::refusal(
                &failure,
                padding.body(anchorite_api::error_body(path, &failure.error), None),
            )
        });
    let list = Some(connection.cell.access.number()).filter(|number| *number > 0);
    if let Some(number) = list.filter(|_| connection.trusted.get()) {
        response.headers_mut().insert(ACCESS_HEADER, number.into());
    }
    connection.close_if_unwipeable(&mut response);
    padding.head(&mut response);
    response
}

async fn dispatch(
    connection: &Rc<Connection>,
    exporter: Hex<32>,
    request: Request,
) -> Result<Response, Failure> {
    let cell = &connection.cell;
    if cell.connections.is_draining() {
        return Err(Failure::draining());
    }
    let (method, path) = (request.method().clone(), request.uri().path().to_owned());
    if path == ATTEST_PATH {
        allow(&method, Method::POST)?;
        let asker = auth::asker(cell, request.headers(), &exporter);
        // A pass may be a former member's, who must not take up the tenant's connections.
        let _running = (asker == Asker::Root).then(|| connection.begin_request()).transpose()?;
        if asker != Asker::Stranger {
            cell.models.served[0].tokenizer.warm_up();
        }
        return attest::answer(cell, request, exporter, asker).await;
    }

    connection.may_hold_plaintext();
    if [KEY_PATH, ACCESS_PATH, USERS_PATH].contains(&&*path) {
        // A stolen gateway must not be able to expire those who bring its revocation.
        let now = if path == ACCESS_PATH { Clock::without_gateways } else { Clock::now };
        let signer = auth::proof(cell, request.headers(), &exporter, now).await?;
        let _running = connection.begin_request()?;
        return match &*path {
            KEY_PATH => lease::answer(cell, request, signer).await,
            ACCESS_PATH => {
                allow(&method, Method::POST)?;
                access::answer(cell, request, signer).await
            }
            _ => {
                allow(&method, Method::GET)?;
                Ok(user_totals::answer(cell, signer).await)
            }
        };
    }

    let bearer = auth::token(cell, request.headers()).await?;
    let running = connection.begin_request()?;
    connection.has_served();
    let (digest, path) = adapter::split_path(&path).map_or((None, &*path), |it| (Some(it.0), it.1));
    let choice = digest.map(|digest| Choice::read(cell, digest, request.headers())).transpose()?;
    let answer = async {
        if let Some(choice) = choice.as_ref().filter(|_| path.is_empty()) {
            allow(&method, Method::PUT)?;
            return adapters::answer(cell, choice.id, request, &bearer.grant).await;
        }
        match Endpoint::at(
            path,
            &cell.models.catalog.with_adapters(adapters::listed(request.headers())?),
        )? {
            Endpoint::Exchange(route) => {
                allow(&method, Method::POST)?;
                generate::answer(cell, route, choice, request, &bearer, running).await
            }
            Endpoint::Fixed(json) => {
                allow(&method, Method::GET)?;
                Ok(http::json(cell.padding().body(json?, None)))
            }
        }
    };
    tokio::select! {
        biased;
        () = cell.access.revoked(&bearer) => Err(Failure::revoked()),
        answer = answer => answer,
    }
}

fn allow(method: &Method, only: Method) -> Result<(), Failure> {
    let refusal =
        || Failure::new(405, "method_not_allowed", format!("this route takes only {only}"));
    (*method == only).then_some(()).ok_or_else(refusal)
}
