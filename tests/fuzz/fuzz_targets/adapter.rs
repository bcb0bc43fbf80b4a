#![no_main]

use std::sync::LazyLock;

use anchorite_loader::{
    adapter::Plan,
    testing::{self, SavedAdapter},
};
use anchorite_model::{
    Description,
    adapter::{Adapter, shapes},
};
use anchorite_protocol::{Precision, adapter::ARCHIVE_LABEL, framed};

static SOUND: LazyLock<(Description, SavedAdapter)> = LazyLock::new(|| {
    let (name, adapter, _) = SavedAdapter::by_peft().swap_remove(0);
    let config = testing::Checkpoint::named(name).config;
    (testing::layout_for_cuda(&config, Precision::Bf16).description, adapter)
});

// The input stands for the config, for the weights or for the whole archive, or is written over a
// part of a sound archive. It also stands for what a hijacked cell could send its engine.
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&[choice, low, high], bytes)) = bytes.split_first_chunk() else { return };
    let (model, sound) = &*SOUND;
    let archive = match choice % 4 {
        0 => framed(ARCHIVE_LABEL, &[bytes, &sound.safetensors]),
        1 => framed(ARCHIVE_LABEL, &[sound.config.to_string().as_bytes(), bytes]),
        2 => bytes.to_vec(),
        _ => {
            let mut archive = sound.archive();
            let part = archive.iter_mut().skip(u16::from_le_bytes([low, high % 24]).into());
            part.zip(bytes).for_each(|(to, from)| *to = *from);
            archive
        }
    };
    let archive = &mut &archive[..];
    match Plan::read(archive, &shapes(model)).and_then(|plan| plan.pack(archive)) {
        Ok(packed) => assert!(Adapter::new(model, packed).is_ok()),
        Err(error) => assert!(!error.to_string().contains(char::is_control)),
    }
    let _ = Adapter::new(model, bytes.to_vec());
});
