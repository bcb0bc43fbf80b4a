#![no_main]

use std::{io, sync::LazyLock};

use anchorite_loader::testing::{self, Files};
use anchorite_protocol::{Precision, Device};

static TINY: LazyLock<Files> =
    LazyLock::new(|| testing::random_model(&testing::tiny_config(), 1, "BF16", 1));

// The input stands for the whole archive, or for one file of a model that is otherwise sound.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&choice, bytes)) = bytes.split_first() else { return };
    let mut files = TINY.clone();
    let archive = match files.get_mut(usize::from(choice % 5)) {
        Some(file) => {
            file.1 = bytes.to_vec();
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
