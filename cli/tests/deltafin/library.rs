//! The models on a machine: `list`, `remove`, names, and the Hugging Face cache.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::files::{edit, experts_in, name, shards_in, snapshot};
use crate::support::hub::{Hub, MINI, Manners, TINY};
use crate::support::model::{PROBE, copy_of, probe_digest};
use crate::support::{Deltafin, TestServer, items, repo, text};

fn listed(command: Deltafin, name: &str) -> Value {
    items(&command.json()["models"]).iter().find(|model| model["name"] == name).cloned().unwrap_or_default()
}

fn path(folder: &tempfile::TempDir) -> &str {
    folder.path().to_str().unwrap()
}

/// Lays a folder out as Hugging Face's tools do, and gives the snapshot.
fn cache(home: &Path, id: &str, commit: &str, source: &str) -> PathBuf {
    let model = home.join("hub").join(format!("models--{}", id.replace('/', "--")));
    let snapshot = model.join("snapshots").join(commit);
    [&snapshot, &model.join("blobs"), &model.join("refs")]
        .iter()
        .for_each(|folder| fs::create_dir_all(folder).unwrap());
    for file in repo(source).read_dir().unwrap().map(Result::unwrap) {
        let blob = blake3::hash(&fs::read(file.path()).unwrap()).to_string();
        fs::write(model.join("blobs").join(&blob), fs::read(file.path()).unwrap()).unwrap();
        std::os::unix::fs::symlink(format!("../../blobs/{blob}"), snapshot.join(file.file_name())).unwrap();
    }
    fs::write(model.join("refs/main"), commit).unwrap();
    snapshot
}

#[test]
fn list_gives_sizes_drives_and_what_is_lacking() {
    let (hub, [root, drive]) = (Hub::start(Manners::default()), [(); 2].map(|()| tempfile::tempdir().unwrap()));
    let command = |args: &[&str]| hub.command(root.path(), args);
    let model = |name| listed(command(&["list", "--json"]), name);
    assert_eq!(model("k3-mini")["default"], true);
    command(&["setup", "--model", TINY, "--drive", path(&drive)]).succeeds();
    command(&["setup", "--stream", "--model", MINI]).succeeds();

    let on_drive: u64 = shards_in(drive.path()).iter().map(|shard| shard.metadata().unwrap().len()).sum();
    let tiny = model(TINY);
    assert_eq!((&tiny["complete"], &tiny["drives"][1]["bytes"]), (&json!(true), &json!(on_drive)));
    assert!(on_drive > 0 && tiny["bytes"].as_u64() > Some(on_drive));
    assert_eq!(model(MINI)["state"], "has 0 of 448 experts, and fetches the rest as needed");
    let table = command(&["list"]).succeeds().0;
    assert!(table.contains(TINY) && table.contains(path(&drive)) && table.contains("stand-in"), "{table}");

    fs::remove_file(&shards_in(drive.path())[0]).unwrap();
    assert_eq!(model(TINY)["state"], "lacks 1 of its files; `deltafin setup --model test/tiny` mends it");
    fs::remove_dir_all(drive.path()).unwrap();
    assert!(text(&model(TINY)["state"]).ends_with("is not there"));
    // Without a mode, a streaming install stays one.
    command(&["setup", "--model", MINI]).succeeds();
    assert_eq!(model(MINI)["complete"], false);
}

