//! A model folder of the user's own, whose files change.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::chats::{gist, source_file};
use crate::support::files::{keeping_times, snapshot, spoil};
use crate::support::model::{PROBE, copy_of, probe_digest};
use crate::support::{COMPLETIONS, Deltafin, TestServer, text};

pub fn retrain(model: &Path) {
    keeping_times(model, || spoil(model, "w2.weight_scale", |scales| scales[0] += 3));
}

pub fn undo(model: &Path) {
    keeping_times(model, || spoil(model, "w2.weight_scale", |scales| scales[0] -= 3));
}

#[test]
fn weights_that_change_under_a_server_give_an_error_and_no_token_until_they_are_back() {
    let model = copy_of("fixtures/k3-tiny");
    let flags = ["--model", model.path().to_str().unwrap(), "--expert-cache=0"];
    let request =
        |name: &str| json!({"prompt": format!("# {name}\n{}", source_file(4)), "max_tokens": 9, "logprobs": 1});
    let expected =
        ["touched", "replaced"].map(|name| gist(&TestServer::start(&flags).whole(COMPLETIONS, &request(name))));
    let server = TestServer::start(&flags);

    snapshot(model.path()).into_iter().for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
    assert_eq!(gist(&server.whole(COMPLETIONS, &request("touched"))), expected[0]);
    retrain(model.path());
    let error = server.post(COMPLETIONS, &request("replaced")).error(500);
    assert!(text(&error["message"]).contains("has changed since the model was loaded"), "{error}");
    undo(model.path());
    assert_eq!(gist(&server.whole(COMPLETIONS, &request("replaced"))), expected[1]);
}

#[test]
fn new_weights_with_the_old_sizes_and_times_have_states_of_their_own() {
    let root = TempDir::new().unwrap();
    let model = copy_of("fixtures/k3-tiny");
    let args = ["--json", "--max-new=4", "--prompt", &source_file(9), "--model", model.path().to_str().unwrap()];
    let run = || {
        let mut report: Value = Deltafin::run(&args).root(root.path()).json();
        (report["stats"]["cached_tokens"] != 0, report["logits_digest"].take())
    };
    let (_, old) = run();
    // The release before kept no fingerprints.
    fs::remove_dir_all(root.path().join("adopted")).unwrap();
    assert_eq!(run(), (true, old.clone()));

    // This byte is in no sample that the sizes and times come with.
    let flip =
        || keeping_times(model.path(), || spoil(model.path(), "layers.0.self_attn.q_proj", |bytes| bytes[1] ^= 0x80));
    flip();
    let new = Deltafin::run(&args).json()["logits_digest"].take();
    assert_ne!(new, old);
    assert_eq!([run(), run()], [(false, new.clone()), (true, new)]);
    flip();
    assert_eq!(run(), (true, old));
}

#[test]
fn a_further_drive_with_other_weights_is_left_out_by_name() {
    let [first, second] = [(); 2].map(|()| copy_of("fixtures/k3-tiny"));
    retrain(second.path());
    let [model, drive] = [&first, &second].map(|folder| folder.path().to_str().unwrap());
    let flags = ["--model", model, "--drive", drive];
    let (stdout, stderr) = Deltafin::new(&[&PROBE[..], &flags].concat()).succeeds();
    assert!(stdout.contains(text(&probe_digest())) && stderr.contains("differs from an earlier drive's"), "{stderr}");
    assert!(!Deltafin::new(&[&["doctor"], &flags[..]].concat()).finish().0.success());
}

#[test]
fn a_tensor_that_a_download_left_blank_is_named() {
    let model = copy_of("fixtures/k3-tiny");
    let flags = ["--model", model.path().to_str().unwrap()];
    let run = || Deltafin::new(&[&PROBE[..], &flags].concat()).succeeds().1;
    let doctor = || Deltafin::new(&[&["doctor", "--deep"], &flags[..]].concat()).finish();
    assert!(!run().contains("all zeros") && doctor().0.success());
    spoil(model.path(), "lm_head", |bytes| bytes[4096..].fill(0));
    assert!(run().contains("lm_head.weight` is in large part zeros") && !doctor().0.success());
    spoil(model.path(), "lm_head", |bytes| bytes.fill(0));
    assert!(run().contains("lm_head.weight` is all zeros"));
    let (status, report, _) = doctor();
    assert!(status.code() == Some(1) && report.contains("lm_head.weight` is all zeros"), "{report}");
}

#[test]
fn placed_copies_never_mix_with_new_weights_even_after_a_start_without_their_drive() {
    let (model, root) = (copy_of("fixtures/k3-tiny"), TempDir::new().unwrap());
    let [drive, away] = ["drive", "away"].map(|name| root.path().join(name));
    let command =
        |args: &[&str]| Deltafin::new(&[args, &["--model", model.path().to_str().unwrap()]].concat()).root(root.path());
    command(&["place", "--drive", drive.to_str().unwrap(), "--budget=600K"]).succeeds();
    command(&PROBE).succeeds();
    spoil(model.path(), "w2.weight_scale", |scales| scales[0] += 3);
    assert!(command(&PROBE).fails().contains("place them again"));
    fs::rename(&drive, &away).unwrap();
    assert_ne!(command(&PROBE).json()["logits_digest"], probe_digest());
    fs::rename(&away, &drive).unwrap();
    assert!(command(&PROBE).fails().contains("place them again"));
}
