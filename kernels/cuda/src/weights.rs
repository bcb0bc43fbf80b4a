//! Packed weights on the device, byte for byte as the loader sealed them.

use std::{
    io,
    os::fd::{BorrowedFd, OwnedFd},
    sync::Arc,
};

use anchorite_model::{
    Packing,
    layout::{Layout, Matrix, Vector},
};

use crate::{
    Gpu,
    mapping::{Access, Mapping},
    stream::{Buffer, Span, Stream},
};

/// How much of the shared weights is read back at a time.
const PIECE: usize = 64 << 20;

/// What one engine computes with. Their shape always comes from the sealed bytes.
pub struct Weights {
    pub(crate) gpu: Gpu,
    pub(crate) layout: Arc<Layout>,
    place: Place,
}

enum Place {
    Private(Buffer),
    Shared(Mapping),
}

impl Weights {
    /// Makes a copy that no other process can reach.
    pub fn upload(gpu: &Gpu, sealed: &[u8]) -> io::Result<Self> {
        let layout = read_layout(sealed)?;
        let buffer = Buffer::new(gpu, "the weights", layout.bytes)?;
        Stream::new(gpu)?.upload(buffer.span, &sealed[..layout.bytes])?;
        Ok(Self { gpu: gpu.clone(), layout: layout.into(), place: Place::Private(buffer) })
    }

    /// Maps what [`SharedWeights::export`] gave, read-only. That stops stray writes, but the
    /// driver may let a hijacked process lift it.
    pub fn import(gpu: &Gpu, sealed: &[u8], handle: BorrowedFd) -> io::Result<Self> {
        let layout = read_layout(sealed)?;
        let mapping = Mapping::import(gpu, layout.bytes, handle).map_err(unshared)?;
        mapping.allow(Access::CU_MEM_ACCESS_FLAGS_PROT_READ).map_err(unshared)?;
        Ok(Self { gpu: gpu.clone(), layout: layout.into(), place: Place::Shared(mapping) })
    }

    /// What a hijacked engine could try.
    #[cfg(feature = "testing")]
    pub fn overwrite(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        if let Place::Shared(mapping) = &self.place {
            mapping.allow(Access::CU_MEM_ACCESS_FLAGS_PROT_READWRITE)?;
        }
        Stream::new(&self.gpu)?.upload(self.span().part(offset, bytes.len())?, bytes)
    }

    pub(crate) fn span(&self) -> Span {
        match &self.place {
            Place::Private(buffer) => buffer.span,
            Place::Shared(mapping) => mapping.span,
        }
    }

    pub(crate) fn matrix(&self, matrix: &Matrix) -> u64 {
        self.span().address + matrix.offset as u64
    }

    /// Null if the architecture has no such vector.
    pub(crate) fn vector(&self, vector: Vector) -> u64 {
        if vector.len == 0 { 0 } else { self.span().address + vector.offset as u64 }
    }
}

/// The one copy that every engine maps.
pub struct SharedWeights {
    stream: Stream,
    mapping: Mapping,
}

impl SharedWeights {
    pub fn upload(gpu: &Gpu, sealed: &[u8]) -> io::Result<Self> {
        let bytes = read_layout(sealed)?.bytes;
        let (stream, mapping) = (Stream::new(gpu)?, Mapping::create(gpu, bytes).map_err(unshared)?);
        mapping.allow(Access::CU_MEM_ACCESS_FLAGS_PROT_READWRITE).map_err(unshared)?;
        stream.upload(mapping.span, &sealed[..bytes])?;
        // The driver sets up reading on first use, which must come before the sandbox tightens.
        stream.download(mapping.span, &mut vec![0; PIECE.min(bytes)])?;
        Ok(Self { stream, mapping })
    }

    pub fn export(&self) -> io::Result<OwnedFd> {
        self.mapping.export().map_err(unshared)
    }

    /// Reads the whole copy back, and compares it with its source.
    pub fn matches(&self, sealed: &[u8]) -> io::Result<bool> {
        let sealed = &sealed[..read_layout(sealed)?.bytes];
        let mut found = vec![0; PIECE.min(sealed.len())];
        for (index, expected) in sealed.chunks(PIECE).enumerate() {
            let found = &mut found[..expected.len()];
            self.stream.download(self.mapping.span.part(index * PIECE, found.len())?, found)?;
            if found != expected {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

pub fn read_layout(sealed: &[u8]) -> io::Result<Layout> {
    let layout = Layout::read(sealed)?;
    if layout.formats.packing != Packing::RowMajor {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "these weights are packed for the CPU",
        ));
    }
    Ok(layout)
}

fn unshared(cause: io::Error) -> io::Error {
    io::Error::other(format!("the GPU cannot share weights between processes: {cause}"))
}
