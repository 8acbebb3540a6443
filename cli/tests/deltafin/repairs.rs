//! Installs whose drives, records or mode change.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;
use tempfile::TempDir;

use crate::support::chats::gist;
use crate::support::files::{edit, name, snapshot};
use crate::support::hub::{Hub, Manners, TINY};
use crate::support::model::{PROBE, probe_digest, tiny};
use crate::support::{COMPLETIONS, Deltafin, TestServer};

struct Install {
    hub: Hub,
    root: TempDir,
}

impl Install {
    fn new(flags: &[&str]) -> Self {
        let install = Self { hub: Hub::start(Manners::default()), root: TempDir::new().unwrap() };
        install.command(&[&["setup"], flags].concat()).succeeds();
        install
    }

    fn command(&self, args: &[&str]) -> Deltafin {
        self.hub.command(self.root.path(), &[args, &["--model", TINY]].concat())
    }

    fn folder(&self) -> PathBuf {
        self.root.path().join("models").join(TINY)
    }

    fn assert_runs(&self) {
        assert_eq!(self.command(&PROBE).json()["logits_digest"], probe_digest());
    }
}

#[test]
fn an_empty_mount_point_is_named_and_never_filled() {
    let drives = TempDir::new().unwrap();
    let [drive, away] = ["a drive", "away"].map(|name| drives.path().join(name));
    let flags = ["setup", "--full", "--drive", drive.to_str().unwrap()];
    let install = Install::new(&flags[1..]);
    fs::rename(&drive, &away).unwrap();
    fs::create_dir(&drive).unwrap();
    for args in [&PROBE[..], &flags, &flags[..2], &["setup", "--check"], &["doctor"]] {
        let (status, _, stderr) = install.command(args).finish();
        let error = stderr.lines().last().unwrap();
        assert!(!status.success() && error.contains("a drive") && error.contains("mount"), "{stderr}");
    }
    assert!(snapshot(&drive).is_empty());
    fs::rename(&away, &drive).unwrap();
    install.assert_runs();
}

#[test]
fn damaged_checksums_are_mended_and_sound_weights_are_not_fetched_again() {
    fn wrong_digit(bytes: &mut [u8], after: &str) {
        let at = bytes.windows(after.len()).position(|text| text == after.as_bytes()).unwrap() + after.len();
        bytes[at] = if bytes[at] == b'0' { b'1' } else { b'0' };
    }
    let damages: [fn(&mut Vec<u8>); 5] = [
        |bytes| wrong_digit(bytes, "o_proj.weight "),
        |bytes| wrong_digit(bytes, "L2-E11.bin "),
        |bytes| wrong_digit(bytes, "for config "),
        |bytes| bytes[..30].fill(0xff),
        Vec::clear,
    ];
    for mode in ["--full", "--stream"] {
        let install = Install::new(&[mode]);
        install.assert_runs();
        for damage in damages {
            edit(install.folder().join(".deltafin/checksums"), damage);
            let (status, _, stderr) = install.command(&PROBE).finish();
            assert!(!status.success() && stderr.contains("`deltafin setup` mends"), "{mode}: {stderr}");
            install.hub.manners().sent = 0;
            install.command(&["setup", mode]).succeeds();
            assert!(install.hub.manners().sent < 400_000);
            install.assert_runs();
            install.command(&["setup", "--check"]).succeeds();
        }
    }
}

#[test]
fn a_streaming_server_reads_the_shards_that_a_full_setup_brings() {
    let install = Install::new(&["--stream"]);
    let server = TestServer::from(install.command(&["serve", "--port=0", "--expert-cache=0"]));
    let request = |prompt: &str| json!({"prompt": prompt, "max_tokens": 9, "logprobs": 1});
    server.whole(COMPLETIONS, &request("a"));
    install.command(&["setup", "--full"]).succeeds();
    install.hub.manners().requests.clear();
    let all = request("Sphinx of black quartz, judge my vow");
    assert_eq!(
        gist(&server.whole(COMPLETIONS, &all)),
        gist(&TestServer::start(&["--model", &tiny()]).whole(COMPLETIONS, &all))
    );
    assert!(install.hub.manners().requests.is_empty());
}

#[test]
fn a_streaming_k3_comes_with_dspark() {
    let root = TempDir::new().unwrap();
    Hub::start(Manners::default()).command(root.path(), &["setup", "--stream"]).succeeds();
    assert!(root.path().join("models/Inferact/Kimi-K3-DSpark/model.safetensors").exists());
}

#[test]
fn what_killed_writers_left_is_removed_and_a_live_writers_file_is_not() {
    let install = Install::new(&["--stream"]);
    let leave = |folder: &Path| fs::write(folder.join(".unfinished-dead"), "half").unwrap();
    ["", "tensors", ".deltafin", ".deltafin/headers"].iter().for_each(|folder| leave(&install.folder().join(folder)));
    let live = fs::File::create(install.folder().join(".unfinished-live")).unwrap();
    live.lock().unwrap();
    install.assert_runs();
    let left = snapshot(install.root.path()).into_keys().filter(|path| name(path).starts_with(".unfinished-"));
    assert_eq!(Vec::from_iter(left), [install.folder().join(".unfinished-live")]);
}
