//! Installs of the earlier engine open where they are.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::json;
use tempfile::TempDir;

use crate::support::chats::source_file;
use crate::support::files::{experts_in, name, shards_in, snapshot, tensors};
use crate::support::hub::{Hub, Manners, SEEING};
use crate::support::images::seeing_model;
use crate::support::model::{PROBE, probe_digest};
use crate::support::{Deltafin, items, repo, text};

fn write(path: &Path, bytes: &[u8]) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

fn earlier_install() -> TempDir {
    cut_up("fixtures/k3-tiny")
}

/// As that engine cuts K3.
fn cut_up(model: &str) -> TempDir {
    let (root, source) = (TempDir::new().unwrap(), repo(model));
    let (mut inventory, mut experts) = (json!({}), BTreeMap::<String, Vec<u8>>::new());
    for shard in shards_in(&source) {
        let bytes = fs::read(&shard).unwrap();
        let hlen = u64::from_le_bytes(*bytes.first_chunk().unwrap());
        for (tensor, entry, range) in tensors(&bytes) {
            inventory[&tensor] = json!({"dtype": entry["dtype"], "shape": entry["shape"], "offsets": entry["data_offsets"], "shard": name(&shard), "hlen": hlen});
            match Vec::from_iter(tensor.split('.'))[..] {
                [_, _, _, layer, _, "experts", expert, ..] => {
                    experts.entry(format!("L{layer}-E{expert}.bin")).or_default().extend(&bytes[range])
                }
                ["vision_tower" | "mm_projector", ..] => {}
                _ => write(&root.path().join("k3-resident/tensors").join(tensor), &bytes[range]),
            }
        }
    }
    experts.iter().for_each(|(file, bytes)| write(&root.path().join("k3-experts").join(file), bytes));
    write(&root.path().join("k3-meta/tensor_inventory_offsets.json"), inventory.to_string().as_bytes());
    for file in ["config.json", "generation_config.json", "tokenizer_config.json", "tiktoken.model"] {
        write(&root.path().join("k3-meta").join(file), &fs::read(source.join(file)).unwrap());
    }
    snapshot(&repo("fixtures/dspark-tiny"))
        .iter()
        .for_each(|(file, bytes)| write(&root.path().join("k3-draft-dspark").join(name(file)), bytes));
    root
}

#[test]
fn the_root_and_the_forks_drives_open_read_only() {
    let (old, drives, data) = (earlier_install(), TempDir::new().unwrap(), TempDir::new().unwrap());
    let [b, hot, home] = ["b", "hot", "home"].map(|drive| drives.path().join(drive));
    for (file, target) in
        experts_in(&old.path().join("k3-experts")).iter().zip([&b, &home.join("k3-experts")].iter().cycle()).take(90)
    {
        write(&target.join(name(file)), &fs::read(file).unwrap());
        fs::remove_file(file).unwrap();
    }
    fs::create_dir(&hot).unwrap();
    write(&old.path().join("k3-experts/.L1-E1.bin.part"), b"unfinished");
    let before = [snapshot(old.path()), snapshot(drives.path())];

    let command = |args: &[&str]| {
        let command = Deltafin::new(args)
            .env("DELTAFIN_ROOT", old.path())
            .env("HOME", data.path())
            .env("XDG_DATA_HOME", data.path())
            .env("K3_MOE", "cpu");
        command
            .env("K3_EXPERT_DIR_B", &b)
            .env("K3_EXPERT_HOT_DIR", &hot)
            .env("K3_STORAGE_HOMES", format!("{}@7.1", home.display()))
    };
    let (stdout, stderr) = command(&PROBE).succeeds();
    let report: serde_json::Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!((&report["logits_digest"], items(&report["stats"]["drives"]).len()), (&probe_digest(), 4));
    assert_eq!(report["stats"]["drafters"][1]["name"], "dspark");
    assert!(stderr.contains("not used: K3_MOE\n") && stderr.contains("skipping 1 unfinished"), "{stderr}");
    command(&["run", "--prompt=abc", "--max-new=2", "--spine=int8"]).succeeds();
    assert_eq!(command(&["place"]).succeeds().0.matches("left as it is").count(), 3, "only the empty folder is filled");
    command(&["doctor", "--deep"]).succeeds();
    fs::remove_dir_all(&hot).unwrap();
    assert!([snapshot(old.path()), snapshot(drives.path())] == before);
}

