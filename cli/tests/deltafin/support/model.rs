//! Running models on token ids.

use std::path::Path;

use serde_json::Value;

use super::{Deltafin, items, repo};

pub fn tiny() -> String {
    repo("fixtures/k3-tiny").display().to_string()
}

/// A folder or program that an opt-in test needs.
pub fn from_environment(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("set {variable} to run this test"))
}

/// The output of a script of the repository.
pub fn python(script: &str, args: &[&str]) -> Vec<u8> {
    let mut command = std::process::Command::new(from_environment("DELTAFIN_PYTHON"));
    let output = command.arg(repo(script)).args(args).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// A JSON list of ids as `--prompt-ids` takes them.
pub fn id_list(ids: &Value) -> String {
    items(ids).iter().map(Value::to_string).collect::<Vec<_>>().join(",")
}

/// The `--json` report of a run.
pub fn run_ids(model: &str, prompt_ids: &Value, max_new: usize, flags: &[&str]) -> Value {
    let (prompt, max_new) = (id_list(prompt_ids), max_new.to_string());
    Deltafin::run(&[&["--json", "--model", model, "--prompt-ids", &prompt, "--max-new", &max_new], flags].concat())
        .json()
}

/// Runs a case of `prompt_ids`, `greedy_ids` and `logprobs`, and returns the report.
pub fn assert_reproduces(model: &str, case: &Value, tolerance: f64, flags: &[&str]) -> Value {
    let flags = [&["--ignore-eos"], flags].concat();
    let report = run_ids(model, &case["prompt_ids"], items(&case["greedy_ids"]).len(), &flags);
    assert_eq!(report["ids"], case["greedy_ids"], "{model}");
    assert_eq!(items(&report["logprobs"]).len(), items(&case["logprobs"]).len());
    for (ours, expected) in items(&report["logprobs"]).iter().zip(items(&case["logprobs"])) {
        let error = (ours.as_f64().unwrap() - expected.as_f64().unwrap()).abs();
        assert!(error <= tolerance, "{model}: {ours} should be {expected}");
    }
    report
}

/// A copy of a model folder of the repository, to be changed.
pub fn copy_of(folder: &str) -> tempfile::TempDir {
    let copy = tempfile::Builder::new().prefix("a model ").tempdir().unwrap();
    for file in std::fs::read_dir(repo(folder)).unwrap().map(Result::unwrap) {
        std::fs::write(copy.path().join(file.file_name()), std::fs::read(file.path()).unwrap()).unwrap();
    }
    copy
}

/// Sets a field of a folder's `config.json`, given by its JSON pointer.
pub fn set_config(folder: &Path, pointer: &str, value: Value) {
    let path = folder.join("config.json");
    let mut config: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let (parent, name) = pointer.rsplit_once('/').unwrap();
    config.pointer_mut(parent).unwrap()[name] = value;
    std::fs::write(path, config.to_string()).unwrap();
}

/// Arguments that reach nearly all of k3-tiny's experts, and save no state.
pub const PROBE: [&str; 6] = [
    "run",
    "--json",
    "--max-new=12",
    "--state-disk=0",
    "--prompt",
    "Sphinx of black quartz, judge my vow: 0123456789!",
];

/// What [`PROBE`] gives on k3-tiny as it is.
pub fn probe_digest() -> Value {
    Deltafin::new(&[&PROBE[..], &["--model", &tiny()]].concat()).json()["logits_digest"].take()
}
