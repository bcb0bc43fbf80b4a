//! Keeps verified connections to the replicas behind one address, and the KV key lent while they are in use.

use std::{
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anchorite_protocol::{
    ACCESS_HEADER, AccessList, DRAINING_HEADER, Hex, KeyStatus, PublicKey, RootSigned, TenantKeys,
    usage::ByUser,
};
use anchorite_verify::Policy;
use hyper::{Response, body::Incoming};
use tokio::time;

use crate::{
    Adapter, Attested, Call, Caller, DEFAULT_USER, Endpoint, Error, Lease, Unverified,
    VerifiedBoot,
    adapters::{self, Adapters, Sending},
    lock,
    metrics::{self, Metrics},
    pool::Pool,
    retry::Attempts,
    server_name::ServerNameIndex,
    verdicts::Verdicts,
};

const LONGEST_IDLE: Duration = Duration::from_secs(60);
/// Reading the cell's lease before a loan costs a round trip, so it is not done for each.
const LEASE_CHECK_INTERVAL: Duration = Duration::from_secs(60);

/// What holds for all of a [`Client`]'s calls.
#[derive(Debug, Clone)]
pub struct Options {
    /// Names the cache scope.
    pub user: String,
    /// The terms on which the KV key is lent.
    pub lease: Lease,
    /// Asks for one streamed frame in each such interval, whatever the model's pace.
    pub clock: Option<Duration>,
}

impl Default for Options {
    fn default() -> Self {
        Self { user: DEFAULT_USER.into(), lease: Lease::default(), clock: None }
    }
}

/// What [`Client::on_notice`] tells.
#[non_exhaustive]
pub enum Notice<'a> {
    /// A cell's evidence met the policy.
    Verified(&'a VerifiedBoot),
    /// Another client had lent the key with the opposite setting. This one now holds for both.
    HostStorageChanged(bool),
    /// This client did not ask for host storage, but [joined](Client::join_lease) a lease with it.
    HostStorageKept,
    /// A cell had a newer access list. A program that saves it can carry it to other boots.
    AccessList(&'a RootSigned<AccessList>),
}

/// A connection whose cell holds these keys.
struct Ready {
    connection: Attested,
    keys: Arc<TenantKeys>,
    /// The verdicts under which it was admitted. A new policy replaces them, and so retires it.
    verdicts: Arc<Verdicts>,
    name_index: ServerNameIndex,
    /// `None` if the key is to be lent before the next call.
    lent: Option<Instant>,
    /// The number of the cell's access list, once lists have been exchanged.
    list: Option<u64>,
}

pub(crate) struct Overview {
    pub boot: Arc<VerifiedBoot>,
    /// A member has no key to lend.
    pub key: Option<KeyStatus>,
    /// The first release's cell does not count it.
    pub usage: Option<ByUser>,
}

/// One tenant's client of an appliance, or of the replicas behind one address.
pub struct Client {
    pub(crate) endpoint: Endpoint,
    options: Options,
    verdicts: Mutex<Arc<Verdicts>>,
    pub(crate) public_key: PublicKey,
    keys: Mutex<Arc<TenantKeys>>,
    /// The newest that it has seen, which it carries to every cell.
    access_list: Mutex<Option<RootSigned<AccessList>>>,
    latest_keys: Mutex<Box<dyn Fn() -> Option<TenantKeys> + Send>>,
    adapters: Mutex<Arc<Adapters>>,
    joins_lease: AtomicBool,
    lease_checked: Mutex<Option<Instant>>,
    idle: Pool<Ready>,
    on_detour: Mutex<DetourListener>,
    on_notice: Mutex<Option<NoticeListener>>,
    pub(crate) metrics: Metrics,
}

type DetourListener = Box<dyn FnMut(&Error) + Send>;
type NoticeListener = Box<dyn FnMut(Notice<'_>) + Send>;

impl Client {
    /// Connects to nothing yet.
    pub fn new(
        endpoint: Endpoint,
        keys: TenantKeys,
        policy: Policy,
        options: Options,
    ) -> Arc<Self> {
        Arc::new(Self {
            endpoint,
            options,
            verdicts: Mutex::new(Verdicts::new(policy)),
            public_key: keys.public_key(),
            access_list: Mutex::new(keys.access_list().cloned()),
            keys: Mutex::new(Arc::new(keys)),
            latest_keys: Mutex::new(Box::new(|| None)),
            adapters: Mutex::default(),
            joins_lease: AtomicBool::new(false),
            lease_checked: Mutex::new(None),
            idle: Pool::new(),
            on_detour: Mutex::new(Box::new(|_| ())),
            on_notice: Mutex::new(None),
            metrics: Metrics::new(),
        })
    }

    /// Asks `latest` before each call, so that a rotated KV key or a new credential is used at once.
    /// The keys of another tenant are ignored.
    pub fn follow_keys(&self, latest: impl Fn() -> Option<TenantKeys> + Send + 'static) {
        *lock(&self.latest_keys) = Box::new(latest);
    }

    /// Has each call whose `model` is `name` run with this adapter, in place of any that had the name.
    pub fn add_adapter(&self, name: &str, adapter: Adapter) -> io::Result<()> {
        let added = Arc::make_mut(&mut lock(&self.adapters)).add(name, adapter);
        added.map_err(|cause| io::Error::new(io::ErrorKind::InvalidInput, cause))
    }

    /// Has a cell judge that adapter now, so that a refusal shows before the first call.
    pub async fn check_adapter(&self, name: &str) -> Result<(), Error> {
        let (all, caller) = (lock(&self.adapters).clone(), self.own_caller());
        let adapter = all.get(name).ok_or(Error::AdapterNotAllowed)?;
        let call = Call::post("/tokenize", &serde_json::json!({"prompt": ""}));
        let check = async |name_index| {
            let Ready { mut connection, keys, .. } = self.open(name_index).await?;
            let sending = Sending { keys: &keys, caller: &caller, series: None, call: &call };
            let response = adapters::send_under(name, adapter, &mut connection, &sending).await?;
            Error::unless_success(response).await.map(drop)
        };
        self.persist(&check).await
    }

    /// Tells `listener` each time that a replica failed the policy and another took its place.
    pub fn on_detour(&self, listener: impl FnMut(&Error) + Send + 'static) {
        *lock(&self.on_detour) = Box::new(listener);
    }

    /// Tells `listener` what a person would want to know. One loan of the key a minute then takes
    /// one more round trip, to see the lease that it replaces.
    pub fn on_notice(&self, listener: impl FnMut(Notice<'_>) + Send + 'static) {
        *lock(&self.on_notice) = Some(Box::new(listener));
    }

    /// Lends the key on terms [joined](Lease::joining) with the cell's present ones, as suits a
    /// short-lived program that may run beside a proxy.
    pub fn join_lease(&self) {
        self.joins_lease.store(true, Relaxed);
    }

    /// Binds every later call to this policy: all verdicts and idle connections are dropped, so
    /// each cell is attested again. Calls that were already sent run on.
    pub fn set_policy(&self, policy: Policy) {
        *lock(&self.verdicts) = Verdicts::new(policy);
        self.idle.clear();
        self.metrics.count(metrics::POLICY_RELOADS, "ok");
        self.metrics.set(metrics::POLICY_STALE, 0);
    }

    /// As [`set_policy`](Self::set_policy), if the policy could be read. Otherwise the old one
    /// stays, and the [metrics](Self::metrics) show it as stale.
    pub fn reload_policy<E>(&self, read: Result<Policy, E>) -> Result<(), E> {
        read.map(|policy| self.set_policy(policy)).inspect_err(|_| {
            self.metrics.count(metrics::POLICY_RELOADS, "failed");
            self.metrics.set(metrics::POLICY_STALE, 1);
        })
    }

    /// What this client and its [`Proxy`](crate::Proxy) have counted, in Prometheus's text format.
    pub fn metrics(&self) -> String {
        self.metrics.set(metrics::IDLE_CONNECTIONS, self.idle.len() as u64);
        self.metrics.render()
    }

    pub(crate) fn verdicts(&self) -> Arc<Verdicts> {
        lock(&self.verdicts).clone()
    }

    pub(crate) fn keys(&self) -> Arc<TenantKeys> {
        let mut keys = lock(&self.keys);
        if let Some(latest) = lock(&self.latest_keys)()
            && latest.public_key() == self.public_key
        {
            latest.access_list().inspect(|list| _ = self.learn(list));
            let credential = |keys: &TenantKeys| keys.credential().map(|it| it.id());
            let is_rotated =
                latest.lends_key() && latest.kv_key().expose() != keys.kv_key().expose();
            if is_rotated || credential(&latest) != credential(&keys) {
                *keys = Arc::new(latest);
            }
        }
        keys.clone()
    }

    /// True if the list is news.
    fn learn(&self, list: &RootSigned<AccessList>) -> bool {
        let mut own = lock(&self.access_list);
        let is_newer = own.as_ref().is_none_or(|own| own.number < list.number);
        if is_newer {
            *own = Some(list.clone());
        }
        is_newer
    }

    fn list_number(&self) -> u64 {
        lock(&self.access_list).as_ref().map_or(0, |list| list.number)
    }

    pub(crate) fn own_caller(&self) -> Caller {
        Caller::User(self.options.user.clone())
    }

    /// Verifies the appliance now, so that a refusal shows before the first call.
    pub async fn verify(&self) -> Result<Arc<VerifiedBoot>, Error> {
        let ready = self.persist(|name_index| self.open(name_index)).await?;
        let boot = ready.connection.boot().clone();
        self.keep(ready);
        Ok(boot)
    }

    /// As [`verify`](Self::verify), with what the cell holds for the tenant.
    pub(crate) async fn overview(&self) -> Result<Overview, Error> {
        let mut ready = self.persist(|name_index| self.open(name_index)).await?;
        let Ready { connection, keys, .. } = &mut ready;
        let key = if keys.lends_key() { Some(connection.key_status(keys).await?) } else { None };
        let usage = connection.usage_by_user(keys).await.ok();
        let overview = Overview { boot: connection.boot().clone(), key, usage };
        self.keep(ready);
        Ok(overview)
    }

    /// Returns the cell's response, whatever its status. Dropping its body stops the work.
    ///
    /// A call is tried again, on another replica if there is one, only while it cannot have
    /// started: its body has not been sent, or a cell that is ending has said so.
    pub async fn send(self: &Arc<Self>, call: &Call) -> Result<Response<Incoming>, Error> {
        self.send_as(&self.own_caller(), call).await
    }

    /// As [`send`](Self::send), on someone else's behalf.
    pub async fn send_as(
        self: &Arc<Self>,
        caller: &Caller,
        call: &Call,
    ) -> Result<Response<Incoming>, Error> {
        self.send_numbered(caller, None, call).await
    }

    pub(crate) async fn send_numbered(
        self: &Arc<Self>,
        caller: &Caller,
        series: Option<Hex<16>>,
        call: &Call,
    ) -> Result<Response<Incoming>, Error> {
        if let Some(ready) = self.take_idle() {
            match self.send_on(ready, caller, series, call).await {
                Err(error) if error.is_transient() => {}
                outcome => return outcome,
            }
        }
        self.persist(|name_index| async move {
            self.send_on(self.open(name_index).await?, caller, series, call).await
        })
        .await
    }

    async fn persist<T, F>(&self, attempt: impl Fn(ServerNameIndex) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut attempts = Attempts::begin();
        loop {
            let pause = match attempt(attempts.name_index).await {
                Ok(outcome) => {
                    if let Some(error) = &attempts.distrust {
                        self.metrics.count(metrics::DETOURS, "");
                        lock(&self.on_detour)(error);
                    }
                    return Ok(outcome);
                }
                Err(error) => attempts.after(error)?,
            };
            time::sleep(pause).await;
        }
    }

    async fn send_on(
        self: &Arc<Self>,
        mut ready: Ready,
        caller: &Caller,
        series: Option<Hex<16>>,
        call: &Call,
    ) -> Result<Response<Incoming>, Error> {
        // After a restart, a cell takes no token of the root's until it has been given the list key.
        self.make_ready(&mut ready, !matches!(caller, Caller::User(_))).await?;
        let call = Call { clock: call.clock.or(self.options.clock), ..call.clone() };
        let (adapters, sending) = (
            lock(&self.adapters).clone(),
            Sending { keys: &ready.keys, caller, series, call: &call },
        );
        let sending = adapters.send(&mut ready.connection, &sending);
        let mut response = self.renewing(ready.name_index, sending).await?;
        if response.headers().contains_key(DRAINING_HEADER) {
            response = Error::unless_success(response).await?;
        }
        let listed = response.headers_mut().remove(ACCESS_HEADER);
        let listed = listed.and_then(|number| number.to_str().ok()?.parse().ok()).unwrap_or(0);
        let client = self.clone();
        tokio::spawn(async move {
            let is_open = client.renewing(ready.name_index, ready.connection.reusable()).await;
            let is_behind = listed > client.list_number();
            if is_open && (!is_behind || client.exchange_lists(&mut ready).await.is_ok()) {
                client.keep(ready);
            }
        });
        Ok(response)
    }

    /// Brings the cell what it lacks. The list goes first, since it may end a thief's lease.
    async fn make_ready(&self, ready: &mut Ready, needs_list_key: bool) -> Result<(), Error> {
        let is_due = match ready.list {
            Some(number) => number < self.list_number(),
            // A tenant that has neither may be served by a release that knows no lists.
            None => needs_list_key || ready.keys.credential().is_some() || self.list_number() > 0,
        };
        if is_due {
            self.exchange_lists(ready).await?;
        }
        let is_stale = ready.lent.is_none_or(|lent| lent.elapsed() > self.options.lease.ttl / 3);
        if is_stale && ready.keys.lends_key() {
            self.lend(&mut ready.connection, &ready.keys).await?;
            ready.lent = Some(Instant::now());
        }
        Ok(())
    }

    async fn exchange_lists(&self, ready: &mut Ready) -> Result<(), Error> {
        let own = lock(&self.access_list).clone();
        let theirs = ready.connection.exchange_access_list(&ready.keys, own.as_ref()).await?;
        // A new list may have ended the lease.
        (ready.list, ready.lent) = (Some(theirs.number), None);
        if let Some(list) = theirs.newer.filter(|list| self.learn(list)) {
            self.notify(Notice::AccessList(&list));
        }
        Ok(())
    }

    /// Keeps the lease alive, over other connections, for as long as the work takes.
    async fn renewing<T>(&self, name_index: ServerNameIndex, work: impl Future<Output = T>) -> T {
        let lends_key = lock(&self.keys).lends_key();
        let renew = async {
            loop {
                time::sleep(self.options.lease.ttl / 3).await;
                let _ = self.open(name_index).await;
            }
        };
        tokio::select! {
            outcome = work => outcome,
            never = renew, if lends_key => never,
        }
    }

    fn is_current(&self, verdicts: &Arc<Verdicts>) -> bool {
        Arc::ptr_eq(verdicts, &lock(&self.verdicts))
    }

    fn keep(&self, ready: Ready) {
        let boot = ready.connection.boot();
        // The cell closes a used connection before its wipe delay is over.
        let still_open = Duration::from_millis(boot.claims().wipe_delay_ms.into()) / 2;
        let life = still_open.min(boot.reuse_left()).min(LONGEST_IDLE);
        if self.is_current(&ready.verdicts) {
            self.idle.put(ready, life);
        }
    }

    fn take_idle(&self) -> Option<Ready> {
        let keys = self.keys();
        self.idle.take(|ready| {
            Arc::ptr_eq(&ready.keys, &keys)
                && self.is_current(&ready.verdicts)
                && !ready.connection.boot().reuse_left().is_zero()
                && !ready.connection.is_closed()
        })
    }

    /// The cell behind a new connection may itself be new, so each is lent the key.
    async fn open(&self, name_index: ServerNameIndex) -> Result<Ready, Error> {
        loop {
            let (keys, verdicts) = (self.keys(), self.verdicts());
            let unverified =
                Unverified::connect_by(&self.endpoint, keys.tenant_id(), name_index).await?;
            let connection =
                verdicts.admit(unverified, &keys, |outcome| self.attested(outcome)).await?;
            // The policy may have been replaced meanwhile.
            if self.is_current(&verdicts) {
                let mut ready =
                    Ready { connection, keys, verdicts, name_index, lent: None, list: None };
                self.make_ready(&mut ready, false).await?;
                self.metrics.count(metrics::CONNECTIONS, "");
                return Ok(ready);
            }
        }
    }

    async fn lend(&self, connection: &mut Attested, keys: &TenantKeys) -> Result<(), Error> {
        let (wanted, joins) = (self.options.lease, self.joins_lease.load(Relaxed));
        if !joins && !self.lease_check_is_due() {
            return connection.lend_key(keys, wanted).await.map(drop);
        }
        let present = connection.key_status(keys).await?;
        let lease = if joins { wanted.joining(&present) } else { wanted };
        connection.lend_key(keys, lease).await?;
        *lock(&self.lease_checked) = Some(Instant::now());
        if present.leased && present.host_storage != lease.host_storage {
            self.notify(Notice::HostStorageChanged(lease.host_storage));
        } else if lease.host_storage != wanted.host_storage {
            self.notify(Notice::HostStorageKept);
        }
        Ok(())
    }

    fn lease_check_is_due(&self) -> bool {
        let is_heard = lock(&self.on_notice).is_some();
        is_heard && lock(&self.lease_checked).is_none_or(|at| at.elapsed() > LEASE_CHECK_INTERVAL)
    }

    fn attested(&self, outcome: &Result<Attested, Error>) {
        let verdict = match outcome {
            Ok(connection) => {
                self.notify(Notice::Verified(connection.boot()));
                "accepted"
            }
            Err(error) if error.is_distrust() => {
                for code in error.refusal_codes() {
                    self.metrics.count(metrics::REFUSALS, code);
                }
                "refused"
            }
            Err(_) => "failed",
        };
        self.metrics.count(metrics::ATTESTATIONS, verdict);
    }

    fn notify(&self, notice: Notice<'_>) {
        if let Some(listener) = &mut *lock(&self.on_notice) {
            listener(notice);
        }
    }
}
