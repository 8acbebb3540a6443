//! Faults that pass cost no request.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::chats::{gist, streamed_gist};
use crate::support::files::replace_with_a_pipe;
use crate::support::model::{copy_of, tiny};
use crate::support::{COMPLETIONS, Deltafin, Http, TestServer, items, wait_until, with};

const READS_ALL: [&str; 4] = ["--expert-cache=0", "--response-memo-entries=0", "--state-disk=0", "--state-memory=0"];

fn request() -> Value {
    json!({"prompt": "abc", "max_tokens": 300, "logprobs": 0})
}

fn expected() -> Value {
    gist(&TestServer::start(&["--model", &tiny()]).whole(COMPLETIONS, &request()))
}

/// The reply, with something done after its first token.
fn reply_despite<T>(server: &Http, fault: impl FnOnce() -> T) -> Value {
    let mut stream = server.post(COMPLETIONS, &with(&request(), json!({"stream": true})));
    let first = stream.chunk();
    let _fault = fault();
    streamed_gist(&[vec![first], stream.chunks("CompletionChunk")].concat())
}

/// Two copies of k3-tiny, and the flags that use both.
fn twins() -> ([TempDir; 2], Vec<String>) {
    let copies = [(); 2].map(|()| copy_of("fixtures/k3-tiny"));
    let folders =
        ["model", "drive"].into_iter().zip(&copies).map(|(flag, copy)| format!("--{flag}={}", copy.path().display()));
    let flags = folders.chain(READS_ALL.map(String::from)).collect();
    (copies, flags)
}

fn borrowed(flags: &[String]) -> Vec<&str> {
    flags.iter().map(String::as_str).collect()
}

#[test]
fn time_in_which_the_process_was_stopped_is_no_stall() {
    let (_copies, flags) = twins();
    let server = TestServer::start(&borrowed(&flags));
    let pauses = || {
        for _ in 0..4 {
            server.process.signal(Signal::STOP);
            sleep(Duration::from_millis(2600));
            server.process.signal(Signal::CONT);
            sleep(Duration::from_millis(30));
        }
    };
    let _busy = server.occupy();
    assert_eq!(reply_despite(&server, pauses), expected());
    assert!(!server.log(1).concat().contains("stalled"));
}

#[test]
fn two_drives_may_leave_in_turn_and_are_both_used_again() {
    let (copies, flags) = twins();
    let server = TestServer::start(&borrowed(&flags));
    let expected = expected();
    for copy in [0, 1, 0].map(|drive| copies[drive].path()) {
        let away = copy.with_extension("away");
        assert_eq!(reply_despite(&server, || fs::rename(copy, &away).unwrap()), expected);
        fs::rename(away, copy).unwrap();
    }
    let bytes = || {
        Vec::from_iter(
            items(&server.get("/status").json("Status")["drives"]).iter().map(|drive| drive["bytes_read"].as_u64()),
        )
    };
    let before = bytes();
    wait_until("both are read again", || {
        server.whole(COMPLETIONS, &request());
        bytes().iter().zip(&before).all(|(now, before)| now > before)
    });
}

#[test]
fn idle_connections_take_neither_the_readers_files_nor_the_health_check() {
    let model = tiny();
    let args = [&["serve", "--port=0", "--model", &model], &READS_ALL[..]].concat();
    for (limit, is_raised) in [("-n 256", false), ("-S -n 256", true)] {
        let server = TestServer::from(Deltafin::limited(limit, &args));
        let flood = || {
            let idle = Vec::from_iter((0..600).map(|_| TcpStream::connect(server.address).unwrap()));
            server.get("/health").json("Health");
            idle
        };
        assert_eq!(reply_despite(&server, flood), expected());
        assert_eq!([server.start_up.clone(), server.log(1).concat()].concat().contains("open files"), !is_raised);
    }
}

#[test]
fn while_the_model_loads_health_says_so_and_other_requests_wait() {
    let model = copy_of("fixtures/k3-tiny");
    let gate = model.path().join("generation_config.json");
    let config = fs::read(&gate).unwrap();
    replace_with_a_pipe(&gate);
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let port = address.port().to_string();
    let _server = Deltafin::new(&["serve", "--port", &port, "--model", model.path().to_str().unwrap()]).spawn();
    let http = Http::new(address);
    wait_until("it listens", || TcpStream::connect(address).is_ok());
    assert_eq!(http.get("/health").error(503)["code"], "loading");
    std::thread::scope(|threads| {
        let early = threads.spawn(|| gist(&http.whole(COMPLETIONS, &request())));
        sleep(Duration::from_millis(300));
        fs::write(&gate, config).unwrap();
        assert_eq!(early.join().unwrap(), expected());
    });
    http.get("/health").json("Health");
}

#[test]
fn a_drives_warning_holds_nothing_up_when_stderr_is_not_read() {
    let (copies, flags) = twins();
    let mut process = Deltafin::new(&[&["serve", "--port=0"], &borrowed(&flags)[..]].concat()).spawn();
    let mut stderr = BufReader::new(process.child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let address: SocketAddr = stderr.find_map(|line| line.strip_prefix("listening on http://")?.parse().ok()).unwrap();
    let http = Http::new(address);
    // Their lines are more than a pipe holds.
    (0..1500).for_each(|_| assert_eq!(http.get("/nothing").status, 404));
    assert_eq!(reply_despite(&http, || fs::remove_dir_all(copies[1].path()).unwrap()), expected());
    http.get("/status").json("Status");
    process.signal(Signal::TERM);
    assert_eq!(process.exit_code(), Some(0));
}

#[test]
#[cfg(target_os = "linux")]
fn a_request_that_runs_out_of_memory_fails_alone() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};

    let server = TestServer::start(&["--drafter=off", "--state-disk=0"]);
    let long = json!({"prompt": Vec::from_iter((0..12_000).map(|at| at * at % 4000)), "max_tokens": 1});
    let before = gist(&server.whole(COMPLETIONS, &with(&request(), json!({"max_tokens": 5}))));
    let limit = |current| {
        prlimit(Some(Pid::from_child(&server.process.child)), Resource::Data, Rlimit { current, maximum: None })
            .unwrap()
    };
    limit(Some(server.process.memory("VmData:") + (8 << 20)));
    let error = server.post(COMPLETIONS, &long).error(500);
    assert!(crate::support::text(&error["message"]).contains("memory"), "{error}");
    limit(None);
    let after = gist(&server.whole(COMPLETIONS, &with(&request(), json!({"max_tokens": 9}))));
    assert!(crate::support::text(&after["text"]).starts_with(crate::support::text(&before["text"])));
}
