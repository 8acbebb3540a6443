//! The soak's faults that each need a server of their own: a hub that fails, weights that change, and a small disk.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::{Value, json};

use crate::changed_weights::{retrain, undo};
use crate::support::chats::gist;
use crate::support::files::experts_in;
use crate::support::hub::{Hub, Manners, TINY};
use crate::support::model::{copy_of, tiny};
use crate::support::{COMPLETIONS, Deltafin, TestServer, text};

const CLIENTS: u64 = 3;
const SERVE: [&str; 5] = ["serve", "--port=0", "--expert-cache=0", "--response-memo-entries=0", "--threads=1"];

/// Each begins the longer ones, as a growing conversation does.
fn request(tokens: usize) -> Value {
    json!({"prompt": Vec::from_iter((0..tokens).map(|at| 33 + at * at % 90)), "max_tokens": 6, "logprobs": 1})
}

/// Repeats `disturb` while clients ask, and holds every answer to its cold run. Gives the errors' messages.
fn endure(server: &TestServer, step: usize, mut disturb: impl FnMut()) -> Vec<String> {
    let end = Instant::now() + Duration::from_secs(crate::soak::seconds() / 5);
    let (answers, errors) = (Mutex::new(Vec::new()), Mutex::new(Vec::new()));
    let client = |seed| {
        let mut random = Rng::with_seed(seed);
        while Instant::now() < end {
            let tokens = step * random.usize(1..=8);
            let reply: Value = serde_json::from_str(&server.post(COMPLETIONS, &request(tokens)).text()).unwrap();
            match reply.get("error") {
                Some(error) => errors.lock().unwrap().push(text(&error["message"]).to_owned()),
                None => answers.lock().unwrap().push((tokens, gist(&reply))),
            }
        }
    };
    scope(|threads| {
        let clients = Vec::from_iter((0..CLIENTS).map(|seed| threads.spawn(move || client(seed))));
        while !clients.iter().all(|client| client.is_finished()) {
            disturb();
        }
    });
    let mut answers = answers.into_inner().unwrap();
    answers.push((step, gist(&server.whole(COMPLETIONS, &request(step)))));

    let cold = TestServer::start(&["--model", &tiny(), "--state-memory=0", "--state-disk=0", "--drafter=off"]);
    let mut expected = BTreeMap::new();
    for (tokens, answer) in answers {
        assert_eq!(answer, *expected.entry(tokens).or_insert_with(|| gist(&cold.whole(COMPLETIONS, &request(tokens)))));
    }
    errors.into_inner().unwrap()
}

#[test]
#[ignore = "takes two minutes"]
fn a_hub_that_comes_and_goes_fails_no_request() {
    let (hub, root) = (Hub::start(Manners::default()), tempfile::tempdir().unwrap());
    hub.command(root.path(), &["setup", "--stream", "--model", TINY]).succeeds();
    let server = TestServer::from(hub.command(root.path(), &[&SERVE[..], &["--model", TINY]].concat()));
    let errors = endure(&server, 10, || {
        hub.manners().is_down = true;
        experts_in(&root.path().join("models").join(TINY)).iter().for_each(|file| std::fs::remove_file(file).unwrap());
        sleep(Duration::from_secs(2));
        hub.manners().is_down = false;
        sleep(Duration::from_secs(3));
    });
    assert_eq!(errors, [""; 0]);
}

#[test]
#[ignore = "takes two minutes"]
fn weights_that_change_and_return_give_errors_and_no_other_answer() {
    let model = copy_of("fixtures/k3-tiny");
    let server = TestServer::from(Deltafin::new(&[&SERVE[..], &["--model", model.path().to_str().unwrap()]].concat()));
    let errors = endure(&server, 10, || {
        for change in [retrain, undo] {
            change(model.path());
            sleep(Duration::from_secs(2));
        }
    });
    assert!(errors.iter().any(|error| error.contains("has changed since")));
    assert_eq!(errors.iter().find(|error| !error.contains(".safetensors")), None);
}

#[test]
#[ignore = "takes two minutes, and needs Linux's user namespaces"]
fn saved_state_never_fills_a_small_disk() {
    const BYTES: u64 = 2 << 20;
    let script = format!("mount -t tmpfs -o size={BYTES} none \"$DELTAFIN_ROOT\" && exec \"$0\" \"$@\"");
    let (root, model) = (tempfile::tempdir().unwrap(), tiny());
    let own = ["--map-root-user", "--mount", "sh", "-c", &script, env!("CARGO_BIN_EXE_deltafin")];
    let args = [&own[..], &SERVE, &["--model", &model, "--state-memory=0"]].concat();
    let server = TestServer::from(Deltafin::binary("unshare", &args).env("DELTAFIN_ROOT", root.path()));
    let disk = format!("/proc/{}/root{}", server.process.child.id(), root.path().display());
    let mut least = BYTES;
    let errors = endure(&server, 550, || {
        least = least.min(deltafin_storage::free_space(disk.as_ref()).unwrap().1);
        sleep(Duration::from_millis(20));
    });
    assert_eq!(errors, [""; 0]);
    // A tenth stays free, less what files lose to whole blocks.
    assert!((BYTES / 20..BYTES / 2).contains(&least), "{least}");
    assert!(server.log(0).iter().all(|line| !line.contains("No space left")));
}
