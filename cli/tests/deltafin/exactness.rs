//! Settings change time and reads, and never a bit of the logits.

use deltafin_engine::Isa;
use serde_json::{Value, json};

use crate::support::model::{python, run_ids, tiny};

/// Repetitive, so that lookup has drafts to offer.
fn prompt(len: usize) -> Value {
    json!(Vec::from_iter((0..len).map(|at| 33 + (at * at + at / 40) % 90)))
}

fn count(report: &Value, pointer: &str) -> u64 {
    report["stats"].pointer(pointer).and_then(Value::as_u64).unwrap()
}

#[test]
fn every_setting_gives_one_digest() {
    let isas: Vec<_> = Isa::available().map(|isa| format!("--isa={isa}")).collect();
    let others = [
        "--threads=1",
        "--threads=7",
        "--prefill-chunk=1",
        "--prefill-chunk=19 --threads=3",
        "--prefill-chunk=256",
        "--expert-cache=0",
        "--expert-cache=400K",
        "--drafter=lookup --draft-width=1",
        "--drafter=lookup --draft-width=4 --expert-cache=100K",
        "--drafter=lookup --draft-width=33",
    ];
    for model in [&tiny(), "k3-mini"] {
        let plain = run_ids(model, &prompt(270), 70, &["--drafter=off", "--ignore-eos"]);
        assert_eq!((count(&plain, "/drafted"), count(&plain, "/decode/passes")), (0, 69));
        for setting in isas.iter().map(String::as_str).chain(others) {
            let report =
                run_ids(model, &prompt(270), 70, &[setting.split(' ').collect(), vec!["--ignore-eos"]].concat());
            assert_eq!(report["logits_digest"], plain["logits_digest"], "{model} {setting}");
            assert_eq!(report["logprobs"], plain["logprobs"]);
            assert!(!setting.contains("--draft-width") || count(&report, "/drafted") > 0, "{model} {setting}");
            assert!(setting.strip_prefix("--isa=").is_none_or(|isa| report["stats"]["isa"] == isa));
        }
        assert_ne!(run_ids(model, &prompt(270), 69, &["--ignore-eos"])["logits_digest"], plain["logits_digest"]);
    }
}

#[test]
fn a_512_token_prompt_reads_each_expert_at_most_once() {
    let report = run_ids("k3-mini", &prompt(512), 1, &["--expert-cache=0"]);
    let (needed, reads) = (count(&report, "/prefill/experts_needed"), count(&report, "/prefill/expert_reads"));
    assert_eq!((count(&report, "/prefill/passes"), reads), (1, needed));
    // Seven layers of 64 experts.
    assert!((300..=448).contains(&reads), "{reads}");
    assert_eq!(count(&report, "/drives/0/bytes_read"), count(&report, "/prefill/bytes_read"));
}

/// The other models have too few experts in a layer for a prompt to borrow the cache.
#[test]
#[ignore = "needs DELTAFIN_PYTHON"]
fn reading_ahead_of_a_reference_models_prompt_wastes_little_and_changes_no_bit() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().to_str().unwrap();
    python("reference/make_k3.py", &[model, "--experts=200"]);
    let run = |flags: &str| {
        let report = run_ids(model, &prompt(600), 2, &Vec::from_iter(flags.split(' ')));
        let share = count(&report, "/prefill/expert_reads") as f64 / count(&report, "/prefill/experts_needed") as f64;
        (report["logits_digest"].clone(), share)
    };
    let (plain, share) = run("--expert-cache=0 --prefill-chunk=8");
    assert_eq!(share, 1.0);
    // With room for one expert, only wrong guesses can take the reads above those needed.
    let (digest, share) = run("--expert-cache=20K --prefill-chunk=8");
    assert!(digest == plain && 1.0 < share && share < 1.15, "{share}");
    for chunk in [16, 17, 40, 600] {
        let (digest, share) = run(&format!("--expert-cache=2M --prefill-chunk={chunk}"));
        assert!(digest == plain && share <= 1.0, "{chunk}: {share}");
    }
}

#[test]
fn a_larger_cache_reads_less_and_a_full_one_nothing_twice() {
    let reads = ["0", "500K", "1200K", "1G"].map(|size| {
        let report = run_ids(&tiny(), &prompt(3), 41, &["--drafter=off", "--expert-cache", size]);
        assert_eq!(count(&report, "/decode/experts_needed"), 40 * 6 * 6);
        count(&report, "/decode/expert_reads")
    });
    // Look-ahead may read a tenth more than is needed.
    assert!(
        (40 * 6 * 6..=44 * 6 * 6).contains(&reads[0]) && reads.is_sorted_by(|a, b| a > b) && reads[3] <= 6 * 24,
        "{reads:?}"
    );
}
