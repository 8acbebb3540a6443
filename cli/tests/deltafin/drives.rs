//! Several drives, and their faults.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::files::{edit, experts_in, name, replace_with_a_pipe, shards_in, snapshot, spoil};
use crate::support::model::{PROBE, copy_of, probe_digest};
use crate::support::{COMPLETIONS, Deltafin, TestServer, items};

const EXPERT_BYTES: usize = 9792;

struct Machine {
    model: TempDir,
    root: TempDir,
    drives: [PathBuf; 2],
}

impl Machine {
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        Self {
            model: copy_of("fixtures/k3-tiny"),
            drives: ["drive b", "drive c"].map(|name| root.path().join(name)),
            root,
        }
    }

    fn args<'a>(&'a self, args: &[&'a str]) -> Vec<&'a str> {
        [args, &["--model", self.model.path().to_str().unwrap(), "--model-root", self.root.path().to_str().unwrap()]]
            .concat()
    }

    fn place_args<'a>(&'a self, flags: &[&'a str]) -> Vec<&'a str> {
        let [b, c] = self.drives.each_ref().map(|drive| drive.to_str().unwrap());
        self.args(
            &[&["place", "--drive", b, "--drive", c, "--drive-speed=1", "--drive-speed=1", "--drive-speed=1"], flags]
                .concat(),
        )
    }

    fn place(&self, flags: &[&str]) -> (String, String) {
        Deltafin::new(&self.place_args(flags)).succeeds()
    }

    /// Requires the right bits, and gives each drive's bytes and stderr.
    fn probe(&self) -> (Vec<u64>, String) {
        let (stdout, stderr) = Deltafin::new(&self.args(&[&PROBE[..], &["--expert-cache=0"]].concat())).succeeds();
        let report: Value = serde_json::from_str(&stdout).unwrap();
        assert_eq!(report["logits_digest"], probe_digest());
        (items(&report["stats"]["drives"]).iter().map(|drive| drive["bytes_read"].as_u64().unwrap()).collect(), stderr)
    }
}

#[test]
fn place_copies_the_most_used_experts_within_its_budget_and_leaves_the_model_alone() {
    let machine = Machine::new();
    let before = snapshot(machine.model.path());
    machine.drives.iter().for_each(|drive| fs::create_dir(drive).unwrap());
    assert!(machine.place(&["--dry-run"]).0.contains("144 experts") && snapshot(machine.root.path()).is_empty());

    let trace = machine.root.path().join("trace");
    Deltafin::new(&machine.args(&["run", "--prompt=a", "--max-new=1", "--router-trace", trace.to_str().unwrap()]))
        .succeeds();
    machine.place(&[&format!("--budget={}", 10 * EXPERT_BYTES + 5)]);
    let lines = Vec::from_iter(
        fs::read_to_string(&trace).unwrap().lines().map(|line| serde_json::from_str::<Value>(line).unwrap()),
    );
    let used = Vec::from_iter(
        lines.iter().flat_map(|line| items(&line["ids"]).iter().map(|id| format!("L{}-E{id}.bin", line["layer"]))),
    );
    for placed in machine.drives.iter().map(|drive| experts_in(drive)) {
        assert!(placed.len() == 10 && placed.iter().all(|file| used.iter().any(|used| used == name(file))));
    }

    machine.place(&[]);
    let (bytes, stderr) = machine.probe();
    assert!(
        bytes.len() == 3 && bytes.iter().all(|&bytes| bytes > 0) && !stderr.contains("another copy"),
        "{bytes:?} {stderr}"
    );
    assert!(snapshot(machine.model.path()) == before);

    // The shards' copy of this one is no longer sound, so one of the others must stay.
    spoil(machine.model.path(), "layers.1.block_sparse_moe.experts.5.w1.weight_packed", |bytes| bytes[0] ^= 1);
    assert!(machine.place(&["--budget=0"]).1.contains("the only sound copy"));
    assert_eq!(Vec::from_iter(machine.drives.iter().flat_map(|drive| experts_in(drive))).len(), 1);
    machine.probe();
}

#[test]
fn a_full_disk_interrupts_placing_and_loses_nothing() {
    let machine = Machine::new();
    let cramped = Deltafin::cramped(9, &machine.place_args(&[])).finish();
    assert!(cramped.0.code() == Some(1) && cramped.2.contains("can't be written"), "{}", cramped.2);
    assert!(machine.drives.iter().all(|drive| experts_in(drive).is_empty()));
    machine.probe();
    machine.place(&[]);
    assert!(machine.probe().0.iter().all(|&bytes| bytes > 0));
}

#[test]
fn a_bad_copy_is_passed_over_by_name_and_an_only_copy_is_an_error() {
    type Fault = fn(&Path);
    let faults: [(Fault, &str); 5] = [
        (|file| edit(file, |bytes| bytes.truncate(5000)), "has 5000 bytes"),
        (|file| edit(file, |bytes| bytes.fill(0)), "all zeros"),
        (|file| edit(file, |bytes| bytes[77] ^= 4), "checksum"),
        (|file| fs::remove_file(file).and_then(|()| fs::create_dir(file)).unwrap(), "can't be read"),
        (replace_with_a_pipe, "stalled"),
    ];
    for (fault, cause) in faults {
        let machine = Machine::new();
        machine.place(&[]);
        let spoilt = experts_in(&machine.drives[0]);
        spoilt.iter().for_each(|file| fault(file));
        let stderr = machine.probe().1;
        let names_one =
            |line: &str| line.contains(cause) && spoilt.iter().any(|file| line.contains(file.to_str().unwrap()));
        assert!(stderr.lines().any(names_one) && stderr.lines().count() < 30, "{stderr}");
    }

    let machine = Machine::new();
    spoil(machine.model.path(), "layers.3.block_sparse_moe.experts.", |bytes| bytes.fill(0));
    let message = Deltafin::new(&machine.args(&PROBE)).fails();
    assert!(message.contains("model-00004-of-000010.safetensors") && message.contains("all zeros"), "{message}");
}

#[test]
fn whole_copies_of_shards_stand_in_for_each_other() {
    let (first, second) = (copy_of("fixtures/k3-tiny"), copy_of("fixtures/k3-tiny"));
    let shards = shards_in(first.path());
    fs::remove_file(&shards[1]).unwrap();
    edit(&shards[2], |bytes| bytes.truncate(200_000));
    edit(&shards[3], |bytes| bytes[..100].fill(0));
    spoil(second.path(), "layers.5.", |bytes| bytes.fill(0));
    let flags = ["--model", first.path().to_str().unwrap(), "--drive", second.path().to_str().unwrap()];
    let (stdout, stderr) = Deltafin::new(&[&PROBE[..], &flags].concat()).succeeds();
    assert!(stdout.contains(probe_digest().as_str().unwrap()));
    assert!(shards[2..4].iter().all(|shard| stderr.contains(shard.to_str().unwrap())), "{stderr}");
}

#[test]
fn a_drive_unplugged_in_mid_run_costs_no_token() {
    let machine = Machine::new();
    machine.place(&[]);
    let flags =
        ["serve", "--port=0", "--expert-cache=0", "--response-memo-entries=0", "--state-disk=0", "--state-memory=0"];
    let (server, request) = (
        TestServer::from(Deltafin::new(&machine.args(&flags))),
        json!({"prompt": "abc", "max_tokens": 150, "logprobs": 0}),
    );
    let expected = crate::support::chats::gist(&server.whole(COMPLETIONS, &request));
    let mut stream = server.post(COMPLETIONS, &crate::support::with(&request, json!({"stream": true})));
    let first = stream.chunk();
    fs::rename(&machine.drives[0], machine.root.path().join("unplugged")).unwrap();
    assert_eq!(
        crate::support::chats::streamed_gist(&[vec![first], stream.chunks("CompletionChunk")].concat()),
        expected
    );
    assert!(machine.probe().1.contains("drive b is not there"));
}

#[test]
fn copies_of_other_weights_are_never_mixed_in() {
    let machine = Machine::new();
    machine.place(&[]);
    spoil(machine.model.path(), "o_proj", |bytes| bytes[0] ^= 1);
    assert!(Deltafin::new(&machine.args(&PROBE)).fails().contains("doesn't match the checksum"));
}

#[test]
fn experts_that_are_replaced_after_placing_are_never_mixed_with_the_old_ones() {
    for has_record in [true, false] {
        let machine = Machine::new();
        machine.place(&[&format!("--budget={}", 10 * EXPERT_BYTES)]);
        let before = snapshot(machine.model.path());
        let records = snapshot(machine.root.path()).into_keys().filter(|path| name(path) == "fingerprints.json");
        records.filter(|_| !has_record).for_each(|record| fs::remove_file(record).unwrap());
        spoil(machine.model.path(), "w2.weight_packed", |bytes| bytes[0] ^= 1);
        let message = Deltafin::new(&machine.args(&PROBE)).fails();
        assert!(message.contains("since `deltafin place`") && message.contains("drive b"), "{message}");
        let (status, report, _) = Deltafin::new(&machine.args(&["doctor"])).finish();
        assert!(!status.success() && report.contains("PROBLEM  model"), "{report}");

        let changed = snapshot(machine.model.path());
        before.iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
        machine.probe();
        changed.iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
        machine.drives.iter().for_each(|drive| fs::remove_dir_all(drive).unwrap());
        machine.place(&[]);
        let alone = Deltafin::new(&[&PROBE[..], &["--model", machine.model.path().to_str().unwrap()]].concat()).json();
        assert_eq!(Deltafin::new(&machine.args(&PROBE)).json()["logits_digest"], alone["logits_digest"]);
    }

    // With every expert placed, the old model is still whole, and is run with a warning.
    let machine = Machine::new();
    machine.place(&[]);
    spoil(machine.model.path(), "w2.weight_packed", |bytes| bytes[0] ^= 1);
    assert!(machine.probe().1.contains("since `deltafin place`"));
    assert!(Deltafin::new(&machine.args(&["doctor"])).finish().1.contains("PROBLEM  files"));
}
