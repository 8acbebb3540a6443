//! Saved prefixes on disk, through `deltafin run`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::chats::{source_file, user};
use crate::support::model::{copy_of, set_config};
use crate::support::{CHAT, COMPLETIONS, Deltafin, TestServer, with};

/// The report and stderr.
fn run(root: &Path, prompt: &str, flags: &[&str]) -> (Value, String) {
    let (stdout, stderr) =
        Deltafin::run(&[&["--json", "--max-new=8", "--prompt", prompt], flags].concat()).root(root).succeeds();
    (serde_json::from_str(&stdout).unwrap(), stderr)
}

fn cached(report: &Value) -> u64 {
    report["stats"]["cached_tokens"].as_u64().unwrap()
}

fn files(root: &Path, kind: &str) -> Vec<PathBuf> {
    root.join("state").join(kind).read_dir().into_iter().flatten().map(|file| file.unwrap().path()).collect()
}

fn bytes(files: &[PathBuf]) -> u64 {
    files.iter().map(|file| file.metadata().unwrap().len()).sum()
}

#[test]
fn a_second_run_resumes_with_the_same_bits_and_the_same_drafts() {
    let (root, prompt, flags) = (TempDir::new().unwrap(), source_file(90), ["--drafter=dspark", "--draft-width=7"]);
    let [first, second] = [(); 2].map(|()| run(root.path(), &prompt, &flags).0);
    assert!(cached(&first) == 0 && cached(&second) > 600);
    assert_eq!(
        (&second["logits_digest"], &second["stats"]["accepted"]),
        (&first["logits_digest"], &first["stats"]["accepted"])
    );
    assert!(second["stats"]["drafted"].as_u64() > Some(0));

    let other_settings = run(root.path(), &prompt, &["--drafter=off", "--threads=1", "--isa=scalar"]).0;
    assert_eq!((cached(&other_settings), &other_settings["logits_digest"]), (cached(&second), &first["logits_digest"]));
    assert_eq!(cached(&run(root.path(), &prompt, &["--state-disk=0"]).0), 0);
    for path in [files(root.path(), "prefixes"), files(root.path(), "pages"), vec![root.path().join("state")]].concat()
    {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{}", path.display());
    }
}

#[test]
fn shared_history_is_stored_once_and_the_budget_holds() {
    let (root, file) = (TempDir::new().unwrap(), source_file(150));
    run(root.path(), &format!("{file}a"), &[]);
    let pages = files(root.path(), "pages");
    run(root.path(), &format!("{file}def b"), &[]);
    assert!(pages.len() >= 4 && files(root.path(), "pages").len() == pages.len());

    let budget = bytes(&pages) + bytes(&files(root.path(), "prefixes"));
    for name in ["one", "two", "three"] {
        let (prompt, flag) = (format!("# {name}\n{file}"), format!("--state-disk={budget}"));
        run(root.path(), &prompt, &[&flag]);
        assert!(bytes(&files(root.path(), "pages")) + bytes(&files(root.path(), "prefixes")) <= budget);
        assert!(cached(&run(root.path(), &prompt, &[&flag]).0) > 1000, "the newest is kept");
    }
}

#[test]
fn a_damaged_or_foreign_file_is_skipped_with_a_warning_and_replaced() {
    let (root, prompt) = (TempDir::new().unwrap(), source_file(40));
    let sound = run(root.path(), &prompt, &[]).0;
    let damages: [fn(&mut Vec<u8>); 5] = [
        |file| file[1000] ^= 1,
        |file| file.truncate(file.len() / 2),
        Vec::clear,
        |file| file[8] += 1,
        |file| file.push(0),
    ];
    for (kind, damage) in ["prefixes", "pages"].into_iter().cycle().zip(damages) {
        for path in files(root.path(), kind) {
            let mut content = fs::read(&path).unwrap();
            damage(&mut content);
            fs::write(path, content).unwrap();
        }
        let (report, stderr) = run(root.path(), &prompt, &[]);
        assert_eq!((cached(&report), &report["logits_digest"]), (0, &sound["logits_digest"]));
        assert!(stderr.contains("skipping the saved state") && stderr.contains(kind), "{stderr}");
        assert!(cached(&run(root.path(), &prompt, &[]).0) > 256);
    }
}

#[test]
fn a_changed_model_never_resumes_from_the_old_one() {
    let (root, model, prompt) = (TempDir::new().unwrap(), copy_of("fixtures/k3-tiny"), source_file(9));
    let resumed = || cached(&run(root.path(), &prompt, &["--model", model.path().to_str().unwrap()]).0) > 0;
    assert_eq!([resumed(), resumed()], [false, true]);
    set_config(model.path(), "/text_config/rms_norm_eps", json!(1e-4));
    assert_eq!([resumed(), resumed()], [false, true]);

    let shards = model.path().read_dir().unwrap().map(|file| file.unwrap().path());
    let shard = shards.filter(|path| path.extension().is_some_and(|end| end == "safetensors")).min().unwrap();
    let mut content = fs::read(&shard).unwrap();
    let middle = content.len() * 3 / 4;
    content[middle] ^= 1;
    fs::write(shard, content).unwrap();
    assert!(!resumed());
}

#[test]
fn processes_share_a_root_and_a_folder_that_cannot_be_written_only_warns() {
    let (root, file) = (TempDir::new().unwrap(), source_file(40));
    let digest = |root: &Path, name: usize| {
        run(root, &format!("{file}x{}", name % 2), &["--state-disk=6M"]).0["logits_digest"].take()
    };
    let expected = [0, 1].map(|name| digest(TempDir::new().unwrap().path(), name));
    std::thread::scope(|scope| {
        for first in 0..3 {
            let (root, expected) = (root.path(), &expected);
            scope.spawn(move || (first..first + 3).for_each(|name| assert_eq!(digest(root, name), expected[name % 2])));
        }
    });

    fs::remove_dir_all(root.path().join("state")).unwrap();
    fs::write(root.path().join("state"), "in the way").unwrap();
    let (report, stderr) = run(root.path(), &format!("{file}x0"), &[]);
    assert_eq!((&report["logits_digest"], stderr.matches("can't save state in").count()), (&expected[0], 1));
}

#[test]
fn one_word_chats_do_not_evict_a_long_prompt_from_either_tier() {
    let long = json!({"prompt": source_file(300), "max_tokens": 1});
    for tiers in [["--state-memory=20M", "--state-disk=0"], ["--state-memory=0", "--state-disk=20M"]] {
        let root = TempDir::new().unwrap();
        let server =
            TestServer::at(root.path(), &[&tiers[..], &["--response-memo-entries=0", "--drafter=off"]].concat());
        let reused = |path, request: &Value| {
            server.whole(path, request)["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
        };
        let chat = |number: usize| reused(CHAT, &with(&user(&format!("Word{number}")), json!({"max_tokens": 2})));
        assert_eq!(reused(COMPLETIONS, &long), 0);
        let first = Vec::from_iter((0..60).map(chat));
        assert!(reused(COMPLETIONS, &long) > 2000, "{tiers:?}");
        assert!(chat(59) > first[59] && chat(11) <= first[59], "they did need the room");
    }
}
