//! Requests share passes, and each answer is the one that it gets alone.

use std::thread::scope;

use serde_json::{Value, json};

use crate::support::chats::{gist, golden_chats, source_file, used, user};
use crate::support::{CHAT, COMPLETIONS, Deltafin, Http, TestServer, items, wait_until, with};

const NO_REUSE: [&str; 3] = ["--state-memory=0", "--state-disk=0", "--response-memo-entries=0"];

fn at_once(server: &Http, requests: &[(&str, Value)]) -> Vec<Value> {
    scope(|threads| {
        let replies = requests.iter().map(|(path, body)| threads.spawn(move || server.whole(path, body)));
        Vec::from_iter(replies).into_iter().map(|reply| reply.join().unwrap()).collect()
    })
}

fn assert_as_alone(requests: &[(&str, Value)], replies: &[Value]) {
    let cold = TestServer::cold();
    for ((path, body), reply) in requests.iter().zip(replies) {
        assert_eq!(gist(reply), gist(&cold.whole(path, body)), "{body}");
    }
}

/// Each choice of a list's reply must be what its prompt gets alone.
fn assert_choices_as_alone(request: &Value, reply: &Value) {
    let cold = TestServer::cold();
    for (prompt, choice) in items(&request["prompt"]).iter().zip(items(&reply["choices"])) {
        let alone = cold.whole(COMPLETIONS, &with(request, json!({"prompt": prompt})));
        assert_eq!(gist(&json!({"choices": [choice]})), gist(&alone), "{prompt}");
    }
}

#[test]
fn every_kind_of_request_gets_its_own_answer_in_a_crowd_with_any_drafter() {
    let scored = json!({"logprobs": true, "top_logprobs": 2, "max_tokens": 40});
    let json_only = json!({"response_format": {"type": "json_object"}, "reasoning_effort": "none"});
    let mut requests =
        Vec::from_iter(golden_chats().iter().take(6).map(|case| (CHAT, with(&case["request"], scored.clone()))));
    requests.extend([
        (CHAT, with(&with(&user("Describe a cat."), json_only), scored.clone())),
        (CHAT, with(&user("Hello!"), json!({"frequency_penalty": 1.5, "logit_bias": {"33": 4}, "max_tokens": 30}))),
        (COMPLETIONS, json!({"prompt": source_file(130), "logprobs": 1, "max_tokens": 30, "stop": "value_133"})),
        (COMPLETIONS, json!({"prompt": source_file(12), "logprobs": 1, "echo": true, "max_tokens": 3})),
    ]);
    for drafter in ["--drafter=auto", "--drafter=dspark --draft-width=5", "--drafter=text --draft-width=3"] {
        let server = TestServer::start(&[drafter.split(' ').collect(), vec!["--expert-cache=3M"]].concat());
        let leaver = server.post(CHAT, &with(&user("Who are you?"), json!({"stream": true})));
        let replies = scope(|threads| {
            threads.spawn(|| drop(leaver.chunk_after(3)));
            at_once(&server, &requests)
        });
        assert_as_alone(&requests, &replies);
        let tokens: usize = replies.iter().map(|reply| used(reply, "completion_tokens")).sum();
        let rounds = tokens as f64 - server.metric("drafts_accepted_total") - requests.len() as f64;
        assert!(server.passes("decode") < 0.75 * rounds, "{drafter}: a shared pass counts once");
        assert!(drafter.ends_with("auto") || server.metric("drafts_accepted_total") > 20.0, "{drafter}");
    }
}

