//! Metal and Vulkan, and the mode of arithmetic that they share with the processor.

use deltafin_kernels::portable::Api;
use serde_json::{Value, json};

use crate::support::model::{from_environment, run_ids, tiny};
use crate::support::{Deltafin, TestServer, items};

pub const DEVICE: &str = if cfg!(target_os = "macos") { "--device=metal" } else { "--device=vulkan" };
pub const FLUSHING: [&str; 2] = ["--device=cpu", "--subnormals=flush"];

fn prompt(len: usize) -> Value {
    json!(Vec::from_iter((0..len).map(|at| 33 + (at * at + at / 40) % 90)))
}

/// Each setting must give the digest of the processor.
pub fn assert_same_on_gpu(model: &str, prompt: &Value, settings: &[&str]) {
    for setting in settings {
        let run = |device: &[&str]| {
            run_ids(
                model,
                prompt,
                40,
                &[device, &["--ignore-eos"], &Vec::from_iter(setting.split_whitespace())].concat(),
            )
        };
        let (ours, theirs) = (run(&FLUSHING), run(&[DEVICE]));
        assert_eq!(theirs["stats"]["device"], Api::OWN.name());
        assert_eq!(theirs["logits_digest"], ours["logits_digest"], "{model} {setting}");
        assert!(!setting.contains("--draft-width") || theirs["stats"]["drafted"].as_u64() > Some(0), "{setting}");
    }
}

#[test]
fn flushing_has_one_digest_of_its_own_and_keeping_the_released_one() {
    let digest = |flags: &[&str]| run_ids(&tiny(), &prompt(40), 8, flags)["logits_digest"].clone();
    let flushed = digest(&FLUSHING);
    assert_eq!(digest(&["--subnormals=keep"]), digest(&[]));
    assert_ne!(flushed, digest(&[]));
    for isa in deltafin_engine::Isa::available() {
        for other in ["--threads=3", "--prefill-chunk=1"] {
            assert_eq!(digest(&["--subnormals=flush", &format!("--isa={isa}"), other]), flushed, "{isa} {other}");
        }
    }
}

#[test]
fn a_state_is_resumed_only_in_the_mode_that_saved_it() {
    let root = tempfile::tempdir().unwrap();
    let request = json!({"prompt": prompt(300), "max_tokens": 1});
    let cached = |mode| {
        let mut server = TestServer::at(root.path(), &["--device=cpu", mode]);
        let reply = server.whole("/v1/completions", &request);
        server.process.signal(rustix::process::Signal::TERM);
        server.process.exit_code();
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() > 0
    };
    let (keep, flush) = ("--subnormals=keep", "--subnormals=flush");
    assert_eq!([keep, flush, flush, keep].map(cached), [false, false, true, true]);
}

#[test]
fn a_device_that_cannot_be_had_is_an_error_that_says_why() {
    let run =
        |flags: &[&str]| Deltafin::run(&[&["--prompt=a"], flags].concat()).env("VK_DRIVER_FILES", "/none").fails();
    assert!(run(&[DEVICE, "--subnormals=keep"]).contains("it flushes subnormals"));
    assert!(run(&["--device=cuda", "--subnormals=flush"]).contains("CUDA keeps subnormals"));
    assert!(run(&["--device=vulkan:x"]).contains("vulkan:N"));
    if cfg!(target_os = "linux") {
        assert!(run(&["--device=metal"]).contains("--device metal can't be used: only a Mac has Metal"));
        assert!(run(&["--device=vulkan"]).contains("no Vulkan device was found"));
    }
}

#[test]
fn plan_can_be_asked_about_a_mac() {
    let plan = |flags: &[&str]| {
        let mac = ["plan", "--json", "--memory=115G", "--drive-speed=33.5", "--memory-speed=250", "--gflops=1500"];
        Deltafin::new(&[&mac[..], &["--prompt-tokens=4096"], flags].concat()).json()
    };
    let (cpu, gpu) = (plan(&["--device=cpu"]), plan(&["--device=metal", "--gpu-speed=440", "--gpu-gflops=5600"]));
    let budget = |plan: &Value, side: &str| plan[side]["budget"].as_u64().unwrap();
    // What macOS is taken to allow the GPU.
    assert_eq!(budget(&gpu, "memory") + budget(&gpu, "gpu_memory"), budget(&cpu, "memory") / 10 * 9);
    let wait = |plan: &Value| plan["forecast"]["seconds_to_first_token"].as_f64().unwrap();
    assert!(wait(&gpu) < wait(&cpu) / 3.0, "{cpu} {gpu}");
    assert!(budget(&plan(&["--device=metal", "--gpu-memory=40G"]), "gpu_memory") <= 40 << 30);
}