#[test]
fn one_that_was_never_filled_fetches_its_missing_experts_into_our_own_root() {
    let (old, hub, root) = (earlier_install(), Hub::start(Manners::default()), TempDir::new().unwrap());
    experts_in(&old.path().join("k3-experts"))[..40].iter().for_each(|file| fs::remove_file(file).unwrap());
    let (before, probe) =
        (snapshot(old.path()), [&PROBE[..], &["--model", old.path().to_str().unwrap(), "--drafter=off"]].concat());
    let (stdout, stderr) = hub.command(root.path(), &probe).succeeds();
    assert!(stdout.contains(text(&probe_digest())) && stderr.contains("40 of 144 experts"), "{stderr}");
    assert_eq!(Deltafin::new(&probe).root(root.path()).json()["logits_digest"], probe_digest());
    assert!(snapshot(old.path()) == before);
}

#[test]
fn one_in_the_current_folder_is_found_with_its_drafters_and_setup_fetches_only_what_it_lacks() {
    let (old, hub, root) = (earlier_install(), Hub::start(Manners::default()), TempDir::new().unwrap());
    for (file, bytes) in snapshot(&repo("mini/qwen-mini")) {
        write(&old.path().join("k3-draft-qwen3-0.6b-base").join(name(&file)), &bytes);
    }
    let here = |args: &[&str]| hub.command(root.path(), args).within(old.path());
    let report = here(&PROBE).json();
    assert_eq!(report["logits_digest"], probe_digest());
    assert_eq!(report["stats"]["drafters"][2]["name"], "text:k3-draft-qwen3-0.6b-base");
    assert!(here(&["setup", "--full"]).succeeds().0.contains("with 144 of 144 experts"));
    assert!(hub.manners().requests.iter().all(|request| request.contains("preprocessor_config.json")));

    experts_in(&old.path().join("k3-experts"))[..9].iter().for_each(|file| fs::remove_file(file).unwrap());
    here(&["setup", "--full"]).succeeds();
    assert_eq!(hub.manners().requests.iter().filter(|head| head.contains("signature")).count(), 9);
    assert_eq!(Deltafin::new(&PROBE).root(root.path()).within(old.path()).json()["logits_digest"], probe_digest());
}

#[test]
fn setup_gives_it_the_tower_in_our_own_root_and_its_states_still_serve() {
    let (old, hub, root) = (cut_up("fixtures/vision-tiny"), Hub::start(Manners::default()), TempDir::new().unwrap());
    let (before, image) = (snapshot(old.path()), repo("fixtures/vision-images/plain.png"));
    let here = |args: &[&str]| {
        hub.command(root.path(), args).within(old.path()).env("K3_HF_PATH", format!("{SEEING}/resolve/main"))
    };
    let look = ["run", "--json", "--drafter=off", "--max-new=3", "--prompt=What?", "--image", image.to_str().unwrap()];
    let read = ["run", "--json", "--drafter=off", "--max-new=1", "--prompt", &source_file(9)];
    assert!(here(&look).fails().contains("run `deltafin setup --stream` in"));
    assert_eq!(here(&read).json()["stats"]["cached_tokens"], 0);

    assert!(here(&["setup", "--stream"]).succeeds().0.contains("lacks the vision tower"));
    let expected = Deltafin::new(&[&look[..], &["--model", &seeing_model()]].concat()).json();
    assert_eq!(here(&look).json()["logits_digest"], expected["logits_digest"]);
    assert_ne!(here(&read).json()["stats"]["cached_tokens"], 0);
    assert!(!here(&["setup", "--stream"]).succeeds().0.contains("tower") && snapshot(old.path()) == before);
}
