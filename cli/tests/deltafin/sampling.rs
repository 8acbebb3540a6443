//! `--sampling`: the model's own distribution, and text that follows from the seed alone.

use std::collections::HashMap;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::chats::{gist, source_file, used, user};
use crate::support::{CHAT, COMPLETIONS, Deltafin, INFILL, MESSAGES, RESPONSES, TestServer, items, joined, text, with};

fn sampling(flags: &[&str]) -> TestServer {
    TestServer::start(&[&["--sampling"], flags].concat())
}

fn texts(reply: &Value) -> Vec<&str> {
    items(&reply["choices"]).iter().map(|choice| text(&choice["text"])).collect()
}

fn code() -> Value {
    json!({"prompt": "def ", "max_tokens": 40})
}

#[test]
fn first_tokens_follow_the_models_probabilities() {
    let server = sampling(&["--top-p=1"]);
    let request = json!({"prompt": "import ", "max_tokens": 1, "logprobs": 12, "n": 128});
    let mut counts = HashMap::new();
    let mut best = Value::Null;
    for round in 0..12 {
        for choice in items(&server.whole(COMPLETIONS, &with(&request, json!({"seed": 128 * round})))["choices"]) {
            *counts.entry(text(&choice["logprobs"]["tokens"][0]).to_owned()).or_insert(0.0) += 1.0;
            best = choice["logprobs"]["top_logprobs"][0].clone();
        }
    }
    let draws: f64 = counts.values().sum();
    let bin = |(token, logprob): (&String, &Value)| {
        (counts.get(token).map_or(0.0, |count| *count), draws * logprob.as_f64().unwrap().exp())
    };
    let mut bins = Vec::from_iter(best.as_object().unwrap().iter().take(12).map(bin));
    bins.push(bins.iter().fold((draws, draws), |rest, bin| (rest.0 - bin.0, rest.1 - bin.1)));
    assert!(bins.iter().all(|&(_, expected)| expected > 5.0), "{bins:?}");
    // With twelve degrees of freedom, chance exceeds this once in a thousand times.
    assert!(bins.iter().map(|(seen, expected)| (seen - expected).powi(2) / expected).sum::<f64>() < 32.9, "{bins:?}");
}

#[test]
fn a_seed_gives_one_text_with_any_drafter_and_any_sharing() {
    let chat = with(
        &user("Write a function that reverses a string."),
        json!({"seed": 7, "temperature": 1.3, "max_tokens": 60}),
    );
    let alone = sampling(&["--drafter=off", "--parallel=1", "--state-memory=0", "--state-disk=0"]);
    let expected = Vec::from_iter(
        (5..9).map(|seed| gist(&alone.whole(COMPLETIONS, &with(&code(), json!({"seed": seed}))))["text"].take()),
    );
    assert!(expected.array_windows().all(|[a, b]| a != b));
    for drafter in ["dspark", "text", "lookup"] {
        let server = sampling(&["--drafter", drafter, "--draft-width=5", "--threads=1"]);
        let request = with(&code(), json!({"seed": 5, "n": 4}));
        let chunks = server.streamed(COMPLETIONS, &request);
        assert_eq!(Vec::from_iter((0..4).map(|index| json!(joined(&chunks, index, "/text")))), expected);
        assert_eq!(gist(&server.whole(CHAT, &chat)), gist(&alone.whole(CHAT, &chat)));
        assert!(drafter == "lookup" || server.get("/status").json("Status")["totals"]["accepted"].as_u64() > Some(30));
    }
    let run = Deltafin::run(&["--json", "--prompt=def ", "--max-new=40", "--temperature=1", "--seed=5"]).json();
    assert_eq!((&run["text"], &run["seed"]), (&expected[0], &json!(5)));
}