#[test]
fn the_report_holds_nothing_private() {
    let home = tempfile::Builder::new().prefix("private").tempdir().unwrap();
    let (report, _) = Deltafin::new(&["doctor", "--report"]).env("HOME", home.path()).succeeds();
    assert!(["system", "processor", "memory", "cuda", Api::OWN.name()].iter().all(|name| report.contains(name)));
    assert!(!report.contains("private") && !report.contains(" /"), "{report}");
}

#[test]
#[ignore = "needs a Metal or Vulkan device"]
fn on_gpu_k3_tiny_gives_the_processors_digest() {
    let settings = [
        "--drafter=off",
        "--expert-cache=0 --prefill-chunk=19",
        "--expert-cache=400K --drafter=lookup --draft-width=4",
    ];
    assert_same_on_gpu(&tiny(), &prompt(270), &settings);
}

#[test]
#[ignore = "needs a Metal or Vulkan device"]
fn on_gpu_k3_mini_gives_the_processors_digest_with_each_drafter() {
    let drafters = ["lookup", "dspark", "text"].map(|name| format!("--drafter={name} --draft-width=3"));
    assert_same_on_gpu("k3-mini", &prompt(100), &drafters.each_ref().map(String::as_str));
}

#[test]
#[ignore = "needs a Metal or Vulkan device"]
fn on_gpu_requests_that_share_passes_get_what_the_processor_gives_each_alone() {
    let (cpu, gpu) = (TestServer::start(&FLUSHING), TestServer::start(&[DEVICE]));
    let request = |prompt: Value| json!({"prompt": prompt, "max_tokens": 8, "logprobs": 2, "temperature": 0});
    let prompts = [prompt(5), prompt(40), prompt(70)];
    // The second time they resume from saved state.
    for _ in 0..2 {
        let together = gpu.whole("/v1/completions", &request(json!(prompts)));
        for (choice, prompt) in items(&together["choices"]).iter().zip(&prompts) {
            let alone = cpu.whole("/v1/completions", &request(prompt.clone()));
            assert_eq!(choice["logprobs"], alone["choices"][0]["logprobs"]);
        }
    }
}

#[test]
#[ignore = "needs a Metal or Vulkan device"]
fn on_gpu_doctor_plan_and_benchmark_know_the_device() {
    assert!(Deltafin::new(&["doctor", DEVICE]).succeeds().0.contains("gives the same bits"));
    assert!(Deltafin::new(&["doctor", "--report"]).succeeds().0.contains("self-check        passed"));
    let plan = Deltafin::new(&["plan", "--json", "--model=k3-mini", DEVICE]).json();
    assert!(plan["speeds"]["gpu"]["arithmetic"].as_f64() > Some(0.0) && plan["gpu_memory"]["trunk"].as_u64() > Some(0));
    let flags = ["benchmark", "--json", "--model=k3-mini", "--repeats=1", "--prompt-tokens=16", "--max-new=2", DEVICE];
    assert!(Deltafin::new(&flags).json()["ceilings"]["gpu"].is_object());
    let far = format!("{DEVICE}:99");
    assert!(Deltafin::run(&["--prompt=a", &far]).fails().contains("there is no device 99: 0 is "));
}

#[test]
#[ignore = "needs a Vulkan driver that does not fuse"]
fn an_inexact_driver_is_refused() {
    let driver = from_environment("DELTAFIN_INEXACT_DRIVER");
    let refusal = Deltafin::run(&["--prompt=a", DEVICE]).env("VK_DRIVER_FILES", &driver).fails();
    assert!(refusal.contains("does not give the processor's bits"), "{refusal}");
}
