//! Three servers behind a cache-aware router.

use std::net::{SocketAddr, TcpListener};

use serde_json::{Value, json};

use crate::support::apis::{Conversation, weather_function};
use crate::support::chats::{continued, source_file, used};
use crate::support::model::from_environment;
use crate::support::{
    Answer, CHAT, COMPLETIONS, Deltafin, Http, MESSAGES, RESPONSES, Running, TestServer, items, joined, repo,
    wait_until, with,
};

fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

/// `program` takes the flags that both routers share.
fn route(program: impl Fn(&[&str]) -> Deltafin, servers: &[TestServer]) -> (Running, Http) {
    let (address, metrics) = (free_address(), free_address());
    let urls = Vec::from_iter(servers.iter().map(|server| format!("http://{}", server.address))).join(" ");
    let flags = format!(
        "--host 127.0.0.1 --port {} --prometheus-host 127.0.0.1 --prometheus-port {} --log-level error --worker-urls {urls}",
        address.port(),
        metrics.port()
    );
    let process = program(&Vec::from_iter(flags.split(' '))).quiet().spawn();
    let client = Http::new(address);
    wait_until("the router is up", || {
        client.call("POST", CHAT, chat(99).to_string()).is_ok_and(|answer| answer.status != 503)
    });
    (process, client)
}

fn vllm_router(flags: &[&str]) -> Deltafin {
    let path = format!("{}:{}", from_environment("DELTAFIN_ROUTERS"), from_environment("PATH"));
    Deltafin::binary(repo("deploy/router.sh").to_str().unwrap(), flags).env("PATH", path)
}

/// It starts unlike any other.
fn chat(number: usize) -> Value {
    let question = format!("{number} {}", source_file(30).replace("value", &format!("v{number}")));
    json!({"model": "k3-mini", "max_tokens": 6, "reasoning_effort": "none", "messages": [{"role": "user", "content": question}]})
}

/// A stream that keeps one server busy.
fn hold(router: &Http, number: usize) -> Answer {
    let never_ending = json!({"3841": -100, "3842": -100, "3843": -100, "3844": -100});
    let changes = json!({"stream": true, "max_tokens": 60_000, "logit_bias": never_ending});
    let mut stream = router.post(CHAT, &with(&chat(number), changes));
    assert_eq!(stream.chunk()["choices"][0]["delta"]["role"], "assistant");
    stream
}

fn served(server: &TestServer) -> usize {
    server.metric("replies_total{finish=\"length\"}") as usize
        + server.metric("replies_total{finish=\"stop\"}") as usize
}

/// Gives the reply's reuse, and adds it and the next question to the chat.
fn take_turn(router: &Http, chat: &mut Value) -> [usize; 2] {
    let reply = router.whole(CHAT, chat);
    *chat = continued(chat, &[reply["choices"][0]["message"].clone(), json!({"role": "user", "content": "Go on."})]);
    [used(&reply, "cached_tokens"), used(&reply, "prompt_tokens")]
}

#[test]
#[ignore = "needs DELTAFIN_ROUTERS"]
fn behind_a_router_conversations_keep_their_servers_and_outlive_them() {
    let mut servers = Vec::from([(); 3].map(|()| TestServer::start(&["--threads=1", "--drafter=off"])));
    let (_process, router) = route(vllm_router, &servers);
    let mut chats = Vec::from_iter((0..6).map(chat));
    let before = Vec::from_iter(servers.iter().map(served));

    // New conversations go to the server that is least busy.
    let (mut held, mut prompts) = (Vec::new(), Vec::new());
    for (number, pair) in chats.chunks_mut(2).enumerate() {
        prompts.extend(pair.iter_mut().map(|chat| take_turn(&router, chat)[1]));
        held.extend((number < 2).then(|| hold(&router, 10 + number)));
    }
    drop(held);
    servers.iter().for_each(|server| server.wait_for_load(false, 0));
    assert_eq!(Vec::from_iter(servers.iter().zip(before).map(|(server, before)| served(server) - before)), [2; 3]);

    let mut all_reuse = |prompts: &mut Vec<usize>, may_move: bool| {
        for (chat, earlier) in chats.iter_mut().zip(prompts) {
            let [cached, prompt] = take_turn(&router, chat);
            assert!(may_move || cached >= *earlier, "{cached} of {prompt}");
            *earlier = prompt;
        }
    };
    (0..2).for_each(|_| all_reuse(&mut prompts, false));
    drop(servers.remove(1));
    all_reuse(&mut prompts, true);
    all_reuse(&mut prompts, false);

    let (alone, mut expected) = (TestServer::start(&[]), Vec::from_iter((0..6).map(chat)));
    for (chat, expected) in chats.iter().zip(&mut expected) {
        (0..5).for_each(|_| _ = take_turn(&alone, expected));
        assert_eq!(chat["messages"], expected["messages"]);
    }
}