#[test]
fn fifty_prompts_in_a_list_are_one_pass_and_a_fraction_of_the_reads() {
    let server = TestServer::start(&[&NO_REUSE[..], &["--expert-cache=0"]].concat());
    let prompts = Vec::from_iter((0..50).map(|index| format!("def f{}(x):\n    return x * {index} +", index * 37)));
    let request = json!({"prompt": prompts, "max_tokens": 1, "logprobs": 1});
    let reply = server.whole(COMPLETIONS, &request);
    let together = server.metric("experts_needed_total");
    assert_eq!((server.passes("prefill"), server.passes("decode")), (1.0, 0.0));
    assert_eq!(server.get("/status").json("Status")["passes"][0]["requests"], 50);
    assert_choices_as_alone(&request, &reply);

    prompts.iter().for_each(|prompt| drop(server.whole(COMPLETIONS, &with(&request, json!({"prompt": prompt})))));
    assert!(5.0 * together < server.metric("experts_needed_total") - together);
}

#[test]
fn a_short_request_waits_for_neither_a_long_list_nor_a_long_prompt() {
    let server = TestServer::start(&["--parallel=4", "--isa=scalar"]);
    let _list = server.occupy();
    let _prompt = server.post_unread(COMPLETIONS, &json!({"prompt": source_file(2000)}));
    wait_until("both run", || server.get("/health").json("Health")["running_requests"] == 2);
    let request = [(COMPLETIONS, json!({"prompt": "def", "max_tokens": 2, "logprobs": 1}))];
    let replies = at_once(&server, &request);

    let status = server.get("/status").json("Status");
    let running = items(&status["running"]);
    assert_eq!((running.len(), &status["current"]["id"]), (2, &running[0]["id"]));
    assert!(running[1]["prompt"]["done"].as_f64() < Some(1.0));
    assert_eq!((&status["queue"]["running_requests"], &status["queue"]["parallel"]), (&json!(2), &json!(4)));
    assert_eq!([server.metric("queue_running"), server.metric("queue_running_requests")], [1.0, 2.0]);
    assert_as_alone(&request, &replies);
}

