//! CUDA, and machines that lack it. `scripts/gpu_check.py` tests a real card in full.

use crate::support::chats::source_file;
use crate::support::{Deltafin, repo};

/// Hides any GPU that there is.
fn without_gpu(args: &[&str]) -> Deltafin {
    Deltafin::new(args).env("CUDA_VISIBLE_DEVICES", "-1")
}

#[test]
fn auto_falls_back_with_one_notice_and_cuda_is_an_error() {
    let run =
        |device| without_gpu(&["run", "--json", "--prompt=def", "--max-new=3", "--gpu-memory=8G", "--device", device]);
    let (report, notices) = run("auto").succeeds();
    assert!(report.contains(r#""device":"cpu""#), "{report}");
    assert_eq!(notices.matches("without a GPU: NVIDIA's driver").count(), 1, "{notices}");
    assert!(!run("cpu").succeeds().1.contains("GPU"));
    for device in ["cuda", "cuda:3"] {
        assert!(run(device).fails().contains("--device cuda can't be used: NVIDIA's driver"));
    }
    assert!(run("cuda:x").fails().contains("use auto, cpu, cuda or cuda:N"));
    assert!(without_gpu(&["doctor"]).succeeds().0.contains("GPU: none is used"));
    assert!(without_gpu(&["doctor", "--device=cuda"]).finish().1.contains("PROBLEM  GPU"));
}

#[test]
fn plan_predicts_a_gpu_that_is_not_there() {
    let plan = |gpu| {
        without_gpu(&["plan", "--json", "--memory=64G", "--drive-speed=14", "--memory-speed=80", "--gflops=1000", gpu])
            .json()
    };
    let plans = ["--gpu-memory=0", "--gpu-memory=8G", "--gpu-memory=96G"].map(plan);
    assert!(plans[0]["gpu_memory"].is_null() && plans[2]["memory"]["trunk_streamed"] == 0);
    let forecast = |name: &str| plans.each_ref().map(|plan| plan["forecast"][name].as_f64().unwrap());
    assert!(forecast("tokens_per_second").is_sorted_by(|a, b| a < b), "{:?}", forecast("tokens_per_second"));
    assert!(forecast("seconds_to_first_token")[1] < forecast("seconds_to_first_token")[0]);
}

#[test]
#[ignore = "needs a CUDA card, or an imitation"]
fn on_cuda_sparse_attention_and_images_give_the_processors_digest_with_any_budget() {
    let image = format!("--image={}", repo("fixtures/vision-images/plain.png").display());
    for (model, more) in [("k31-tiny", "--chat"), ("vision-tiny", &image)] {
        let model = format!("--model={}", repo("fixtures").join(model).display());
        let plan = ["plan", "--json", &model, "--device=cuda", "--drive-speed=1", "--memory-speed=1", "--gflops=1"];
        let least = format!("--gpu-memory={}", Deltafin::new(&plan).json()["gpu_memory"]["floor"]);
        let digest = |flags: &[&str]| {
            let common =
                ["--json", &model, "--prompt", &source_file(1), more, "--reasoning-effort=none", "--max-new=6"];
            Deltafin::run(&[&common[..], flags].concat()).json()["logits_digest"].take()
        };
        let expected = digest(&["--device=cpu"]);
        assert_eq!([digest(&["--device=cuda"]), digest(&["--device=cuda", &least])], [expected.clone(), expected]);
    }
}
