//! A signed release, a publisher's key file, and the image's recipe and lock.
#![no_main]

use anchorite_image::{Lock, PublisherKey, Recipe};
use anchorite_verify::SignedRelease;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let release = SignedRelease::from_file(bytes).map(|signed| signed.is_intact());
    let others = [
        PublisherKey::from_file(bytes).err(),
        Recipe::from_file(bytes).err(),
        Lock::from_file(bytes).err(),
    ];
    for error in others.into_iter().chain([release.err()]).flatten() {
        assert!(!error.to_string().contains('\n'));
    }
});
