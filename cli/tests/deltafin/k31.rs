//! Kimi K3.1: K3 with an indexer in each layer of latent attention.

use deltafin_engine::{Options, Source, Survey};
use serde_json::{Value, json};

use crate::support::hub::{Hub, Manners};
use crate::support::model::{assert_reproduces, copy_of, python, run_ids, set_config, tiny};
use crate::support::{COMPLETIONS, Deltafin, TestServer, golden, items, repo};

const K31: &str = "moonshotai/Kimi-K3.1-Pro";

fn model() -> String {
    repo("fixtures/k31-tiny").display().to_string()
}

/// Repetitive, so that lookup has drafts to offer.
fn prompt(len: usize) -> Value {
    json!(Vec::from_iter((0..len).map(|at| 33 + (at * at + at / 40) % 90)))
}

#[test]
fn the_tiny_k31_gives_its_goldens() {
    for case in items(&golden("fixtures/k31-tiny.golden.json")["cases"]) {
        let model = copy_of("fixtures/k31-tiny");
        set_config(model.path(), "/text_config/dsa_config/index_topk", case["index_topk"].clone());
        assert_reproduces(model.path().to_str().unwrap(), case, 1e-4, &[]);
    }
}

#[test]
fn chunks_drafts_and_threads_give_one_digest() {
    let run = |setting: &str| {
        run_ids(&model(), &prompt(270), 40, &[setting.split(' ').collect(), vec!["--ignore-eos"]].concat())
    };
    let plain = run("--drafter=off");
    let qwen = format!("--drafter=text --draft-width=3 --draft-model={}", repo("mini/qwen-mini").display());
    for setting in [
        "--prefill-chunk=1",
        "--prefill-chunk=19 --threads=3",
        "--isa=scalar",
        "--drafter=lookup --draft-width=11",
        &qwen,
    ] {
        let report = run(setting);
        assert_eq!(report["logits_digest"], plain["logits_digest"], "{setting}");
        assert!(!setting.contains("--draft-width") || report["stats"]["drafted"].as_u64() > Some(0), "{setting}");
    }
}

