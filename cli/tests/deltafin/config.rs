//! The config file.

use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::hub::{Hub, MINI, Manners};
use crate::support::model::{copy_of, tiny};
use crate::support::{Deltafin, TestServer, items};

fn written(text: impl AsRef<[u8]>) -> (TempDir, PathBuf) {
    let folder = tempfile::Builder::new().prefix("my settings ").tempdir().unwrap();
    let path = folder.path().join("config.toml");
    fs::write(&path, text).unwrap();
    (folder, path)
}

fn run(config: &str, flags: &[&str]) -> Deltafin {
    let (folder, path) = written(config);
    Deltafin::run(&[&["--json", "--prompt=def f(", "--config", path.to_str().unwrap()], flags].concat()).keeping(folder)
}

fn written_tokens(report: Value) -> usize {
    items(&report["ids"]).len()
}

#[test]
fn a_flag_beats_a_commands_table_which_beats_the_rest() {
    let config = "\u{feff}# Mine\r\nmax-new = 3\r\nisa = 'scalar'\r\nport = 1\r\n[benchmark]\r\nmax-new = 9\r\n";
    let report = run(config, &[]).json();
    assert_eq!((report["stats"]["isa"].clone(), written_tokens(report)), (json!("scalar"), 3));
    let own = format!("{config}[run]\nmax-new = 4\n");
    assert_eq!(written_tokens(run(&own, &[]).json()), 4);
    assert_eq!(written_tokens(run(&own, &["--max-new=5"]).json()), 5);

    // What only a chat takes is no fault in a raw run, and what a flag requires may come from the file.
    let config = "max-new = 2\nreasoning-effort = 'none'\ntemperature = 0.5";
    assert_eq!(run(config, &["--seed=7"]).json()["seed"], 7);
    assert_eq!(run(config, &["--chat"]).json()["reasoning_content"], Value::Null);
}

#[test]
fn it_is_found_in_the_platforms_place_and_its_paths_start_at_its_folder() {
    let (home, model) = (tempfile::tempdir().unwrap(), copy_of("fixtures/k3-tiny"));
    let folder = home.path().join(if cfg!(target_os = "macos") { "Library/Application Support" } else { ".config" });
    [folder.join("deltafin/near"), home.path().join("far away")]
        .iter()
        .for_each(|drive| fs::create_dir_all(drive).unwrap());
    let config = format!("model = {:?}\ndrive = ['near', '~/far away']\nmax-new = 1", model.path());
    fs::write(folder.join("deltafin/config.toml"), config).unwrap();
    let drives = |flags: &[&str]| {
        let command = Deltafin::run(&[&["--json", "--prompt=Hi"], flags].concat());
        let report = command.env("HOME", home.path()).env("XDG_CONFIG_HOME", "").env("DELTAFIN_CONFIG", "").json();
        Vec::from_iter(
            items(&report["stats"]["drives"]).iter().map(|drive| PathBuf::from(drive["path"].as_str().unwrap())),
        )
    };
    let (near, far) = (folder.join("deltafin/near"), home.path().join("far away"));
    assert_eq!(drives(&[])[..3], [model.path().into(), near.clone(), far.clone()]);
    let replaced = drives(&["--drive", far.to_str().unwrap()]);
    assert!(replaced.contains(&far) && !replaced.contains(&near));
    assert!(!drives(&["--model", &tiny()]).contains(&far), "the drives are the other model's");
}

#[test]
fn a_server_and_its_clients_share_the_key() {
    let (_folder, path) =
        written("sampling = true\ntemperature = 0.25\nhost = 'localhost'\n[serve]\napi-key = 'from the file'");
    let configured = |command: Deltafin| command.env("DELTAFIN_CONFIG", &path);
    let server = TestServer::from(configured(Deltafin::binary(env!("CARGO_BIN_EXE_deltafin-server"), &["--port=0"])));
    server.get("/status").error(401);
    let port = format!("--port={}", server.address.port());
    let status = || configured(Deltafin::new(&["status", "--json", &port]));
    assert_eq!(status().json()["model"]["sampling"]["temperature"], 0.25);
    assert!(status().env("DELTAFIN_API_KEY", "from the variable").fails().contains("needs its key"));
}

#[test]
fn settings_for_other_models_and_for_sampling_stop_no_command() {
    let (hub, (folder, path)) =
        (Hub::start(Manners::default()), written("drive = ['k3', 'more']\ntemperature = 0.7\n[run]\nmax-new = 1"));
    let command = |args: &[&str]| hub.command(folder.path(), args).env("DELTAFIN_CONFIG", &path);
    assert!(command(&["setup", "--model", MINI]).succeeds().1.contains("are for Kimi, so they are left out"));
    assert!(!folder.path().join("k3").exists());
    command(&["setup", "--full"]).succeeds();
    command(&["place"]).succeeds();
    command(&["run", "--prompt=Hi", "--model=test/mini"]).succeeds();
    fs::remove_dir_all(folder.path().join("more")).unwrap();
    assert!(command(&["run", "--prompt=Hi"]).finish().2.contains("more is not there; going on"));
    TestServer::from(command(&["serve", "--port=0", "--model=k3-mini"])).get("/health").json("Health");
    run("top-p = 0.9\nmax-new = 1", &[]).succeeds();
}

#[test]
fn setup_fetches_only_a_model_that_is_typed() {
    let (hub, (folder, path)) = (Hub::start(Manners::default()), written(format!("model = '{MINI}'")));
    let setup = |flags: &[&str]| {
        hub.command(folder.path(), &[&["--config", path.to_str().unwrap(), "setup", "--dry-run"], flags].concat())
    };
    assert!(setup(&[]).fails().contains("required"));
    assert!(setup(&["--full"]).succeeds().0.starts_with("moonshotai/Kimi-K3 "));
}

#[test]
fn what_is_wrong_with_it_is_named() {
    for (config, complaint) in [
        ("memroy = '8G'", "`memroy` is no flag; did you mean `memory`?"),
        ("expert_cache = '8G'", "did you mean `expert-cache`?"),
        ("[serve]\nprot = 80", "`serve.prot` is no flag; did you mean `port`?"),
        ("[run]\nport = 80", "`run.port` is no flag"),
        ("[server]\nport = 80", "`[server]` is no command"),
        ("memory = '8X'", "`memory` can't be \"8X\": expected a size"),
        ("port = 70000", "`port` can't be \"70000\""),
        ("memory = ['8G']", "`memory` must be a text or a number, not an array"),
        ("sampling = 'yes'", "`sampling` must be true or false"),
        ("yes = true", "`yes` is no setting"),
        ("\napi-key = secret words", "line 2, is not TOML"),
        ("threads = 1\nthreads = 2", "line 2, is not TOML: duplicate key"),
    ] {
        let (status, stdout, message) = run(config, &[]).finish();
        assert!(status.code() == Some(2) && stdout.is_empty(), "{config}");
        assert!(
            message.contains("config.toml") && message.contains(complaint) && !message.contains("secret"),
            "{message}"
        );
    }
    let (_folder, path) = written(b"\xff\xfem\0e\0");
    assert!(Deltafin::new(&["list", "--config", path.to_str().unwrap()]).fails().contains("must be saved as UTF-8"));
    assert!(Deltafin::new(&["list", "--config=none.toml"]).fails().contains("cannot read none.toml"));
    Deltafin::new(&["run", "--help"]).env("DELTAFIN_CONFIG", &path).succeeds();
}