#[test]
fn a_prefix_that_is_still_being_read_is_read_once_and_dspark_drafts_for_both() {
    let ask = |question: &str| {
        let messages = json!([{"role": "system", "content": source_file(330)}, {"role": "user", "content": question}]);
        (CHAT, json!({"messages": messages, "max_tokens": 20, "logprobs": true}))
    };
    let requests = [ask("Hello!"), ask("Who are you?")];
    for flags in [&[][..], &["--prefill-chunk=700"]] {
        let server = TestServer::start(&[flags, &["--drafter=dspark", "--draft-width=3"]].concat());
        let replies = scope(|threads| {
            let first = threads.spawn(|| server.whole(CHAT, &requests[0].1));
            server.wait_for_layer(1);
            let second = server.whole(CHAT, &requests[1].1);
            [first.join().unwrap(), second]
        });
        assert!(used(&replies[1], "prompt_tokens") - used(&replies[1], "cached_tokens") < 120, "{flags:?}");
        assert!(server.log(2).iter().all(|line| !line.contains(r#""drafted":0"#)), "{flags:?}");
        assert_as_alone(&requests, &replies);
    }
}

#[test]
fn choices_cost_one_reading_of_their_question_in_a_list_or_one_by_one() {
    let question = format!("{}Answer:", source_file(40));
    let prompts = [" yes", " no, never", " value_3 = 9 is the one", " yes"].map(|choice| format!("{question}{choice}"));
    let request = json!({"prompt": prompts, "echo": true, "logprobs": 2, "max_tokens": 1});

    let server = TestServer::start(&NO_REUSE);
    let reply = server.whole(COMPLETIONS, &request);
    assert_eq!(server.passes("prefill"), 1.0);
    assert!(used(&reply, "prompt_tokens") - used(&reply, "cached_tokens") < used(&reply, "prompt_tokens") / 4 + 30);
    assert_choices_as_alone(&request, &reply);

    let server = TestServer::start(&["--response-memo-entries=0"]);
    let requests = prompts.map(|prompt| (COMPLETIONS, with(&request, json!({"prompt": prompt}))));
    let replies = requests.each_ref().map(|(path, body)| server.whole(path, body));
    assert!(replies[1..].iter().all(|reply| used(reply, "prompt_tokens") - used(reply, "cached_tokens") < 20));
    assert_as_alone(&requests, &replies);
}

fn floor(flags: &[&str]) -> u64 {
    let machine = ["plan", "--json", "--model=k3-mini", "--drive-speed=1", "--memory-speed=1", "--gflops=1"];
    Deltafin::new(&[&machine, flags].concat()).json()["memory"]["floor"].as_u64().unwrap()
}

#[test]
fn requests_that_outgrow_the_memory_make_room_and_go_on_from_saved_state() {
    let flags = ["--drafter=off", "--context=2048", "--state-memory=0"];
    let memory = format!("--memory={}", floor(&flags));
    let server = TestServer::start(&[&flags[..], &[&memory, "--parallel=16", "--response-memo-bytes=0"]].concat());
    let prompts = Vec::from_iter((0..12).map(|index| format!("# {index}\n    @property\n    def name(self):\n")));
    let request = json!({"prompt": prompts, "max_tokens": 700, "logit_bias": {"3840": -100}});
    let reply = server.whole(COMPLETIONS, &request);
    let status = server.get("/status").json("Status");
    let passes = server.passes("decode") + server.passes("prefill");
    assert!((701.0..6000.0).contains(&passes), "some ran together, but not all: {passes}");
    assert!(items(&status["passes"]).iter().all(|pass| pass["rows"].as_u64() < Some(200)), "no reply is read again");
    let roomy = TestServer::start(&["--drafter=off"]).whole(COMPLETIONS, &request);
    assert_eq!(reply["choices"], roomy["choices"]);
}

#[test]
fn long_prompts_that_do_not_fit_together_wait_and_take_one_pass_each() {
    let flags = ["--drafter=off", "--context=2048", "--state-memory=0", "--state-disk=0"];
    let memory = format!("--memory={}", floor(&flags) + (16 << 20));
    let server = TestServer::start(&[&flags[..], &[&memory, "--parallel=8", "--response-memo-bytes=0"]].concat());
    let prompts = Vec::from_iter((0..6).map(|first| Vec::from_iter((first..first + 1500).map(|at| 32 + at * at % 91))));
    let request = json!({"prompt": prompts, "max_tokens": 1, "logprobs": 1});
    let reply = server.whole(COMPLETIONS, &request);
    assert!((2.0..=6.0).contains(&server.passes("prefill")), "{}", server.passes("prefill"));
    assert_choices_as_alone(&request, &reply);
}

#[test]
fn a_long_prompt_is_one_pass_that_borrows_the_caches_memory_and_then_the_trunks() {
    let ids = Vec::from_iter((0..1500).map(|at| (32 + at * at % 91).to_string())).join(",");
    let flags = ["--drafter=off", "--context=2048", "--state-memory=0", "--state-disk=0"];
    let run = |more: &str| {
        Deltafin::run(&[&flags[..], &["--json", "--max-new=4", "--prompt-ids", &ids, more]].concat()).json()
    };
    let chunked = run("--prefill-chunk=400");
    assert_eq!(chunked["stats"]["prefill"]["passes"], 4);
    let mut borrowed_the_trunk = false;
    for spare in [0, 4, 6, 8, 10, 12, 16, 64] {
        let report = run(&format!("--memory={}", floor(&flags) + (spare << 20)));
        let [prefill, decode] = ["prefill", "decode"].map(|phase| &report["stats"][phase]);
        assert_eq!(report["logits_digest"], chunked["logits_digest"], "{spare}");
        assert!(spare < 16 || prefill["passes"] == 1 && prefill["expert_reads"].as_u64() <= Some(448), "{spare}");
        borrowed_the_trunk |= prefill["passes"] == 1
            && prefill["stages"]["waiting_for_trunk"].as_f64() > Some(0.0)
            && decode["stages"]["waiting_for_trunk"] == 0.0;
    }
    assert!(borrowed_the_trunk);
}
