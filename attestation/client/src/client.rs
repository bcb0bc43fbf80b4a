//! Keeps verified connections to one appliance, and the KV key lent while they are in use.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anchorite_protocol::TenantKeys;
use anchorite_verify::Policy;
use hyper::{Response, body::Incoming};
use tokio::time;

use crate::{Attested, Call, DEFAULT_USER, Endpoint, Error, Lease, Unverified, VerifiedBoot};

#[derive(Debug, Clone)]
pub struct Options {
    /// Names the cache scope.
    pub user: String,
    pub lease: Lease,
    /// Asks for one streamed frame in each such interval, whatever the model's pace.
    pub clock: Option<Duration>,
}

impl Default for Options {
    fn default() -> Self {
        Self { user: DEFAULT_USER.into(), lease: Lease::default(), clock: None }
    }
}

/// A connection whose cell holds these keys.
struct Ready {
    connection: Attested,
    keys: Arc<TenantKeys>,
    lent: Instant,
    used: Instant,
}

/// One tenant's way to one appliance.
pub struct Client {
    endpoint: Endpoint,
    policy: Policy,
    options: Options,
    keys: Mutex<Arc<TenantKeys>>,
    latest_keys: Mutex<Box<dyn Fn() -> Option<TenantKeys> + Send>>,
    idle: Mutex<Vec<Ready>>,
    /// Held while attesting, so that connections opened together share one attestation.
    boot: tokio::sync::Mutex<Option<Arc<VerifiedBoot>>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Client {
    /// Connects to nothing yet.
    pub fn new(
        endpoint: Endpoint,
        keys: TenantKeys,
        policy: Policy,
        options: Options,
    ) -> Arc<Self> {
        let (idle, boot) = Default::default();
        Arc::new(Self {
            endpoint,
            policy,
            options,
            keys: Mutex::new(Arc::new(keys)),
            latest_keys: Mutex::new(Box::new(|| None)),
            idle,
            boot,
        })
    }

    /// Asks `latest` before each call, so that a rotated KV key is used at once. The keys of
    /// another tenant are ignored.
    pub fn follow_keys(&self, latest: impl Fn() -> Option<TenantKeys> + Send + 'static) {
        *lock(&self.latest_keys) = Box::new(latest);
    }

    fn keys(&self) -> Arc<TenantKeys> {
        let mut keys = lock(&self.keys);
        if let Some(latest) = lock(&self.latest_keys)()
            && latest.kv_key().expose() != keys.kv_key().expose()
            && latest.tenant_id() == keys.tenant_id()
        {
            *keys = Arc::new(latest);
        }
        keys.clone()
    }

    /// Verifies the appliance now, so that a refusal shows before the first call.
    pub async fn verify(&self) -> Result<Arc<VerifiedBoot>, Error> {
        let ready = self.open().await?;
        let boot = ready.connection.boot().clone();
        lock(&self.idle).push(ready);
        Ok(boot)
    }

    /// Returns the cell's response, whatever its status. Dropping its body stops the work.
    pub async fn send(self: &Arc<Self>, call: &Call) -> Result<Response<Incoming>, Error> {
        if let Some(ready) = self.take_idle() {
            match self.send_on(ready, call).await {
                // The cell closed the connection first, or has gone. No reply had begun.
                Err(Error::Http(_)) => {}
                outcome => return outcome,
            }
        }
        self.send_on(self.open().await?, call).await
    }

    async fn send_on(
        self: &Arc<Self>,
        mut ready: Ready,
        call: &Call,
    ) -> Result<Response<Incoming>, Error> {
        let Options { user, lease, clock } = &self.options;
        if ready.lent.elapsed() > lease.ttl / 3 {
            ready.connection.lend_key(&ready.keys, *lease).await?;
            ready.lent = Instant::now();
        }
        let call = Call { clock: call.clock.or(*clock), ..call.clone() };
        let response = self.renewing(ready.connection.send(&ready.keys, user, &call)).await?;
        let client = self.clone();
        tokio::spawn(async move {
            if client.renewing(ready.connection.reusable()).await {
                lock(&client.idle).push(Ready { used: Instant::now(), ..ready });
            }
        });
        Ok(response)
    }

    /// Keeps the lease alive, over other connections, for as long as the work takes.
    async fn renewing<T>(&self, work: impl Future<Output = T>) -> T {
        let renew = async {
            loop {
                time::sleep(self.options.lease.ttl / 3).await;
                let _ = self.open().await;
            }
        };
        tokio::select! {
            outcome = work => outcome,
            never = renew => never,
        }
    }

    fn take_idle(&self) -> Option<Ready> {
        let (keys, mut idle) = (self.keys(), lock(&self.idle));
        idle.retain(|ready| {
            let boot = ready.connection.boot();
            // The cell closes a used connection before its wipe delay is over.
            let still_open = ready.used.elapsed()
                < Duration::from_millis(boot.claims().wipe_delay_ms.into()) / 2;
            still_open
                && Arc::ptr_eq(&ready.keys, &keys)
                && (boot.is_fresh() || self.policy.max_age().is_zero())
        });
        idle.pop()
    }

    /// The cell behind a new connection may itself be new, so each is lent the key.
    async fn open(&self) -> Result<Ready, Error> {
        let keys = self.keys();
        let unverified = Unverified::connect(&self.endpoint, keys.tenant_id()).await?;
        let mut known = self.boot.lock().await;
        let resumed = match &*known {
            Some(boot) => unverified.resume(boot),
            None => Err(Box::new(unverified)),
        };
        let mut connection = match resumed {
            Ok(connection) => connection,
            Err(unverified) => unverified.verify(&keys, &self.policy).await?,
        };
        *known = Some(connection.boot().clone());
        drop(known);
        connection.lend_key(&keys, self.options.lease).await?;
        Ok(Ready { connection, keys, lent: Instant::now(), used: Instant::now() })
    }
}
