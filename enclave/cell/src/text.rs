//! The tokenizer and chat template, loaded only once the tenant has shown itself.

use std::{io, os::fd::OwnedFd, rc::Rc, sync::Arc};

use anchorite_api::Model;
use anchorite_sys::SealedMap;
use anchorite_wire::{frame, model::ModelText};
use tokio::{sync::OnceCell, task};

use crate::http::Failure;

struct Loaded {
    model: Arc<Model>,
    kv_layout: String,
}

struct Source {
    name: String,
    file: SealedMap,
    loaded: OnceCell<Loaded>,
}

#[derive(Clone)]
pub struct Text(Rc<Source>);

impl Text {
    pub fn new(memfd: OwnedFd, name: &str) -> io::Result<Self> {
        Ok(Self(Rc::new(Source {
            name: name.into(),
            file: SealedMap::new(memfd)?,
            loaded: OnceCell::new(),
        })))
    }

    /// Loads while the client is busy verifying.
    pub fn warm_up(&self) {
        let text = self.clone();
        task::spawn_local(async move { drop(text.model().await) });
    }

    pub async fn model(&self) -> Result<Arc<Model>, Failure> {
        let broken = || Failure::new(500, "model_failed", "the model's tokenizer did not load");
        let load = || async {
            let (text, _) =
                frame::read::<ModelText>(&mut &self.0.file[..]).map_err(|_| broken())?;
            let (name, kv_layout) = (self.0.name.clone(), text.kv_layout.clone());
            let model = aside(move || Model::load(&name, &text)).await?.map_err(|_| broken())?;
            Ok::<_, Failure>(Loaded { model: Arc::new(model), kv_layout })
        };
        Ok(self.0.loaded.get_or_try_init(load).await?.model.clone())
    }

    /// Known before any job starts, and so before any block exists.
    pub fn kv_layout(&self) -> &str {
        self.0.loaded.get().map_or("", |loaded| &loaded.kv_layout)
    }
}

/// Runs slow work on another thread, so that the tenant's other streams go on, and wipes its stack.
pub async fn aside<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Failure> {
    #[inline(never)]
    fn in_own_frame<T>(work: impl FnOnce() -> T) -> Box<T> {
        Box::new(work())
    }
    let finished = task::spawn_blocking(|| {
        let outcome = in_own_frame(work);
        anchorite_wipe::scrub_stack();
        outcome
    });
    finished.await.map(|outcome| *outcome).map_err(|_| Failure::internal())
}
