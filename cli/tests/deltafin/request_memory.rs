//! No body takes a server past its `--memory`, or off its stack.

use serde_json::{Value, json};

use crate::support::chats::{chained_types, held_to, many_properties, user};
use crate::support::model::from_environment;
use crate::support::{CHAT, COMPLETIONS, TestServer, text, with};

const MIB: u64 = 1 << 20;

fn with_tool(parameters: Value) -> Value {
    with(&user("Hi"), json!({"tools": [{"type": "function", "function": {"name": "f", "parameters": parameters}}]}))
}

/// Each kind, of about so many bytes.
fn bodies(bytes: usize) -> Vec<(&'static str, Value)> {
    let list = |item: Value| with_tool(json!({"enum": vec![item.clone(); bytes / (item.to_string().len() + 1)]}));
    let message = json!({"role": "user", "content": "a"});
    vec![
        (CHAT, list(json!({"a": 1}))),
        (CHAT, list(json!([[[[0]]]]))),
        (CHAT, list(json!("a"))),
        (CHAT, with_tool(json!({"description": "\u{1}".repeat(bytes / 6)}))),
        (CHAT, json!({"messages": vec![message; bytes / 30]})),
        (CHAT, user(&"word ".repeat(bytes / 5))),
        (COMPLETIONS, json!({"prompt": vec![1; bytes / 2]})),
        ("/tokenize", json!({"prompt": "\u{7f}! ".repeat(bytes / 3)})),
    ]
}

/// Sends ever larger bodies until each kind is refused as too large. Gives how far the memory rose, and how far it stays.
fn rise(server: &TestServer) -> [u64; 2] {
    let before = server.process.memory("VmRSS:");
    for bytes in (16..=23).map(|power| 1 << power) {
        for (path, body) in bodies(bytes) {
            let status = server.post(path, &body).status;
            assert!([200, 400, 413].contains(&status) && (bytes < 1 << 23 || status == 413), "{bytes}: {status}");
        }
    }
    [server.process.peak_memory(), server.process.memory("VmRSS:")].map(|bytes| bytes.saturating_sub(before) / MIB)
}

#[test]
fn bodies_of_any_kind_stay_within_their_share_and_give_it_back() {
    let server = TestServer::start(&["--memory=400M", "--context=500"]);
    let [peak, kept] = rise(&server);
    println!("{peak} MiB, of which {kept} stay");
    assert!(peak < 70 && kept < 25);
    let error = server.post(CHAT, &user(&"a".repeat(120 << 20))).error(413);
    assert!(text(&error["message"]).contains("--memory"), "{error}");

    let (path, body) = bodies(100_000).remove(0);
    std::thread::scope(|threads| {
        (0..24).for_each(|_| _ = threads.spawn(|| assert_eq!(server.post(path, &body).status, 400)));
    });
    assert!(server.process.peak_memory() < 400 * MIB);
}

#[test]
#[ignore = "needs DELTAFIN_GRANITE"]
fn granite_tokenizes_five_megabytes_in_little_memory() {
    let server = TestServer::start(&["--model", &from_environment("DELTAFIN_GRANITE")]);
    let before = server.process.peak_memory();
    let prose = "It was the best of times, it was the worst of times.\n".repeat(100_000);
    let reply = server.post("/tokenize", &json!({"prompt": prose}));
    assert!(reply.status == 200 && server.process.peak_memory() - before < 100 * MIB);
}

#[test]
fn a_deep_or_wide_schema_never_ends_the_server() {
    let server = TestServer::start(&[]);
    let stream = |schema| {
        server
            .sending("x-deltafin-on-disconnect", "cancel")
            .post(CHAT, &with(&held_to(schema), json!({"stream": true})))
    };
    assert_eq!(stream(chained_types(250)).status, 200);
    assert!(text(&stream(many_properties(7000)).error(400)["message"]).contains("more than 6000 JSON objects"));
    server.get("/health").json("Health");
}
