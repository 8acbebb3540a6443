//! The bits that release 782c0d9 gave, and the files that it wrote. No value here may ever change.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::files::snapshot;
use crate::support::hub::TINY;
use crate::support::model::{id_list, run_ids, tiny};
use crate::support::{Deltafin, repo};

const TINY_BF16: &str = "1648ce24d15eca55e1c54e243643ff574d23278d25371edc38aed12d70616ffe";
const TINY_INT8: &str = "f3faa534070f8caa4d758e2d02cdfcca3c92cdfb006abef01095789bc76c4ff1";
const MINI_BF16: &str = "336f6115a557332edd55464a74dc51bf42fa6bbcd341ea0ae74fc4c223220eb8";
const MINI_INT8: &str = "2f1009d846aaca4a4f63668a1ea97dd40206ae3b7860c4188c90333366fd3c61";

fn prompt() -> Value {
    json!(Vec::from_iter((0..300).map(|at| 33 + (at * at + at / 40) % 90)))
}

fn copy_tree(from: &str, to: &Path) {
    let from = repo(from);
    for (path, content) in snapshot(&from) {
        let copy = to.join(path.strip_prefix(&from).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::write(copy, content).unwrap();
    }
}

/// A model root as the release left it.
struct OldRoot {
    root: TempDir,
    drive: PathBuf,
}

impl OldRoot {
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        let install = root.path().join("models").join(TINY);
        let drive = root.path().join("drive");
        copy_tree("fixtures/k3-tiny", &install);
        copy_tree("fixtures/release-0.1/install", &install);
        copy_tree("fixtures/release-0.1/state", &root.path().join("state"));
        copy_tree("fixtures/release-0.1/drive", &drive);
        let record = install.join(".deltafin/drives.json");
        fs::write(&record, fs::read_to_string(&record).unwrap().replace("DRIVE", drive.to_str().unwrap())).unwrap();
        Self { root, drive }
    }

    fn command(&self, args: &[&str]) -> Deltafin {
        Deltafin::new(&[args, &["--model", TINY]].concat()).root(self.root.path())
    }

    /// The report and stderr.
    fn run(&self, flags: &[&str]) -> (Value, String) {
        let ids = id_list(&prompt());
        let args = ["run", "--json", "--ignore-eos", "--max-new=20", "--prompt-ids", &ids];
        let (stdout, stderr) = self.command(&[&args, flags].concat()).succeeds();
        (serde_json::from_str(&stdout).unwrap(), stderr)
    }
}

#[test]
fn the_digests_are_the_released_ones() {
    let tiny = tiny();
    let cases = [
        (&*tiny, "bf16", TINY_BF16),
        (&*tiny, "int8", TINY_INT8),
        ("k3-mini", "bf16", MINI_BF16),
        ("k3-mini", "int8", MINI_INT8),
    ];
    for (model, spine, digest) in cases {
        let report = run_ids(model, &prompt(), 20, &["--ignore-eos", "--spine", spine]);
        assert_eq!(report["logits_digest"], digest, "{model}, {spine}");
    }
}

#[test]
fn a_released_install_its_states_and_its_int8_trunk_are_used_as_they_are() {
    let old = OldRoot::new();
    assert!(old.command(&["setup", "--check"]).succeeds().0.contains("is sound"));
    for (spine, digest) in [("--spine=bf16", TINY_BF16), ("--spine=int8", TINY_INT8)] {
        let (report, stderr) = old.run(&[spine]);
        assert_eq!(report["logits_digest"], digest);
        assert_eq!(report["stats"]["cached_tokens"], 260);
        assert!(!stderr.contains("skipping") && !stderr.contains("rounding the trunk"), "{stderr}");
    }
}

#[test]
fn a_released_placement_serves_its_experts_and_a_released_trace_is_read() {
    let old = OldRoot::new();
    let trace = repo("fixtures/release-0.1/trace.jsonl");
    let speeds = ["--drive-speed=1"; 2];
    let args = [&["place", "--dry-run", "--budget=40000", "--router-trace", trace.to_str().unwrap()], &speeds[..]];
    let plan = old.command(&args.concat()).succeeds().0;
    assert!(plan.contains("4 experts, 0.0 KiB to add, 0.0 KiB to remove"), "{plan}");

    // With the shard's copy gone, only the placed one can give the right bits.
    let install = old.root.path().join("models").join(TINY);
    crate::support::files::spoil(&install, "layers.1.block_sparse_moe.experts.5.", |bytes| bytes.fill(0));
    let (report, _) = old.run(&["--state-disk=0"]);
    assert_eq!(report["logits_digest"], TINY_BF16);
    assert_eq!(report["stats"]["drives"][1]["path"], old.drive.to_str().unwrap());
    assert!(report["stats"]["drives"][1]["bytes_read"].as_u64() > Some(0));
}
