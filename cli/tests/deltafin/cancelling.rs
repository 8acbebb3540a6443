//! Clients that leave, and clients that cancel.

use serde_json::{Value, json};

use crate::support::chats::{gist, source_file, used};
use crate::support::{COMPLETIONS, Http, TestServer, wait_until, with};

fn long(name: &str) -> Value {
    json!({"prompt": format!("# {name}\n{}", source_file(500)), "max_tokens": 4, "logprobs": 1})
}

fn streamed(request: &Value) -> Value {
    with(request, json!({"stream": true}))
}

fn cancel(server: &Http, id: &str) -> crate::support::Answer {
    server.post("/v1/cancel", &json!({"id": id}))
}

#[test]
fn a_deserted_prompt_goes_on_behind_others_and_its_retry_finds_it_at_any_time() {
    let cold = TestServer::cold();
    for chunk in ["--prefill-chunk=512", "--prefill-chunk=65536"] {
        let server = TestServer::start(&[chunk, "--parallel=1", "--queue=0"]);
        for waits in [true, false] {
            let request = long(&waits.to_string());
            let deserter = server.post_unread(COMPLETIONS, &request);
            server.wait_for_layer(1);
            drop(deserter);
            let short = json!({"prompt": format!("def {waits}"), "max_tokens": 3});
            wait_until("its place is free", || server.post(COMPLETIONS, &short).status == 200);
            if waits {
                server.wait_for_load(false, 0);
            }
            let retry = server.whole(COMPLETIONS, &request);
            assert!(used(&retry, "prompt_tokens") - used(&retry, "cached_tokens") <= 40, "{chunk}, {waits}");
            assert_eq!(gist(&retry), gist(&cold.whole(COMPLETIONS, &request)));
        }
    }
}

#[test]
fn a_request_that_is_cancelled_on_purpose_stops_and_leaves_nothing() {
    let server = TestServer::start(&["--isa=scalar"]);
    let assert_stopped = || {
        server.wait_for_load(false, 0);
        assert_eq!(server.passes("prefill"), 0.0);
    };
    let mut stream = server.post(COMPLETIONS, &streamed(&long("by its id")));
    let id = stream.header("x-deltafin-id").unwrap().to_owned();
    server.wait_for_layer(1);
    assert_eq!(cancel(&server, &id).json("Cancelled"), json!({"id": id, "cancelled": 1}));
    let last: Value = serde_json::from_str(&std::iter::from_fn(|| stream.event()).last().unwrap()).unwrap();
    assert_eq!(last["error"]["code"], "cancelled");
    assert_stopped();
    wait_until("it is forgotten", || cancel(&server, &id).status == 404);

    let named = server.sending("x-request-id", "mine");
    std::thread::scope(|threads| {
        let whole = threads.spawn(|| named.post(COMPLETIONS, &long("by its name")));
        server.wait_for_layer(1);
        cancel(&server, "mine").json("Cancelled");
        assert_eq!(whole.join().unwrap().error(499)["code"], "cancelled");
    });
    assert_stopped();

    let stream = named.post(COMPLETIONS, &streamed(&long("after it has left")));
    server.wait_for_layer(1);
    drop(stream);
    wait_until("it is seen to have left", || server.get("/status").json("Status")["current"]["client_left"] == true);
    cancel(&server, "mine").json("Cancelled");
    assert_stopped();

    let stream = server.sending("x-deltafin-on-disconnect", "cancel").post(COMPLETIONS, &streamed(&long("by leaving")));
    server.wait_for_layer(1);
    drop(stream);
    assert_stopped();

    assert_eq!(cancel(&server, "nobody's").error(404)["code"], "request_not_found");
    assert_eq!(server.post("/v1/cancel", &json!({})).error(400)["param"], "id");
    server.sending("x-deltafin-on-disconnect", "maybe").post(COMPLETIONS, &long("")).error(400);
}

#[test]
fn a_prompt_that_another_branches_off_is_read_on_for_it() {
    let server = TestServer::start(&[]);
    let first = server.post(COMPLETIONS, &streamed(&long("shared")));
    server.wait_for_layer(1);
    let request = with(&long("shared"), json!({"max_tokens": 5}));
    let reply = std::thread::scope(|threads| {
        let second = threads.spawn(|| server.whole(COMPLETIONS, &request));
        wait_until("both run", || {
            second.is_finished() || server.get("/health").json("Health")["running_requests"] == 2
        });
        cancel(&server, first.header("x-deltafin-id").unwrap());
        second.join().unwrap()
    });
    assert!(used(&reply, "cached_tokens") > 4000);
    assert_eq!(gist(&reply), gist(&TestServer::cold().whole(COMPLETIONS, &request)));
}
