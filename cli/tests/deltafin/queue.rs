use serde_json::json;

use crate::support::{CHAT, COMPLETIONS, Http, TestServer, joined, with};

#[test]
fn requests_run_in_order_and_only_a_full_queue_refuses() {
    let server = TestServer::start(&["--queue=2", "--parallel=1"]);
    let busy = server.occupy();
    let mut second = server.post(COMPLETIONS, &with(&Http::endless(), json!({"stream": true})));
    let hello = json!({"messages": [{"role": "user", "content": "Hello!"}], "stream": true});
    let mut third = server.post(CHAT, &hello);
    assert_eq!(third.chunk()["choices"][0]["delta"]["role"], "assistant", "the role comes while queued");

    let refused = server.post(CHAT, &hello);
    assert!(refused.header("retry-after").is_some());
    assert_eq!(refused.error(429)["code"], "queue_full");
    assert_eq!(server.get("/v1/models").json("ModelList")["data"][0]["id"], "k3-mini");

    drop(busy);
    while second.chunk()["choices"][0]["text"] == "" {}
    assert_eq!(server.get("/health").json("Health")["waiting"], 1, "the third waits behind the second");
    drop(second);
    assert!(joined(&third.chunks("ChatChunk"), 0, "/delta/content").starts_with("Hello!"));
}

#[test]
fn a_client_that_leaves_gives_up_its_place_or_its_turn() {
    let server = TestServer::start(&["--queue=1", "--parallel=1"]);
    let busy = server.occupy();
    for stream in [false, true] {
        let waiting = server.post_unread(COMPLETIONS, &json!({"prompt": "def", "stream": stream}));
        server.wait_for_load(true, 1);
        drop(waiting);
        server.wait_for_load(true, 0);
    }
    drop(busy);
    server.wait_for_load(false, 0);
    let after = server.whole(COMPLETIONS, &json!({"prompt": "def fibonacci(n):\n", "max_tokens": 12}));
    assert!(after["choices"][0]["text"].to_string().contains("a, b = 0, 1"), "{after}");
}
