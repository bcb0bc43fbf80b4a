#![no_main]

use std::{io, sync::LazyLock};

use anchorite_loader::testing::{self, Checkpoint, Files};
use anchorite_protocol::{Precision, Device};

static MODELS: LazyLock<Vec<Files>> = LazyLock::new(|| {
    let tiny = testing::random_model(&testing::tiny_config(), 1, "BF16", 1);
    [tiny].into_iter().chain(Checkpoint::all().iter().map(Checkpoint::files)).collect()
});

// The input stands for the whole archive, or for one file of a model that is otherwise sound. Files
// that are fuzzed whole seldom parse, so it may instead be written over a part of one.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&choice, bytes)) = bytes.split_first() else { return };
    let mut files = MODELS[usize::from(choice / 10) % MODELS.len()].clone();
    let archive = match files.get_mut(usize::from(choice % 5)) {
        Some((_, file)) => {
            match bytes.split_first_chunk() {
                Some((&at, bytes)) if choice % 10 >= 5 => {
                    let part = file.iter_mut().skip(u16::from_le_bytes(at).into());
                    part.zip(bytes).for_each(|(to, from)| *to = *from);
                }
                _ => *file = bytes.to_vec(),
            }
            testing::archive(&files)
        }
        None => bytes.to_vec(),
    };
    let allocate = |bytes| match bytes {
        ..0x100_0000 => Ok(vec![0; bytes]),
        _ => Err(io::ErrorKind::OutOfMemory.into()),
    };
    if let Err(error) = anchorite_loader::load(&mut &archive[..], Precision::Q8, Device::Cpu, allocate) {
        assert!(!error.to_string().contains(char::is_control));
    }
});
