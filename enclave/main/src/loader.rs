//! The loader's process: parses the host's model files, with nothing else in reach.

use std::{
    error::Error,
    fs::File,
    io::{self, BufReader},
    os::fd::OwnedFd,
    sync::Arc,
};

use anchorite_api::Model;
use anchorite_sandbox::Control;
use anchorite_sys::WritableMap;
use anchorite_wire::{
    control::{Load, Loaded, Summary},
    frame,
    socket::{self, Packet},
};

pub fn run(control: Control) -> io::Result<()> {
    let control = control.into_socket();
    let Packet { message, descriptors, .. } = socket::receive(&control)?;
    let [archive] = socket::exactly(descriptors)?;
    let answer = match load(archive.into(), message) {
        Ok((summary, memfds)) => Packet::with_descriptors(Loaded(Ok(summary)), memfds),
        Err(cause) => Loaded(Err(crate::one_line(&*cause))).into(),
    };
    socket::send::<Loaded>(&control, answer)
}

fn load(
    archive: File,
    Load(precision, device, threads): Load,
) -> Result<(Summary, [OwnedFd; 2]), Box<dyn Error>> {
    anchorite_loader::start_threads(threads.into())?;
    let allocate = |bytes| WritableMap::new("weights", bytes);
    let archive = &mut BufReader::new(archive);
    let (weights, mut metadata) = anchorite_loader::load(archive, precision, device, allocate)?;
    let tables = Arc::new(Model::pack(&mut metadata)?);
    // A broken tokenizer or template should stop the boot, and not each cell.
    Model::open("model", &metadata, tables.clone())?;
    let mut metadata_file = File::from(anchorite_sys::create_memfd("model metadata")?);
    frame::write(&mut metadata_file, &metadata, &tables)?;
    let summary = Summary { kind: metadata.task.kind(), context_tokens: metadata.context_tokens };
    Ok((summary, [weights.finish(metadata.weight_bytes as usize)?, metadata_file.into()]))
}
