//! `chat`, `status`, and `run` on stdin.

use std::io::Read;
use std::net::TcpListener;
use std::path::Path;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::chats::source_file;
use crate::support::files::snapshot;
use crate::support::images::seeing_model;
use crate::support::{CHAT, Deltafin, TestServer, items, repo, text, wait_until};

fn port_of(server: &TestServer) -> String {
    format!("--port={}", server.address.port())
}

/// A port of ours that nothing listens on.
fn no_server() -> String {
    format!("--port={}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port())
}

/// The saved conversations' messages, the oldest first.
fn conversations(root: &Path) -> Vec<Value> {
    let files = snapshot(&root.join("chats")).into_iter().filter(|(path, _)| path.extension().is_some());
    files.map(|(_, bytes)| serde_json::from_slice::<Value>(&bytes).unwrap()["messages"].take()).collect()
}

#[test]
fn run_reads_stdin() {
    let ids = |flags: &[&str], stdin| {
        Deltafin::run(&[&["--json", "--max-new=0"], flags].concat()).stdin(stdin).json()["prompt_ids"].take()
    };
    let expected = ids(&["--prompt=a\nb\n"], "unread");
    assert_eq!(ids(&[], "a\nb\n"), expected);
    assert_eq!(ids(&["--prompt-file", "-"], "\u{feff}a\r\nb\r\n"), expected);
    assert_eq!(ids(&["--chat"], "Hi"), ids(&["--chat", "--prompt=Hi"], ""));
    assert!(Deltafin::run(&["--prompt=a", "--max-new=0"]).stdin("b").succeeds().1.contains("stdin is not read"));
    assert_eq!(Deltafin::run(&["--chat"]).finish().0.code(), Some(2));
}

#[test]
fn a_chat_is_the_same_through_a_server_and_alone_and_can_be_resumed() {
    let server = TestServer::start(&[]);
    let script = "Hello!\r\n\n/nonsense\n\"\"\"\nWho are\nyou?\n\"\"\"\n/retry\n/new\nThanks.\n/exit\nnever read\n";
    let [remote, local] = [port_of(&server), no_server()].map(|port| {
        let root = tempfile::tempdir().unwrap();
        let chat =
            |flags: &[&str]| Deltafin::new(&[&["chat", &port, "--max-new=80"], flags].concat()).root(root.path());
        let (answers, asides) = chat(&[]).stdin(script).succeeds();
        assert!(
            answers.starts_with("Hello! I'm k3-mini.") && asides.contains("there is no command /nonsense"),
            "{asides}"
        );
        assert_eq!(asides.contains("chatting with k3-mini at"), port == port_of(&server));
        assert!(chat(&["--resume"]).stdin("Hello!\n").succeeds().1.contains("> Thanks.\n"));
        (answers, conversations(root.path()))
    });
    assert_eq!(remote, local);

    let [first, second] = &remote.1[..] else { panic!("{:?}", remote.1) };
    assert_eq!((items(first).len(), text(&first[2]["content"]), items(second).len()), (4, "Who are\nyou?", 4));
    let reply = server.whole(CHAT, &json!({"messages": items(first)[..3], "max_tokens": 80}));
    assert_eq!(reply["choices"][0]["message"]["content"], first[3]["content"]);
    let status = server.get("/status").json("Status");
    assert!(items(&status["requests"]).iter().rev().nth(1).unwrap()["cached_tokens"].as_u64() > Some(60));
}

#[test]
fn a_chat_that_names_another_model_loads_it_and_can_show_it_an_image() {
    let (server, root) = (TestServer::start(&[]), tempfile::tempdir().unwrap());
    let image = repo("fixtures/vision-images/plain.png").display().to_string();
    let flags = ["--model", &seeing_model(), "--reasoning-effort=none", "--max-new=5"];
    let chat = Deltafin::new(&[&["chat", &port_of(&server)], &flags[..]].concat()).root(root.path());
    chat.stdin(&format!("/image '{image}'\nWhat?\n")).succeeds();
    let expected = Deltafin::run(&[&["--json", "--prompt=What?", "--image", &image], &flags[..]].concat()).json();
    assert_eq!(conversations(root.path())[0][1]["content"], expected["text"]);
    assert_eq!(server.get("/status").json("Status")["requests"], json!([]));
}

#[test]
fn ctrl_c_stops_the_servers_work_which_status_shows_and_the_question_is_kept() {
    let (server, root) =
        (TestServer::start(&["--isa=scalar", "--threads=1", "--prefill-chunk=64"]), tempfile::tempdir().unwrap());
    let (port, question) = (port_of(&server), source_file(2000));
    let chat = |flags: &[&str]| Deltafin::new(&[&["chat", &port], flags].concat()).root(root.path());
    let mut running = chat(&[]).stdin(&format!("\"\"\"{question}\"\"\"\n")).spawn();
    server.wait_for_layer(1);
    let report = Deltafin::new(&["status", &port]).succeeds().0;
    assert!(
        report.contains("model    k3-mini on") && report.contains("1 running") && report.contains("; reading, "),
        "{report}"
    );

    running.signal(Signal::INT);
    assert_eq!(running.exit_code(), Some(0));
    server.wait_for_load(false, 0);
    wait_until("it is among those that ended", || {
        Deltafin::new(&["status", &port]).succeeds().0.contains("\nended    ")
    });
    assert!(chat(&["--resume"]).succeeds().1.contains("That has no answer yet"));
    assert!(Deltafin::new(&["status", &no_server()]).fails().contains("no server is running"));
}

#[test]
fn a_full_context_says_how_to_go_on() {
    let server = TestServer::start(&["--context=150"]);
    for flags in [vec![port_of(&server)], vec![no_server(), "--context=150".into()]] {
        let chat = Deltafin::new(&[vec!["chat"], flags.iter().map(String::as_str).collect()].concat());
        let (answers, asides) = chat.stdin(&format!("{}\nHello!\n", "word ".repeat(200))).succeeds();
        assert!(asides.contains("start anew with /new") && answers.starts_with("Hello!"), "{asides}");
    }
}

#[test]
fn a_resumed_chat_keeps_its_effort_and_a_retry_loses_no_answer() {
    let (server, root) = (TestServer::start(&[]), tempfile::tempdir().unwrap());
    let chat = |flags: &[&str], script: &str| {
        Deltafin::new(&[&["chat", &port_of(&server)], flags].concat()).root(root.path()).stdin(script).succeeds().1
    };
    chat(&["--reasoning-effort=none"], "Hello!\n");
    assert!(!chat(&["--resume"], "Who are you?\n").contains("read again"));
    let before = conversations(root.path());
    assert_eq!(before[0][3]["reasoning_content"], "");

    let asides = chat(&["--resume", "--reasoning-effort=max", "--max-new=2"], "/retry\n");
    assert!(asides.contains("read again") && asides.contains("the earlier answer stands"), "{asides}");
    assert_eq!(conversations(root.path()), before);
    let (path, file) = snapshot(&root.path().join("chats")).pop_first().unwrap();
    let mut file: Value = serde_json::from_slice(&file).unwrap();
    file["messages"][3]["content"] = "Another answer.".into();
    std::fs::write(&path, file.to_string()).unwrap();
    chat(&["--resume"], "/retry\n");
    let after: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    assert!(after["replaced"] == json!([file["messages"][3]]) && after["messages"][3]["reasoning_content"] != "");
}

#[test]
fn a_reply_that_is_under_way_is_saved_when_the_chat_is_ended() {
    let root = tempfile::tempdir().unwrap();
    let chat = Deltafin::new(&["chat", &no_server(), "--isa=scalar", "--threads=1", "--drafter=off"]).root(root.path());
    let mut running = chat.stdin("Write a Python function to reverse a string.\nNever read.\n").spawn();
    running.child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    running.signal(Signal::TERM);
    assert_eq!(running.exit_code(), Some(0));
    let saved = &conversations(root.path())[0];
    assert!(items(saved).len() == 2 && saved[1]["content"] != "", "{saved}");
}
