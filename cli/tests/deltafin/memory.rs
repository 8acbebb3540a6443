//! Memory budgets, the int8 spine, and `plan`.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::files::snapshot;
use crate::support::{COMPLETIONS, Deltafin, TestServer, items, text};

const MACHINE: [&str; 3] = ["--drive-speed=7", "--memory-speed=100", "--gflops=1000"];

fn plan(flags: &[&str]) -> Value {
    Deltafin::new(&[&["plan", "--json"], &MACHINE[..], flags].concat()).json()
}

fn number(value: &Value, pointer: &str) -> f64 {
    value.pointer(pointer).and_then(Value::as_f64).unwrap()
}

#[test]
fn every_budget_from_the_floor_up_gives_one_digest_and_more_memory_reads_less() {
    let flags = ["--model=k3-mini", "--drafter=lookup", "--draft-width=2", "--context=300", "--state-memory=0"];
    let floor = number(&plan(&flags), "/memory/floor") as u64;
    let run = |budget: u64| {
        Deltafin::run(
            &[&["--json", "--prompt=def fibonacci(n):", "--max-new=30", &format!("--memory={budget}")], &flags[..]]
                .concat(),
        )
    };
    assert!(run(floor - 1).fails().contains(&format!("--memory {}M", floor.div_ceil(1 << 20))));
    // The first mebibyte only widens the ring.
    let reports = [0, 2 << 20, 4 << 20, 7 << 20, 1 << 30].map(|more| run(floor + more).json());
    assert!(reports.iter().all(|report| report["logits_digest"] == reports[4]["logits_digest"]));
    let bytes = reports.each_ref().map(|report| number(report, "/stats/decode/bytes_read"));
    assert!(bytes.is_sorted_by(|a, b| a > b), "{bytes:?}");
    assert!(run(floor).succeeds().1.contains("streamed through"));
}

#[test]
#[cfg(target_os = "linux")]
fn a_server_stays_within_its_budget_through_a_full_context() {
    let server = TestServer::start(&["--memory=400M"]);
    let context = server.get("/v1/models").json("ModelList")["data"][0]["context_length"].as_u64().unwrap();
    assert!(server.start_up.contains(&format!("context {context} tokens")), "{}", server.start_up);
    for first in 0..3 {
        server.whole(COMPLETIONS, &json!({"prompt": Vec::from_iter((first..context.min(4000) - 9).map(|at| at * at % 4000)), "max_tokens": 8}));
    }
    assert!(server.process.peak_memory() <= 400 << 20);
}

#[test]
fn int8_is_made_once_is_labelled_and_never_shares_state_with_the_exact_trunk() {
    let root = TempDir::new().unwrap();
    let run = |flags: &[&str]| {
        let (stdout, stderr) =
            Deltafin::run(&[&["--json", "--prompt=def fibonacci(n):\n", "--max-new=20"], flags].concat())
                .root(root.path())
                .succeeds();
        (serde_json::from_str::<Value>(&stdout).unwrap(), stderr)
    };
    let ((exact, _), (rounded, first)) = (run(&[]), run(&["--spine=int8"]));
    assert_eq!(
        (&rounded["text"], text(&rounded["stats"]["spine"]), &rounded["stats"]["cached_tokens"]),
        (&exact["text"], "int8", &json!(0))
    );
    assert_ne!(rounded["logits_digest"], exact["logits_digest"]);

    let (again, second) =
        run(&["--spine=int8", "--isa=scalar", "--drafter=off", "--prefill-chunk=2", "--state-disk=0"]);
    assert_eq!(again["logits_digest"], rounded["logits_digest"]);
    assert!(
        first.contains("rounding the trunk")
            && !second.contains("rounding the trunk")
            && second.contains("not exactly")
    );
    let server = TestServer::at(root.path(), &["--spine=int8"]);
    assert_eq!(
        server.post(COMPLETIONS, &json!({"prompt": "a", "max_tokens": 1})).header("x-deltafin-spine"),
        Some("int8")
    );
}

#[test]
fn plan_needs_no_download_and_says_what_would_help_most() {
    let root = TempDir::new().unwrap();
    let words = Deltafin::new(&[&["plan", "--memory=64G"], &MACHINE[..]].concat()).root(root.path()).succeeds().0;
    assert!(words.contains("moonshotai/Kimi-K3, 1.4 TiB on disk") && snapshot(root.path()).is_empty(), "{words}");

    let [small, large] = ["--memory=16G", "--memory=192G"].map(|memory| plan(&[memory]));
    assert_eq!(
        number(&small, "/forecast/bytes_per_token"),
        number(&small, "/memory/trunk_streamed")
            + (25_829_572_608.0 * (1.0 - number(&small, "/forecast/cache_hits"))).floor()
    );
    assert!(
        (number(&small, "/forecast/tokens_per_second") * number(&small, "/forecast/bytes_per_token") / 7e9 - 1.0).abs()
            < 1e-6
    );
    assert!(number(&large, "/memory/trunk_streamed") == 0.0 && number(&large, "/forecast/bytes_per_token") < 13e9);
    let first = |plan: &Value| text(&items(&plan["advice"])[0]["change"]).to_owned();
    assert!(first(&small).contains("one more drive") && first(&plan(&["--memory=80G"])).contains("twice the memory"));
    assert!(Deltafin::new(&["plan", "--memory=2G"]).fails().contains("needs at least"));
}

#[test]
fn doctor_on_an_empty_machine_is_content_and_writes_nothing() {
    let root = TempDir::new().unwrap();
    let report = Deltafin::new(&["doctor"]).root(root.path()).succeeds().0;
    assert!(
        report.contains("ok       kernels") && report.contains("deltafin setup") && snapshot(root.path()).is_empty(),
        "{report}"
    );
}
