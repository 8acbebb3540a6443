//! `setup --stream`, and fetching experts as they are needed.

use serde_json::json;
use tempfile::TempDir;

use crate::support::files::{edit, experts_in, shards_in};
use crate::support::hub::{Hub, Manners, TINY};
use crate::support::model::{PROBE, probe_digest, tiny};
use crate::support::{COMPLETIONS, Deltafin, TestServer, text};

fn install(manners: Manners) -> (Hub, TempDir) {
    let (hub, root) = (Hub::start(manners), TempDir::new().unwrap());
    hub.command(root.path(), &["setup", "--stream", "--model", TINY]).succeeds();
    (hub, root)
}

#[test]
fn an_expert_is_fetched_once_when_it_is_first_routed_to() {
    for ignores_ranges in [false, true] {
        let (hub, root) = install(Manners { ignores_ranges, ..Manners::default() });
        let (folder, probe) = (
            root.path().join("models").join(TINY),
            [&PROBE[..], &["--model", TINY, "--expert-cache=0", "--drafter=off"]].concat(),
        );
        assert!(experts_in(&folder).is_empty() && (ignores_ranges || hub.manners().sent < 1_200_000));

        hub.manners().requests.clear();
        let (stdout, stderr) = hub.command(root.path(), &probe).succeeds();
        assert!(
            stdout.contains(text(&probe_digest())) && stderr.contains("144 of 144 experts are on no drive"),
            "{stderr}"
        );
        let fetches = hub.manners().requests.iter().filter(|head| head.contains("signature")).count();
        assert_eq!(fetches, experts_in(&folder).len());
        assert!(hub.manners().requests.len() <= fetches + 6 * 8, "signed URLs are kept");
        assert_eq!(Deltafin::new(&probe).root(root.path()).json()["logits_digest"], probe_digest(), "offline");

        let damaged = &experts_in(&folder)[0];
        edit(damaged, |bytes| bytes[0] ^= 1);
        let (stdout, stderr) = hub.command(root.path(), &probe).succeeds();
        assert!(stdout.contains(text(&probe_digest())) && stderr.contains(damaged.to_str().unwrap()), "{stderr}");
        Deltafin::new(&["setup", "--check", "--model", TINY]).root(root.path()).succeeds();

        hub.command(root.path(), &["setup", "--full", "--model", TINY]).succeeds();
        assert!(experts_in(&folder).is_empty() && shards_in(&folder).len() == 8);
        assert_eq!(Deltafin::new(&probe).root(root.path()).json()["logits_digest"], probe_digest());
    }
}

#[test]
fn filling_it_onto_a_new_drive_sends_no_running_server_back_to_the_hub() {
    let ((hub, root), drive) = (install(Manners::default()), TempDir::new().unwrap());
    let serve = ["serve", "--port=0", "--model", TINY, "--expert-cache=0", "--response-memo-entries=0"];
    let server =
        TestServer::from(hub.command(root.path(), &[&serve[..], &["--state-memory=0", "--state-disk=0"]].concat()));
    let ask = || server.whole(COMPLETIONS, &json!({"prompt": "abc", "max_tokens": 3}))["choices"].take();
    let expected = ask();
    let fill = ["setup", "--full", "--model", TINY, "--drive", drive.path().to_str().unwrap()];
    assert!(hub.command(root.path(), &fill).succeeds().1.contains("restart it"));
    hub.manners().requests.clear();
    assert!(ask() == expected && hub.manners().requests.is_empty());
}

#[test]
fn offline_a_missing_expert_fails_its_request_and_the_server_lives_on() {
    let (hub, root) = install(Manners::default());
    let server = TestServer::from(hub.command(root.path(), &["serve", "--port=0", "--model", TINY]));
    let request = json!({"prompt": "abc", "max_tokens": 3});
    hub.manners().is_down = true;
    let error = server.post(COMPLETIONS, &request).error(500);
    assert!(text(&error["message"]).contains(".bin, which no drive has"), "{error}");
    hub.manners().is_down = false;
    assert_eq!(
        server.whole(COMPLETIONS, &request)["choices"],
        TestServer::start(&["--model", &tiny()]).whole(COMPLETIONS, &request)["choices"]
    );
}

#[test]
fn warming_fetches_what_a_trace_used_the_most_used_first() {
    let (hub, root) = install(Manners::default());
    let (folder, trace) = (root.path().join("models").join(TINY), root.path().join("a trace"));
    let (short, trace_flag) = (
        ["run", "--prompt=ab", "--max-new=2", "--drafter=off", "--expert-cache=0"],
        format!("--router-trace={}", trace.display()),
    );
    let expected = Deltafin::new(&[&short[..], &["--model", &tiny(), &trace_flag]].concat()).succeeds().0;
    let hottest = r#"{"layer": 3, "ids": [7, 7, 7, 7]}"#;
    edit(&trace, |lines| {
        *lines = format!("\u{feff}{}\n{hottest}", String::from_utf8_lossy(lines)).replace('\n', "\r\n").into()
    });

    let warm = |flags: &[&str]| {
        hub.command(root.path(), &[&["warm-expert-cache", "--model", TINY, &trace_flag], flags].concat())
    };
    warm(&["--dry-run"]).succeeds();
    assert!(experts_in(&folder).is_empty());
    warm(&["--budget=10K"]).succeeds();
    assert_eq!(experts_in(&folder), [folder.join("L3-E7.bin")]);
    warm(&[]).succeeds();
    assert!(experts_in(&folder).len() < 110);
    assert_eq!(Deltafin::new(&[&short[..], &["--model", TINY]].concat()).root(root.path()).succeeds().0, expected);

    edit(&trace, |lines| lines.extend(b"\n{\"layer\": 0, \"ids\": [1]}"));
    assert!(warm(&[]).fails().contains("line 15 names an expert that layer 0"));
}

#[test]
#[ignore = "needs DELTAFIN_GRANITE, and the hub"]
fn granite_streams_from_the_real_hub() {
    let (root, model) = (TempDir::new().unwrap(), "ibm-granite/granite-3.1-1b-a400m-instruct");
    let endpoint = std::env::var("HF_ENDPOINT").unwrap_or_default();
    let online = |args: &[&str]| {
        Deltafin::new(&[args, &["--model", model]].concat())
            .root(root.path())
            .env("HF_ENDPOINT", &endpoint)
            .env("NO_PROXY", "")
    };
    online(&["setup", "--stream"]).succeeds();
    let run = ["run", "--json", "--prompt-ids=1318", "--max-new=1"];
    let whole =
        Deltafin::new(&[&run[..], &["--model", &crate::support::model::from_environment("DELTAFIN_GRANITE")]].concat())
            .json();
    assert_eq!(online(&run).json()["logits_digest"], whole["logits_digest"]);
}
