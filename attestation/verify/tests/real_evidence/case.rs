//! Reads the cases.

use std::{
    fs,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anchorite_verify::{Appraisal, Files, Policy, check_evidence};
use serde_json::Value;

pub struct Case {
    pub name: String,
    pub files: Files,
    pub expected: Value,
}

pub fn evidence_dir() -> PathBuf {
    let folder = std::env::var_os("EVIDENCE_DIR").expect("set EVIDENCE_DIR to the folder of cases");
    fs::canonicalize(folder).unwrap()
}

pub fn read_folder(folder: &Path, prefix: &str, files: &mut Files) {
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let name = format!("{prefix}{}", entry.file_name().display());
        if entry.path().is_dir() {
            read_folder(&entry.path(), &format!("{name}/"), files);
        } else {
            files.insert(name, fs::read(entry.path()).unwrap());
        }
    }
}

pub fn case(name: &str) -> Case {
    let mut files = Files::new();
    read_folder(&evidence_dir().join(name), "", &mut files);
    let expected = serde_json::from_slice(&files.remove("expected.json").unwrap()).unwrap();
    Case { name: name.into(), files, expected }
}

pub fn cases() -> Vec<Case> {
    let folders = fs::read_dir(evidence_dir()).unwrap().map(Result::unwrap);
    let folders = folders.filter(|entry| entry.path().join("expected.json").exists());
    let cases: Vec<_> = folders.map(|entry| case(entry.file_name().to_str().unwrap())).collect();
    assert!(cases.len() >= 16, "found only {} cases", cases.len());
    cases
}

pub fn accepted_cases() -> impl Iterator<Item = Case> {
    cases().into_iter().filter(|case| case.reasons().is_empty())
}

impl Case {
    pub fn time(&self, key: &str) -> SystemTime {
        humantime::parse_rfc3339(self.expected[key].as_str().unwrap()).unwrap()
    }

    pub fn reasons(&self) -> Vec<&str> {
        let reasons = self.expected["refuse_because"].as_array().unwrap();
        reasons.iter().map(|reason| reason.as_str().unwrap()).collect()
    }

    pub fn check(&self) -> Appraisal {
        check_evidence(&self.files, None, self.time("valid_at"))
    }

    pub fn check_under(&self, policy: &str) -> Appraisal {
        let policy = Policy::from_file(policy.as_bytes()).unwrap();
        check_evidence(&self.files, Some(&policy), self.time("valid_at"))
    }
}