#[test]
#[ignore = "needs DELTAFIN_ROUTERS"]
fn behind_a_router_streams_and_keep_alives_pass_and_a_broken_reply_can_be_had_again() {
    let mut servers = Vec::from([(); 3].map(|()| TestServer::start(&["--threads=1", "--parallel=1", "--isa=scalar"])));
    let (_process, router) = route(vllm_router, &servers);
    let mut first = hold(&router, 0);
    let written = joined(&[first.chunk(), first.chunk()], 0, "/delta/content");

    // The same prompt goes to the same server, and waits there.
    let request =
        with(&chat(0), json!({"stream": true, "logit_bias": {"3841": -100, "3842": -100, "3843": -100, "3844": -100}}));
    let mut queued = router.post(CHAT, &request);
    assert_eq!(queued.chunk()["choices"][0]["delta"]["role"], "assistant");
    assert_eq!(joined(&[queued.chunk()], 0, "/delta/content"), "");
    let busy = servers.iter().position(|server| server.get("/health").json("Health")["waiting"] == 1).unwrap();

    drop(servers.remove(busy));
    assert!(!written.is_empty() && joined(&router.streamed(CHAT, &request), 0, "/delta/content").starts_with(&written));
}

#[test]
#[ignore = "needs DELTAFIN_ROUTERS"]
fn behind_a_router_agents_keep_their_server_in_chat_and_responses() {
    let servers = [(); 3].map(|()| TestServer::start(&["--threads=1", "--drafter=off"]));
    let (_process, router) = route(vllm_router, &servers);
    for (number, path) in [CHAT, RESPONSES].into_iter().enumerate() {
        // So that it starts elsewhere than an idle router would send it.
        let held = hold(&router, number);
        let mut conversation = Conversation::new(path, None, &[weather_function()]);
        let first = conversation.say("What is the weather in Paris?").ask(&router, false);
        drop(held);
        servers.iter().for_each(|server| server.wait_for_load(false, 0));
        assert!(conversation.give_result("sunny").ask(&router, true).cached_tokens >= first.prompt_tokens, "{path}");
    }
    Conversation::new(MESSAGES, None, &[]).say("Hello!").ask(&router, true);
    router.whole(COMPLETIONS, &json!({"prompt": "def f(", "max_tokens": 2}));
    assert_eq!(items(&router.get("/v1/models").json("ModelList")["data"]).len(), 1);
}

#[test]
#[ignore = "needs DELTAFIN_ROUTERS"]
fn behind_a_router_the_key_reaches_chats_and_not_responses() {
    let servers = [TestServer::start(&["--api-key=key"])];
    let (_process, router) = route(vllm_router, &servers);
    assert_eq!(router.post(CHAT, &chat(0)).status, 401);
    let client = router.sending("authorization", "Bearer key");
    client.whole(CHAT, &chat(0));
    assert_eq!(client.post(RESPONSES, &json!({"input": "Hi"})).status, 401);
}

#[test]
fn the_fields_that_routers_add_are_taken_only_at_their_neutral_values() {
    let server = TestServer::start(&["--max-tokens=2"]);
    let shared =
        json!({"no_stop_trim": false, "ignore_eos": false, "skip_special_tokens": true, "return_hidden_states": false});
    for (path, request, added) in [
        (CHAT, chat(0), with(&shared, json!({"separate_reasoning": true, "stream_reasoning": true}))),
        (COMPLETIONS, json!({"prompt": "def"}), shared),
        (RESPONSES, json!({"input": "Hi"}), json!({"priority": 0, "repetition_penalty": 1.0})),
    ] {
        assert_eq!(server.post(path, &with(&request, added.clone())).status, 200, "{path}");
        for (name, value) in added.as_object().unwrap() {
            let other = value.as_bool().map_or(json!(2), |value| json!(!value));
            assert_eq!(server.post(path, &with(&request, json!({name: other}))).error(400)["param"], *name);
        }
    }
}

#[test]
fn rendering_gives_the_ids_that_the_model_would_read() {
    let server = TestServer::start(&[]);
    let ids = |body: Value| json!({"token_ids": server.post("/tokenize", &body).json("Tokens")["tokens"]});
    let render = |path: &str, body: Value, schema| server.post(&format!("{path}/render"), &body).json(schema);
    let hello = json!({"messages": [{"role": "user", "content": "Hello!"}]});
    assert_eq!(render(CHAT, hello.clone(), "Rendered"), ids(hello.clone()));
    assert_eq!(render(RESPONSES, json!({"input": "Hello!"}), "Rendered"), ids(hello));
    let both = ["def f", "class C"].map(|prompt| ids(json!({"prompt": prompt})));
    assert_eq!(render(COMPLETIONS, json!({"prompt": ["def f", "class C"]}), "RenderedPrompts"), json!(both));
    assert_eq!(server.passes("prefill"), 0.0);
}
