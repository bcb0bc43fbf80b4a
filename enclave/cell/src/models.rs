//! The tenant's models, each with its tokenizer, its engine and its usage.

use std::{cell::RefCell, io, os::fd::OwnedFd};

use anchorite_api::Catalog;
use anchorite_protocol::{Hex, usage::Totals};
use anchorite_wire::model::Listing;
use tokio::sync::mpsc::UnboundedReceiver;

use crate::{
    jobs::{Command, EngineHandle},
    restore_cost::RestoreCost,
    tokenizer::LazyTokenizer,
};

pub struct ServedModel {
    pub digest: Hex<32>,
    pub tokenizer: LazyTokenizer,
    pub engine: EngineHandle,
    pub restore_cost: RestoreCost,
    /// What the supervisor has not yet been told.
    pub unreported: RefCell<Totals>,
}

pub struct Models {
    pub catalog: Catalog,
    /// In the catalog's order.
    pub served: Vec<ServedModel>,
}

impl Models {
    /// Also returns what each model's engine task listens to.
    pub fn new(
        listings: &[Listing],
        metadata: Vec<OwnedFd>,
    ) -> io::Result<(Self, Vec<UnboundedReceiver<Command>>)> {
        if listings.is_empty() || listings.len() != metadata.len() {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let (mut served, mut receivers) = (Vec::new(), Vec::new());
        for (listing, metadata) in listings.iter().zip(metadata) {
            let ((engine, commands), tokenizer) =
                (EngineHandle::new(), LazyTokenizer::new(metadata, listing)?);
            served.push(ServedModel {
                digest: listing.digest,
                tokenizer,
                engine,
                restore_cost: RestoreCost::default(),
                unreported: RefCell::default(),
            });
            receivers.push(commands);
        }
        Ok((Self { catalog: Catalog::new(listings.to_vec()), served }, receivers))
    }

    pub fn engines(&self) -> impl Iterator<Item = &EngineHandle> {
        self.served.iter().map(|model| &model.engine)
    }
}
