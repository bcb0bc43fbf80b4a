//! Keeps one started engine for each model, so that a request need not wait for a start. It has
//! never seen a tenant, and serves one lease like any other.

use std::{future, rc::Rc, time::Duration};

use tokio::{
    sync::{Mutex, watch},
    time,
};

use crate::{
    Appliance,
    engine::{EngineProcess, EngineSize},
    model::SealedModel,
};

/// Before the next spare starts, so that it does not compete with the request that took the last.
const PAUSE: Duration = Duration::from_millis(150);

#[derive(Default)]
pub struct Spare {
    /// That of the last engine to be leased, or `None` for no spare.
    size: watch::Sender<Option<EngineSize>>,
    /// Locked while it starts.
    engine: Mutex<Option<(EngineSize, Rc<EngineProcess>)>>,
}

impl Spare {
    /// For the time before any request.
    pub fn suggest(&self, size: EngineSize) {
        self.size.send_if_modified(|known| known.is_none() && known.replace(size).is_none());
    }

    /// Waits for one that is starting, since a new one would be ready no sooner.
    pub async fn take(&self, size: EngineSize) -> Option<Rc<EngineProcess>> {
        let mut found = None;
        if *self.size.borrow() == Some(size) {
            found = self
                .engine
                .lock()
                .await
                .take_if(|(own, engine)| *own == size && engine.is_running());
        }
        // If the caller must start its own, no spare competes with that.
        self.size.send_replace(None);
        found.map(|(_, engine)| engine)
    }

    /// Once the caller of `take` has its engine.
    pub fn replace(&self, size: EngineSize) {
        self.size.send_replace(Some(size));
    }
}

/// A spare that fails is not replaced until the next request, which then learns why.
pub async fn keep(appliance: Rc<Appliance>, model: usize) {
    let (spare, model) = (&appliance.spares[model], &appliance.models[model]);
    let mut sizes = spare.size.subscribe();
    loop {
        let size = *sizes.borrow_and_update();
        tokio::select! {
            _ = sizes.changed() => {}
            () = hold(&appliance, model, spare, size) => {}
        }
        spare.engine.lock().await.take();
    }
}

/// Returns when another engine needs its room on the GPU.
async fn hold(
    appliance: &Rc<Appliance>,
    model: &SealedModel,
    spare: &Spare,
    size: Option<EngineSize>,
) {
    let Some(size) = size else { return future::pending().await };
    let on_gpu = appliance.gpu.as_ref().map(|gpu| &gpu.pool).zip(size.gpu_bytes);
    let reservation = loop {
        time::sleep(PAUSE).await;
        match on_gpu.map(|(pool, bytes)| pool.take_unwanted(bytes)) {
            Some(None) => {}
            // On the CPU a start is short, and not worth a pause in anyone's stream.
            None if !appliance.cores.are_idle() => {}
            reservation => break reservation.flatten(),
        }
    };
    let start = async {
        let mut place = spare.engine.lock().await;
        *place = EngineProcess::start(appliance, model, size, reservation, None)
            .await
            .ok()
            .map(|it| (size, it));
        drop(place);
        future::pending().await
    };
    match on_gpu {
        Some((pool, _)) => tokio::select! { biased; () = pool.crowded() => {}, () = start => {} },
        None => start.await,
    }
}