#[test]
fn remove_says_what_will_go_asks_and_leaves_all_that_is_not_ours() {
    let (hub, [root, drive, fast]) = (Hub::start(Manners::default()), [(); 3].map(|()| tempfile::tempdir().unwrap()));
    let command = |args: &[&str]| hub.command(root.path(), args);
    let (own_copy, shard) = (copy_of("fixtures/k3-tiny"), "model-00002-of-000010.safetensors");
    fs::copy(own_copy.path().join(shard), drive.path().join(shard)).unwrap();
    fs::write(drive.path().join("L1-E0.bin.txt"), "mine").unwrap();
    let users = [drive.path(), own_copy.path()].map(snapshot);
    command(&["setup", "--model", MINI]).succeeds();
    let other_model = snapshot(&root.path().join("models"));
    command(&["setup", "--model", TINY, "--drive", path(&drive)]).succeeds();
    command(&["place", "--model=tiny", "--drive", path(&fast), "--drive", path(&own_copy)]).succeeds();
    command(&[&PROBE[..], &["--model=tiny", "--spine=int8"]].concat()).succeeds();
    assert!(!experts_in(fast.path()).is_empty() && shards_in(drive.path()).len() > 1);

    let everything = || [root.path(), drive.path(), fast.path(), own_copy.path()].map(snapshot);
    let before = everything();
    for answer in ["", "n\n", "\n"] {
        let (status, said, _) = command(&["remove", "TIN"]).stdin(answer).finish();
        assert!(
            status.code() == Some(1) && said.contains("This removes test/tiny") && said.contains(path(&fast)),
            "{said}"
        );
    }
    command(&["remove", "tiny", "--dry-run"]).succeeds();
    assert!(command(&["remove", "tiny", "--yes"]).fails().contains("whole hub id"));
    assert!(command(&["remove", "i"]).fails().contains("could be test/mini or test/tiny"));
    for wrong in ["granite", "../models/test", "test/..", path(&own_copy)] {
        assert!(command(&["remove", wrong, "--yes"]).fails().contains("there are: test/mini, test/tiny"));
    }
    assert!(everything() == before);

    command(&["remove", "tiny"]).stdin("Y\r\n").succeeds();
    assert!([drive.path(), own_copy.path()].map(snapshot) == users);
    assert!(snapshot(&root.path().join("models")) == other_model && fast.path().read_dir().unwrap().count() == 0);

    let note = root.path().join("models/test/mini/notes.txt");
    fs::write(&note, "mine").unwrap();
    assert!(command(&["remove", MINI, "--yes"]).succeeds().0.contains("holds other files"));
    assert_eq!(Vec::from_iter(snapshot(&root.path().join("models")).into_keys()), [note]);
}

#[test]
fn remove_spares_what_an_unfinished_setup_found_and_what_a_setup_only_adopted() {
    let (hub, root) = (Hub::start(Manners::default()), tempfile::tempdir().unwrap());
    let command = |args: &[&str]| hub.command(root.path(), args);
    let (drive, linked) = (copy_of("fixtures/k3-tiny"), copy_of("fixtures/k3-tiny"));
    fs::remove_file(drive.path().join("config.json")).unwrap();
    edit(&shards_in(drive.path())[0], |bytes| *bytes.last_mut().unwrap() ^= 1);
    let before = [drive.path(), linked.path()].map(snapshot);
    assert!(
        command(&["setup", "--model", TINY, "--workers=1", "--drive", path(&drive)])
            .finish()
            .2
            .contains("move it away")
    );
    command(&["remove", TINY, "--yes"]).succeeds();

    fs::create_dir_all(root.path().join("models/test")).unwrap();
    std::os::unix::fs::symlink(linked.path(), root.path().join("models").join(TINY)).unwrap();
    command(&["setup", "--model", TINY]).succeeds();
    assert!(command(&["remove", TINY, "--yes"]).succeeds().0.contains(path(&linked)));
    assert!([drive.path(), linked.path()].map(snapshot) == before);
}

#[test]
fn remove_spares_a_running_model_and_another_on_the_same_drive() {
    let (hub, [root, drive]) = (Hub::start(Manners::default()), [(); 2].map(|()| tempfile::tempdir().unwrap()));
    let command = |args: &[&str]| hub.command(root.path(), args);
    command(&["setup", "--model", TINY, "--drive", path(&drive)]).succeeds();
    command(&["place", "--model", TINY]).succeeds();
    let before = snapshot(drive.path());
    // The hub has the same files under this name.
    command(&["setup", "--model=moonshotai/Kimi-K3", "--drive", path(&drive)]).succeeds();
    command(&["remove", "moonshotai/Kimi-K3", "--yes"]).succeeds();
    assert!(before.keys().all(|file| file.exists()));

    let server = TestServer::from(command(&["serve", "--port=0", "--model=tiny"]));
    assert!(command(&["remove", TINY, "--yes"]).fails().contains("in use by a running deltafin"));
    let port = format!("--port={}", server.address.port());
    assert!(command(&["chat", &port, "--model=tiny"]).succeeds().1.contains("chatting with test/tiny"));
    command(&["setup", "--check", "--model=tiny"]).succeeds();
    drop(server);
    command(&["remove", TINY, "--yes"]).succeeds();
}

