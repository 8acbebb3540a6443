//! The models' output against results computed by other code.

use serde_json::{Value, json};

use crate::support::model::{assert_reproduces, from_environment, id_list, python, run_ids, tiny};
use crate::support::{CHAT, COMPLETIONS, Deltafin, TestServer, golden, items, joined};

#[test]
fn the_tiny_k3_matches_moonshots_code() {
    for case in items(&golden("fixtures/k3-tiny.golden.json")["cases"]) {
        assert_reproduces(&tiny(), case, 1e-4, &[]);
    }
}

#[test]
fn the_built_in_model_gives_its_golden_ids() {
    let golden = golden("mini/golden.json");
    for (kind, max_new, finish) in [("raw", 48, "length"), ("chat", 400, "stop")] {
        for case in items(&golden[kind]) {
            let report = run_ids("k3-mini", &case["prompt_ids"], max_new, &[]);
            assert_eq!(report["ids"], case["greedy_ids"]);
            assert_eq!(report["finish_reason"], finish);
        }
    }
}

/// Each model's folder, and a prompt for it.
fn odd_geometries() -> impl Iterator<Item = (tempfile::TempDir, Value)> {
    let geometries = [
        "--layers MK --block 1 --hidden 17 --dense 1 --kda-heads 1 --kda-dim 3 --conv 1 --experts 3 --top-k 2 --latent 32 --inter 32",
        "--layers KMKKM --block 2 --hidden 131 --dense 257 --kda-heads 7 --kda-dim 5 --conv 6 --shared 1 --ranks 301",
        "--layers KKM --block 9 --mla-heads 19 --q-rank 3 --kv-rank 77 --nope 33 --rope 0 --v-dim 1 --experts 101 --top-k 17",
        "--layers MMKM --mla-heads 1 --nope 0 --rope 7 --v-dim 35 --kda-dim 47 --latent 160 --inter 96 --shared 3",
        "--eps 0.001 --gate-bound -1.5 --situ-gate 2 --situ-up 7 --routed-scale 2.446 --hidden 256 --context 400",
    ];
    geometries.into_iter().enumerate().map(|(seed, geometry)| {
        let folder = tempfile::tempdir().unwrap();
        let (model, seed_flag) = (folder.path().to_str().unwrap(), format!("--seed={seed}"));
        python("reference/make_k3.py", &[vec![model, &seed_flag], geometry.split(' ').collect()].concat());
        // The longest passes the first page of the attention cache.
        let prompt_ids = json!(Vec::from_iter((0..[1, 5, 23, 60, 270][seed]).map(|at| (at * at * 7 + at + 40) % 256)));
        (folder, prompt_ids)
    })
}

#[test]
#[ignore = "needs DELTAFIN_PYTHON and a Metal or Vulkan device"]
fn on_gpu_odd_geometries_give_the_processors_digest() {
    for (folder, prompt_ids) in odd_geometries() {
        crate::portable::assert_same_on_gpu(folder.path().to_str().unwrap(), &prompt_ids, &["--drafter=off"]);
    }
}

#[test]
#[ignore = "needs DELTAFIN_PYTHON"]
fn odd_geometries_match_the_reference() {
    for (folder, prompt_ids) in odd_geometries() {
        let model = folder.path().to_str().unwrap();
        let expected = python("reference/k3.py", &[model, "--f64", "--steps=12", "--ids", &id_list(&prompt_ids)]);
        let mut case: Value = serde_json::from_slice(&expected).unwrap();
        case["prompt_ids"] = prompt_ids;
        let digest = |flags: &[&str]| assert_reproduces(model, &case, 1e-4, flags)["logits_digest"].take();
        assert_eq!(digest(&[]), digest(&["--isa=scalar", "--prefill-chunk=3", "--expert-cache=0", "--threads=3"]));
    }
}

#[test]
#[ignore = "needs DELTAFIN_GRANITE"]
fn granite_matches_transformers_however_it_is_run() {
    let model = from_environment("DELTAFIN_GRANITE");
    let golden = golden("fixtures/granite.golden.json");
    let reports: Vec<_> =
        items(&golden["cases"]).iter().map(|case| assert_reproduces(&model, case, 1e-3, &[])).collect();
    for (report, case) in reports.iter().zip(items(&golden["cases"])) {
        assert_eq!(report["text"], case["text"]);
    }
    let flags = ["--threads=3", "--prefill-chunk=2", "--expert-cache=512M", "--drafter=lookup", "--draft-width=5"];
    assert_eq!(
        assert_reproduces(&model, &golden["cases"][0], 1e-3, &flags)["logits_digest"],
        reports[0]["logits_digest"]
    );
}

#[test]
#[ignore = "needs DELTAFIN_GRANITE"]
fn granite_chats_through_the_server() {
    let model = from_environment("DELTAFIN_GRANITE");
    let (server, golden) = (TestServer::start(&["--model", &model]), golden("fixtures/granite.golden.json"));
    let chats: Vec<_> = items(&golden["cases"]).iter().filter(|case| case["messages"].is_array()).collect();
    assert_eq!(chats.len(), 3);
    for case in chats {
        let request = json!({"messages": case["messages"], "max_tokens": 24});
        assert_eq!(joined(&server.streamed(CHAT, &request), 0, "/delta/content"), case["text"]);
        let tokens = Deltafin::new(&["tokenize", "--model", &model]).stdin(&request.to_string()).json();
        assert_eq!(tokens["tokens"], case["prompt_ids"]);
    }
}

#[test]
#[ignore = "needs DELTAFIN_GRANITE"]
fn granite_answers_eight_clients_at_once() {
    let server = TestServer::start(&["--model", &from_environment("DELTAFIN_GRANITE"), "--response-memo-entries=0"]);
    let golden = golden("fixtures/granite.golden.json");
    let ask = |case: &serde_json::Value| {
        let reply = server.whole(COMPLETIONS, &json!({"prompt": case["prompt_ids"], "max_tokens": 24}));
        assert_eq!(reply["choices"][0]["text"], case["text"]);
    };
    std::thread::scope(|clients| {
        items(&golden["cases"]).iter().cycle().take(8).for_each(|case| drop(clients.spawn(|| ask(case))));
    });
    assert!(server.passes("decode") < 2.0 * 24.0);
}
