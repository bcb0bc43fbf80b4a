//! Turns a model's files into packed weights, in one pass over an untrusted archive.
//! A tenant's own cell does the same for an [`adapter`].

pub mod adapter;
mod balance;
mod config;
mod decoder;
mod encoder;
mod error;
mod family;
mod files;
mod generation;
mod place;
mod plan;
mod quantisation;
mod rope;
mod safetensors;
mod sentence;
mod slab;
mod tensors;
#[cfg(feature = "testing")]
pub mod testing;
mod token_files;

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Read},
    ops::DerefMut,
};

use anchorite_protocol::{Device, ModelKind, Precision, model::Entry};
use anchorite_wire::model::{ModelMetadata, read_entry};

use self::{
    files::Files,
    place::Place,
    plan::{Architecture, plan},
    tensors::Packer,
};

pub use error::LoadError;

/// Fails as [`load`] would before it reads any weights, so the archive need hold none.
pub fn check(
    archive: &mut impl Read,
    precision: Precision,
    device: Device,
) -> Result<ModelKind, LoadError> {
    Ok(plan(Files::read(archive)?.0, precision, device)?.1.task.kind())
}

/// Once, before [`load`]. Otherwise rayon counts the cores itself, which a sandbox does not allow.
pub fn start_threads(count: usize) -> io::Result<()> {
    rayon::ThreadPoolBuilder::new().num_threads(count).build_global().map_err(io::Error::other)
}

/// Reads `archive` to its end, and packs it for `device`. `allocate` is asked once for zeroed,
/// aligned memory, of which the first `weight_bytes` end up in use. The work is shared among
/// rayon's threads.
pub fn load<M: DerefMut<Target = [u8]>>(
    archive: &mut impl Read,
    precision: Precision,
    device: Device,
    allocate: impl FnOnce(usize) -> io::Result<M>,
) -> Result<(M, ModelMetadata), LoadError> {
    let (files, first) = Files::read(archive)?;
    let (architecture, mut metadata) = plan(files, precision, device)?;
    let first = first.ok_or(LoadError::MissingFile(".safetensors file"))?;
    let source = Source { archive, first, allocate };
    let (weights, bytes, missing) = match &architecture {
        Architecture::Encoder(layout) => {
            let name = |name: &str| encoder::place_name(&layout.description, name);
            let (mut weights, missing) =
                source.pack(layout.bytes, encoder::places(layout), name)?;
            layout.write_header(&mut weights);
            (weights, layout.bytes, missing)
        }
        Architecture::Generator(decoder, tied) if tied.description.head.tied => {
            let untied = tied.untied().map_err(LoadError::Unsupported)?;
            let (mut weights, mut missing) =
                source
                    .pack(untied.bytes, decoder.places(&untied), |name| decoder.place_name(name))?;
            let layout = decoder::settle_tie(tied, &untied, &mut missing, &mut weights)?;
            layout.write_header(&mut weights);
            (weights, layout.bytes, missing)
        }
        Architecture::Generator(decoder, layout) | Architecture::Embedder(decoder, layout) => {
            let is_used = |name: &String| name != decoder::OUTPUT || !layout.description.head.tied;
            let name = |name: &str| decoder.place_name(name).filter(is_used);
            let (mut weights, missing) = source.pack(layout.bytes, decoder.places(layout), name)?;
            layout.write_header(&mut weights);
            (weights, layout.bytes, missing)
        }
    };
    metadata.weight_bytes = bytes as u64;
    missing
        .into_iter()
        .next()
        .map_or(Ok((weights, metadata)), |name| Err(LoadError::MissingTensor(name)))
}

/// The rest of an archive, and where to put it.
struct Source<'a, R, A> {
    archive: &'a mut R,
    first: Entry,
    allocate: A,
}

impl<R: Read, M: DerefMut<Target = [u8]>, A: FnOnce(usize) -> io::Result<M>> Source<'_, R, A> {
    /// Also returns the places that no tensor filled.
    fn pack(
        self,
        bytes: usize,
        places: BTreeMap<String, Place>,
        place_name: impl Fn(&str) -> Option<String>,
    ) -> Result<(M, BTreeSet<String>), LoadError> {
        let no_memory = |cause| LoadError::Memory { bytes, cause };
        let mut weights = (self.allocate)(bytes).map_err(no_memory)?;
        let target =
            weights.get_mut(..bytes).ok_or(no_memory(io::ErrorKind::OutOfMemory.into()))?;
        let (mut packer, mut next) = (Packer::new(places, target), Some(self.first));
        while let Some(entry) = next {
            if !entry.name.ends_with(".safetensors") {
                return Err(LoadError::corrupt(&entry.name, "out of place in the model's archive"));
            }
            for tensor in safetensors::read_header(self.archive, &entry)? {
                packer.read(self.archive, &entry.name, &tensor, place_name(&tensor.name))?;
            }
            next = read_entry(self.archive).map_err(LoadError::Archive)?;
        }
        let missing = packer.finish();
        Ok((weights, missing))
    }
}

fn read_exact(archive: &mut impl Read, file: &str, bytes: &mut [u8]) -> Result<(), LoadError> {
    archive.read_exact(bytes).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => LoadError::corrupt(file, "it ends early"),
        _ => LoadError::Archive(error),
    })
}