#[test]
fn shared_passes_and_resumed_states_give_the_scores_of_a_lone_run() {
    let (root, lens) = (tempfile::tempdir().unwrap(), [5, 14, 150, 290]);
    let alone = |len| run_ids(&model(), &prompt(len), 12, &["--ignore-eos"])["logprobs"].take();
    let scores = |reply: &Value, choice: usize| {
        Vec::from_iter(items(&reply["choices"][choice]["logprobs"]["token_logprobs"]).iter().map(as_f32))
    };
    let ask = |server: &TestServer, prompts: Value| {
        server.whole(COMPLETIONS, &json!({"prompt": prompts, "max_tokens": 12, "logprobs": 0}))
    };
    fn as_f32(score: &Value) -> f32 {
        score.as_f64().unwrap() as f32
    }
    let mut server = TestServer::at(root.path(), &["--model", &model()]);
    let together = ask(&server, json!(lens.map(prompt)));
    for (choice, len) in lens.into_iter().enumerate() {
        assert_eq!(scores(&together, choice), Vec::from_iter(items(&alone(len)).iter().map(as_f32)), "{len}");
    }
    server.process.signal(rustix::process::Signal::TERM);
    server.process.exit_code();

    let resumed = ask(&TestServer::at(root.path(), &["--model", &model()]), prompt(330));
    assert!(resumed["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64() >= Some(250));
    assert_eq!(scores(&resumed, 0), Vec::from_iter(items(&alone(330)).iter().map(as_f32)));
}

#[test]
fn an_indexer_of_another_kind_is_refused_by_name() {
    for (pointer, value, name) in [
        ("/text_config/dsa_config", Value::Null, "dsa_config"),
        ("/model_type", json!("kimi_k3"), "dsa_config"),
        ("/text_config/dsa_config/dsa_layers", json!([3]), "dsa_layers"),
        ("/text_config/dsa_config/index_k_norm_type", Value::Null, "index_k_norm_type"),
        ("/text_config/dsa_config/index_rope_dim", json!(64), "index_rope_dim"),
        ("/text_config/dsa_config/index_topk_freq", json!(2), "index_topk_freq"),
        ("/text_config/dsa_config/index_topk", json!(0), "index_topk"),
    ] {
        let model = copy_of("fixtures/k31-tiny");
        set_config(model.path(), pointer, value);
        let refusal = Deltafin::run(&["--prompt=Hi", "--model", model.path().to_str().unwrap()]).fails();
        assert!(refusal.contains(&format!("{name}`")), "{refusal}");
    }
}

#[test]
fn it_installs_at_its_revision_and_gets_nothing_of_k3() {
    let (hub, root, drive) =
        (Hub::start(Manners::default()), tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let command = |args: &[&str]| hub.command(root.path(), args);
    command(&["setup", "--model", K31, "--include-qwen"]).succeeds();
    let requests = std::mem::take(&mut hub.manners().requests);
    let own = Vec::from_iter(requests.iter().filter(|request| request.contains("kimi-k3")));
    assert!(own.len() > 9 && own.iter().all(|request| request.contains("k3.1-pro/resolve/d9e99b0792a5e93b78ea")));

    // It is the default model while K3 is not there.
    command(&["setup", "--model", "Inferact/Kimi-K3-DSpark"]).succeeds();
    let (report, warnings) = command(&["run", "--prompt=Hi", "--max-new=4", "--json"]).succeeds();
    let report: Value = serde_json::from_str(&report).unwrap();
    let drafters = Vec::from_iter(items(&report["stats"]["drafters"]).iter().map(|drafter| &drafter["name"]));
    assert_eq!(drafters, ["lookup", "text:Qwen3-0.6B-Base", "text:Qwen3-1.7B-Base"]);
    assert!(warnings.contains(K31) && !warnings.contains("dspark"), "{warnings}");

    command(&["place", "--drive", drive.path().to_str().unwrap()]).succeeds();
    assert!(command(&["doctor", "--deep"]).succeeds().0.contains("all match their hashes"));
    assert!(command(&["plan"]).succeeds().0.contains(K31));

    let loose = tempfile::tempdir().unwrap();
    std::fs::write(loose.path().join("L1-E0.bin"), "K3's").unwrap();
    for other in [&tiny(), loose.path().to_str().unwrap()] {
        assert!(command(&["run", "--prompt=Hi", "--drive", other]).fails().contains("holds Kimi K3, not Kimi K3.1"));
        assert!(command(&["setup", "--model", K31, "--drive", other]).fails().contains("holds Kimi K3, not"));
    }
    let refusal = Deltafin::run(&["--prompt=Hi", "--model", &tiny(), "--drive", &model()]).fails();
    assert!(refusal.contains("holds Kimi K3.1, not Kimi K3"), "{refusal}");
}

#[test]
fn it_is_planned_offline_and_a_long_context_costs_it_less_than_k3() {
    let plan = |model| {
        let machine = "plan --json --device=cpu --memory=128G --drive-speed=14 --memory-speed=90 --gflops=2000";
        Deltafin::new(&[machine.split(' ').collect(), vec!["--prompt-tokens=60000", "--model", model]].concat()).json()
    };
    let (k3, k31) = (plan("moonshotai/Kimi-K3"), plan(K31));
    let more = k31["disk"].as_u64().unwrap() - k3["disk"].as_u64().unwrap();
    assert!(more.abs_diff(24 * 14_877_184) < 1 << 20, "{more}");
    assert!(k31["forecast"]["seconds_to_first_token"].as_f64() < k3["forecast"]["seconds_to_first_token"].as_f64());
}

#[test]
#[ignore = "needs DELTAFIN_PYTHON"]
fn the_references_true_geometry_opens_under_its_own_name_within_8_gib() {
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().to_str().unwrap();
    python("reference/make_k3.py", &[model, "--preset=k31", "--holes"]);
    assert_eq!(folder.path().join("model-00004-of-000096.safetensors").metadata().unwrap().len(), 16_582_379_656);
    let server = TestServer::start(&["--model", model, "--memory=8G", "--device=cpu"]);
    assert_eq!(server.get("/health").json("Health")["model"], "deltafin-kimi-k3.1-pro");
}

#[test]
#[ignore = "needs DELTAFIN_PYTHON"]
fn only_the_references_true_geometry_of_k3_is_asked_the_known_prompt() {
    for (preset, is_k3) in [("--preset=k3", true), ("--preset=k31", false)] {
        let (folder, root) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let model = folder.path().to_str().unwrap();
        python("reference/make_k3.py", &[model, preset, "--holes"]);
        let options = Options { model: Some(model.into()), model_root: Some(root.path().into()), ..Options::default() };
        assert_eq!(Survey::open(Source::find(&options).unwrap(), &options).unwrap().is_real_k3(), is_k3);
    }
}

#[test]
#[ignore = "needs a Metal or Vulkan device"]
fn on_gpu_it_gives_the_processors_digest() {
    crate::portable::assert_same_on_gpu(&model(), &prompt(270), &["--drafter=lookup --draft-width=9"]);
}