#[test]
fn choices_share_their_prompt() {
    let server = sampling(&[]);
    let reply = server.whole(COMPLETIONS, &json!({"prompt": source_file(30), "max_tokens": 4, "n": 6}));
    let once = server.post("/tokenize", &json!({"prompt": source_file(30)})).json("Tokens")["count"].take();
    assert!(used(&reply, "prompt_tokens") == once && used(&reply, "completion_tokens") == 24);
    let rows: u64 = items(&server.get("/status").json("Status")["passes"])
        .iter()
        .filter(|pass| pass["phase"] == "prefill")
        .map(|pass| pass["rows"].as_u64().unwrap())
        .sum();
    assert_eq!(rows, once.as_u64().unwrap() + 5);

    let chunks = server.streamed(CHAT, &with(&user("Hello!"), json!({"n": 2})));
    assert_eq!([0, 1].map(|index| joined(&chunks, index, "/delta/role")), ["assistant"; 2]);
    let fills = server.post(INFILL, &json!({"prompt": "def ", "n_predict": 3, "n_cmpl": 3})).text();
    assert_eq!(items(&fills.parse().unwrap()).len(), 3);
}

#[test]
fn a_request_without_a_seed_gets_a_fresh_one_and_is_told_it() {
    let server = sampling(&[]);
    let [first, second] =
        [json!(null), json!(-1)].map(|seed| server.whole(COMPLETIONS, &with(&code(), json!({"seed": seed}))));
    assert!(first["seed"].is_u64() && first["seed"] != second["seed"]);
    // Two seeds may well give one text.
    assert!((0..30).any(|_| texts(&server.whole(COMPLETIONS, &code())) != texts(&first)));
    let again = sampling(&[]).whole(COMPLETIONS, &with(&code(), json!({"seed": first["seed"]})));
    assert_eq!(texts(&again), texts(&first));
    for (path, body) in [(MESSAGES, user("Hello!")), (RESPONSES, json!({"input": "Hello!"}))] {
        let answer = server.post(path, &with(&body, json!({"temperature": 1, "top_k": 5})));
        assert_eq!(answer.header("x-deltafin-no-effect"), None);
        let seed = answer.header("x-deltafin-seed").unwrap().to_owned();
        assert!(answer.text().contains(&format!("\"seed\":{seed}")));
    }
}

#[test]
fn only_the_retry_of_an_unfinished_reply_keeps_its_seed_and_it_does_after_a_restart() {
    let root = tempfile::tempdir().unwrap();
    let mut server = TestServer::at(root.path(), &["--sampling"]);
    let endless =
        json!({"prompt": "def ", "max_tokens": 60_000, "logit_bias": {"3841": -100, "3842": -100}, "stream": true});
    let begin = |server: &TestServer| {
        let mut answer = server.post(COMPLETIONS, &endless);
        let chunks = Vec::from_iter((0..5).map(|_| answer.chunk()));
        (answer, chunks[0]["id"].clone(), (chunks[0]["seed"].clone(), joined(&chunks, 0, "/text")))
    };
    let (answer, _, first) = begin(&server);
    drop(answer);
    server.wait_for_load(false, 0);
    let (_retry, _, retried) = begin(&server);
    let (_beside, id, other) = begin(&server);
    assert!(retried == first && other.0 != first.0);
    server.post("/v1/cancel", &json!({"id": id})).json("Cancelled");
    server.record_of(&id);

    server.process.signal(Signal::TERM);
    server.process.exit_code();
    let server = TestServer::at(root.path(), &["--sampling"]);
    let (_retry, _, retried) = begin(&server);
    assert!(retried == first && ![first.0, other.0].contains(&begin(&server).2.0));
}

#[test]
fn a_temperature_of_zero_and_the_narrowest_limits_are_greedy() {
    let greedy = TestServer::start(&[]).whole(COMPLETIONS, &with(&code(), json!({"temperature": 2, "seed": 3})));
    assert!(greedy["seed"].is_null());
    for (flags, extra) in [
        (&[][..], json!({"temperature": 0})),
        (&["--temperature=0"], json!({})),
        (&[], json!({"top_k": 1})),
        (&["--top-p=0"], json!({})),
        (&[], json!({"min_p": 1})),
    ] {
        assert_eq!(texts(&sampling(flags).whole(COMPLETIONS, &with(&code(), extra))), texts(&greedy));
    }
    assert!(Deltafin::new(&["serve", "--temperature=0.5"]).fails().contains("--sampling"));
}
