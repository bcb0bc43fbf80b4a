//! Searches the memory of every process of the appliance, and its store, for a tenant's plaintext.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    os::unix::{fs::FileExt, net::UnixStream},
    sync::Arc,
    time::Duration,
};

use anchorite_api::{Context, Exchange, Model, Route};
use anchorite_engine::testing::{Settings, Unpaced};
use anchorite_protocol::{Device, Precision};
use anchorite_wire::{
    engine::{FromEngine, Job, Owner, ToEngine},
    frame,
};
use memchr::memmem;
use object_store::{ObjectStore, ObjectStoreExt};
use serde_json::Value;

use crate::support::{Rig, processes, store::list};

pub const MARKER: &str = "qzv-marker-7f3a9c-the-heron-lands-at-dawn";

pub type Needles = Vec<(&'static str, Vec<u8>)>;

/// The marker as text, as token ids in memory and on a link, and as KV from a bare engine.
pub fn needles(rig: &Rig, request: &Value) -> Needles {
    let mut archive = anchorite_loader::testing::archive_folder(rig.path("tiny")).unwrap();
    let allocate = |bytes| anchorite_sys::WritableMap::new("weights", bytes);
    let (weights, text) =
        anchorite_loader::load(&mut archive, Precision::Bf16, Device::Cpu, allocate).unwrap();
    let (model, context) = (
        Arc::new(Model::load("tiny", &text).unwrap()),
        Context { id: [0; 16], created: 0, seed: 0 },
    );
    let exchange = Exchange::begin(&model, Route::Chat, request.to_string().as_bytes(), context);
    let spec = exchange.ok().unwrap().take_jobs().remove(0);
    let tokens = spec.prompt[16..32].to_vec();

    let ((mut cell, far), weights) = (UnixStream::pair().unwrap(), &*weights);
    let settings = Settings {
        kv_bytes: 1 << 24,
        threads: 1,
        export_blocks: true,
        retention: Duration::from_secs(600),
    };
    let block = std::thread::scope(|scope| {
        scope.spawn(|| anchorite_engine::testing::serve(weights, settings, far, Unpaced(1)));
        frame::write(
            &mut cell,
            &ToEngine::Generate(Box::new(Job {
                id: 0,
                scope: [0; 32],
                owner: Owner::default(),
                spec,
            })),
            &[],
        )
        .unwrap();
        loop {
            match frame::read(&mut cell).unwrap() {
                (FromEngine::Want { job, .. }, _) => {
                    frame::write(&mut cell, &ToEngine::RestoreEnded(job), &[]).unwrap()
                }
                (FromEngine::Export(key), block) if key.position == 1 => {
                    break (block, drop(cell)).0;
                }
                _ => {}
            }
        }
    });
    vec![
        ("text", MARKER[8..32].into()),
        ("tokens", tokens.iter().flat_map(|token| token.to_ne_bytes()).collect()),
        ("tokens", postcard::to_stdvec(&tokens).unwrap()[1..].into()),
        ("kv", block[block.len() - 32..].into()),
    ]
}

/// Writes the adapter `tuned`, and as `damaged` one that is refused only at its last byte. The needles
/// are from all over it, as it is saved and as it is packed.
pub fn adapter_needles(rig: &Rig) -> Needles {
    use anchorite_loader::testing::{layout_for_cuda, tiny_adapter, tiny_config};
    let mut saved = tiny_adapter(64, 1);
    saved.config["base_model_name_or_path"] = MARKER.into();
    saved.write(rig.path("tuned")).unwrap();
    let packed =
        saved.pack(&layout_for_cuda(&tiny_config(), Precision::Bf16).description).unwrap().packed;
    let mut needles = vec![("config", MARKER[8..32].into())];
    for (name, bytes) in [("saved", &saved.safetensors), ("packed", &packed)] {
        needles.extend(
            bytes
                .rchunks_exact(bytes.len() / 6)
                .map(|part| (name, part[part.len() - 64..][..32].into())),
        );
    }
    *saved.safetensors.last_chunk_mut().unwrap() = f32::NAN.to_le_bytes();
    saved.write(rig.path("damaged")).unwrap();
    needles
}

/// Where each needle is, as `"needle in role"`. A cell or engine of the first tenant is "its".
pub async fn search(rig: &Rig, store: &dyn ObjectStore, needles: &Needles) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    let mut look = |place: &str, bytes: &[u8]| {
        let present = needles.iter().filter(|(_, needle)| memmem::find(bytes, needle).is_some());
        found.extend(present.map(|(name, _)| format!("{name} in {place}")));
    };
    let id = rig.keys(0).tenant_id().to_string();
    for process in processes::family(rig.pid()) {
        let place = match process.command.strip_suffix(&id) {
            Some(command) => format!("its {}", command.trim_start_matches("anchorite").trim()),
            None => process.command.clone(),
        };
        let opened = File::open(format!("/proc/{}/mem", process.pid));
        let (Ok(maps), Ok(memory)) =
            (fs::read_to_string(format!("/proc/{}/maps", process.pid)), opened)
        else {
            assert!(!processes::is_alive(process.pid), "cannot read {place}");
            continue;
        };
        for line in maps.lines().filter(|line| line.contains(" rw")) {
            let mut range = line.split([' ', '-']).map(|hex| u64::from_str_radix(hex, 16).unwrap());
            let (start, end) = (range.next().unwrap(), range.next().unwrap());
            let mut bytes = vec![0; (end - start) as usize];
            let _ = memory.read_exact_at(&mut bytes, start);
            look(&place, &bytes);
        }
    }
    for object in list(store).await {
        look("the store", &store.get(&object.location).await.unwrap().bytes().await.unwrap());
    }
    look("the log", rig.log().as_bytes());
    found
}
