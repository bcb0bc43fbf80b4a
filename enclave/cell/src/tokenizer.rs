//! The tokenizer and chat template, loaded only once the tenant has authenticated.

use std::{error::Error, io, os::fd::OwnedFd, rc::Rc, sync::Arc};

use anchorite_api::Model;
use anchorite_model::adapter::Shape;
use anchorite_sys::SealedMap;
use anchorite_wire::{
    frame,
    model::{Listing, ModelMetadata},
};
use tokio::{sync::OnceCell, task};

use crate::{blocking::run_blocking_and_scrub, failure::Failure};

struct Loaded {
    model: Arc<Model>,
    kv_layout: String,
    projections: Vec<Shape>,
}

struct Source {
    listing: Listing,
    file: Arc<SealedMap>,
    loaded: OnceCell<Loaded>,
}

/// The end of the file, which every cell maps.
struct Tables {
    file: Arc<SealedMap>,
    start: usize,
}

impl AsRef<[u8]> for Tables {
    fn as_ref(&self) -> &[u8] {
        &self.file[self.start..]
    }
}

#[derive(Clone)]
pub struct LazyTokenizer(Rc<Source>);

impl LazyTokenizer {
    pub fn new(memfd: OwnedFd, listing: &Listing) -> io::Result<Self> {
        Ok(Self(Rc::new(Source {
            listing: listing.clone(),
            file: SealedMap::new(memfd)?.into(),
            loaded: OnceCell::new(),
        })))
    }

    /// Loads while the client is busy verifying.
    pub fn warm_up(&self) {
        let tokenizer = self.clone();
        task::spawn_local(async move { drop(tokenizer.model().await) });
    }

    pub async fn model(&self) -> Result<Arc<Model>, Failure> {
        Ok(self.load().await?.model.clone())
    }

    pub async fn projections(&self) -> Result<Vec<Shape>, Failure> {
        Ok(self.load().await?.projections.clone())
    }

    async fn load(&self) -> Result<&Loaded, Failure> {
        // The cause comes from the model's files, and holds no tenant's text.
        let broken = |cause: &dyn Error| {
            Failure::new(
                500,
                "model_failed",
                format!("the model's tokenizer did not load: {cause}"),
            )
        };
        let load = || async {
            let mut rest = &self.0.file[..];
            let (metadata, _) =
                frame::read_head::<ModelMetadata>(&mut rest).map_err(|cause| broken(&cause))?;
            let tables = Arc::new(Tables {
                file: self.0.file.clone(),
                start: self.0.file.len() - rest.len(),
            });
            let Listing { name, aliases, .. } = self.0.listing.clone();
            let (kv_layout, projections) =
                (metadata.kv_layout.clone(), metadata.projections.clone());
            let model =
                run_blocking_and_scrub(move || Model::open(&name, &metadata, tables)).await?;
            let model = model.map_err(|cause| broken(&cause))?.with_aliases(aliases);
            Ok::<_, Failure>(Loaded { model: Arc::new(model), kv_layout, projections })
        };
        self.0.loaded.get_or_try_init(load).await
    }

    /// Known before any job starts, and so before any block exists.
    pub fn kv_layout(&self) -> &str {
        self.0.loaded.get().map_or("", |loaded| &loaded.kv_layout)
    }
}