#[test]
fn a_model_in_the_hugging_face_cache_opens_in_place_under_its_id() {
    let home = tempfile::Builder::new().prefix("hf home ").tempdir().unwrap();
    cache(home.path(), "some-one/Tiny--K3", "aaaa", "fixtures/k31-tiny");
    let current = cache(home.path(), "some-one/Tiny--K3", "bbbb", "fixtures/k3-tiny");
    cache(home.path(), "Qwen/Tiny-Qwen", "cccc", "mini/qwen-mini");
    let only_config = cache(home.path(), "other/tokenizer", "dddd", "mini/qwen-mini");
    fs::remove_file(only_config.join("model.safetensors")).unwrap();
    let before = snapshot(home.path());
    let command = |args: &[&str]| Deltafin::new(args).env("HF_HOME", home.path());

    for model in ["some-one/Tiny--K3", "SOME-ONE/tiny--k3", "tiny--"] {
        assert_eq!(command(&[&PROBE[..], &["--model", model]].concat()).json()["logits_digest"], probe_digest());
    }
    let root = tempfile::tempdir().unwrap();
    fs::create_dir_all(root.path().join("models/some-one/Tiny--K3/.deltafin")).unwrap();
    command(&[&PROBE[..], &["--model=some-one/Tiny--K3"]].concat()).root(root.path()).succeeds();
    let server = TestServer::from(command(&["serve", "--port=0", "--model=some-one"]));
    assert_eq!(server.get("/health").json("Health")["model"], "some-one/Tiny--K3");
    assert!(command(&["plan", "--model=Qwen/Tiny-Qwen"]).succeeds().0.contains("Qwen/Tiny-Qwen"));
    assert!(command(&["remove", "Qwen/Tiny-Qwen", "--yes"]).fails().contains("left alone"));

    let run = |model| command(&["run", "--prompt=Hi", "--model", model]).fails();
    assert!(run("tiny").contains("could be Qwen/Tiny-Qwen or some-one/Tiny--K3"));
    for wrong in ["granite", "some-one/Tiny", "other/tokenizer", ""] {
        assert!(run(wrong).contains("one of Qwen/Tiny-Qwen, some-one/Tiny--K3, k3-mini"), "{wrong}");
    }
    assert!(snapshot(home.path()) == before);

    let model = || listed(command(&["list", "--json"]), "some-one/Tiny--K3");
    assert_eq!((&model()["origin"], &model()["complete"]), (&json!("hugging-face-cache"), &json!(true)));
    let shard = &shards_in(&current)[1];
    fs::remove_file(shard).unwrap();
    assert!(text(&model()["state"]).contains(name(shard)));
}

#[test]
fn doctor_checks_whatever_is_installed() {
    let (hub, root) = (Hub::start(Manners::default()), tempfile::tempdir().unwrap());
    let command = |args: &[&str]| hub.command(root.path(), args);
    assert!(command(&["doctor"]).succeeds().0.contains("only k3-mini"));
    command(&["setup", "--model", TINY]).succeeds();
    let report = command(&["doctor"]).succeeds().0;
    assert!(report.contains("ok       model: test/tiny") && !report.contains("k3-mini"), "{report}");
    fs::remove_file(&shards_in(&root.path().join("models"))[1]).unwrap();
    assert_eq!(command(&["doctor"]).finish().0.code(), Some(1));

    let (_, notices) = command(&["plan", "--model", MINI]).succeeds();
    assert!(notices.contains("the hub is asked for its config.json"), "{notices}");
}
