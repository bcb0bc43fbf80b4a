//! A download is whole and checked, or it does not count.

use std::process::Command;

use anchorite_loader::testing::{random_model, tiny_config, write_folder};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{
    PROGRAM,
    hub::{COMMIT, Fault, Hub},
    text, with,
};

const WEIGHTS: &str = "model.safetensors";

struct Machine {
    home: TempDir,
    hub: Hub,
}

impl Machine {
    /// The hub's files are also in the folder `copy`.
    fn new(config: Value, faults: &[(&'static str, Fault)]) -> Self {
        let (home, mut files) =
            (TempDir::new().unwrap(), random_model(&tiny_config(), 1, "BF16", 1));
        files[0].1 = with(tiny_config(), config).to_string().into();
        write_folder(home.path().join("copy"), &files).unwrap();
        let hub = Hub::serving(files);
        hub.state.lock().unwrap().faults.extend(faults);
        Self { home, hub }
    }

    fn digest(&self, model: &str) -> Result<String, String> {
        let mut command = Command::new(PROGRAM);
        command
            .args(["digest", model])
            .current_dir(&self.home)
            .env_clear()
            .env("HF_HOME", self.home.path());
        let output = command
            .env("HF_ENDPOINT", &self.hub.url)
            .env("HF_HUB_DOWNLOAD_TIMEOUT", "2")
            .output()
            .unwrap();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    /// Where each download of the weights began.
    fn starts(&self) -> Vec<usize> {
        let state = self.hub.state.lock().unwrap();
        state
            .downloads
            .iter()
            .filter(|(name, _)| name == WEIGHTS)
            .map(|(_, start)| *start)
            .collect()
    }
}

#[test]
fn a_revision_is_fetched_once_by_any_of_its_names() {
    let machine = Machine::new(json!({}), &[]);
    for model in ["org/tiny@v1", "org/tiny", &format!("org/tiny@{COMMIT}")] {
        assert_eq!(machine.digest(model).unwrap(), machine.digest("copy").unwrap());
    }
    assert_eq!(machine.starts(), [0]);
    assert!(machine.digest("org/tiny@v2").unwrap_err().contains("revision"));
}

#[test]
fn a_download_resumes_after_a_refusal_a_cut_and_a_stall() {
    let machine = Machine::new(
        json!({}),
        &[Fault::Busy, Fault::Cut, Fault::Stall].map(|fault| (WEIGHTS, fault)),
    );
    assert_eq!(machine.digest("org/tiny").unwrap(), machine.digest("copy").unwrap());
    let starts = machine.starts();
    assert!(matches!(starts[..], [0, 0, half, later] if 0 < half && half < later), "{starts:?}");
}

#[test]
fn a_corrupt_file_is_never_kept() {
    for file in ["tokenizer.json", WEIGHTS] {
        let machine = Machine::new(json!({}), &[(file, Fault::Corrupt); 7]);
        let error = machine.digest("org/tiny").unwrap_err();
        assert!(error.contains(file) && error.contains("corrupt"), "{error}");
        assert_eq!(machine.digest("org/tiny").unwrap(), machine.digest("copy").unwrap());
    }
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let machine = Machine::new(json!({"model_type": "mamba"}), &[]);
    assert!(machine.digest("org/tiny").unwrap_err().contains("mamba"));
    assert_eq!(machine.starts(), [0; 0]);
}
