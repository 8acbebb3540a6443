//! The log, `/metrics`, `/status`, and the marks on drafted tokens.

use serde_json::{Value, json};

use crate::support::chats::{source_file, used, user};
use crate::support::{CHAT, COMPLETIONS, TestServer, items, metric, wait_until, with};

#[test]
fn each_request_is_one_line_of_figures_that_the_metrics_add_up() {
    let server = TestServer::start(&["--drafter=dspark", "--draft-width=3", "--expert-cache=2M"]);
    let chat = with(&user("My secret is zebra.\nzebra"), json!({"max_tokens": 20, "user": "zebra"}));
    let first = server.whole(CHAT, &chat);
    server.streamed(CHAT, &chat);
    server.post(CHAT, &json!({"zebra": 1})).error(400);
    server.get("/zebra?zebra").error(404);
    server.get("/health").json("Health");
    drop(server.occupy());
    let log = server.log(5);
    let (metrics, status) = (server.get("/metrics").text(), server.get("/status").json("Status"));
    assert!(!format!("{log:?}{metrics}{status}").contains("zebra"));

    let mut lines = Vec::from_iter(log.iter().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    lines.sort_by_key(|line| (line["status"].as_u64(), line["memo"].as_bool()));
    let column = |name: &str| Value::from_iter(lines.iter().map(|line| line[name].clone()));
    assert_eq!(column("status"), json!([200, 200, 400, 404, 499]));
    assert_eq!(column("route"), json!([CHAT, CHAT, CHAT, "other", COMPLETIONS]));
    assert_eq!(column("finish"), json!(["length", "length", null, null, "cancelled"]));
    assert_eq!(column("memo"), json!([false, true, null, null, false]));
    assert_eq!((&lines[0]["id"], &lines[0]["prompt_tokens"]), (&first["id"], &json!(used(&first, "prompt_tokens"))));
    assert!(lines[..2].iter().all(|line| line["completion_tokens"] == 20));
    assert_eq!(items(&status["requests"]).len(), 4);

    let total = |name| lines.iter().filter_map(|line| line[name].as_f64()).sum::<f64>();
    assert_eq!(metric(&metrics, r#"requests_total{route="/v1/chat/completions",status="200"}"#), 2.0);
    assert_eq!(metric(&metrics, r#"tokens_total{kind="completion"}"#), total("completion_tokens"));
    assert_eq!([metric(&metrics, "memo_hits_total"), metric(&metrics, "reply_seconds_count")], [1.0, 3.0]);
    assert!(metric(&metrics, "drafts_verified_total") >= total("drafted") && total("drafted") > 0.0);
    assert!((1.0..metric(&metrics, "experts_needed_total")).contains(&metric(&metrics, "expert_cache_hits_total")));
    assert_eq!(metric(&metrics, r#"memory_plan_bytes{place="memory",part="expert_cache"}"#), f64::from(2 << 20));
    assert!(metric(&metrics, r#"drive_read_bytes_total{drive="0"}"#) > 0.0 && metrics.ends_with("# EOF\n"));
    assert!(status["drives"][0]["ceiling"].as_f64() > Some(0.0) && status["current"].is_null());
}

#[test]
fn status_follows_a_prompt_layer_by_layer() {
    let server = TestServer::start(&["--isa=scalar"]);
    let mut stream = server.post(CHAT, &with(&user(&source_file(400)), json!({"stream": true})));
    let (id, mut seen) = (stream.chunk()["id"].take(), Vec::new());
    wait_until("two layers are done", || {
        let current = server.get("/status").json("Status")["current"].take();
        assert!(current.is_null() || current["id"] == id && current["prompt"]["layers"] == 8);
        seen.extend(current["prompt"]["done"].as_f64());
        current["prompt"]["layer"].as_u64() >= Some(2) && current["prompt"]["seconds_left"].as_f64() > Some(0.0)
    });
    assert!(seen.is_sorted() && seen[seen.len() - 1] < 1.0, "{seen:?}");
}

#[test]
fn replayed_tokens_are_counted_apart() {
    let server = TestServer::start(&[]);
    for (limit, replayed) in [(10, 0), (25, 10), (18, 18)] {
        let reply = server.whole(CHAT, &with(&user("Who are you?"), json!({"max_tokens": limit})));
        let record = server.record_of(&reply["id"]);
        assert_eq!([&record["completion_tokens"], &record["replayed_tokens"]], [limit, replayed]);
    }
}

#[test]
fn status_gives_a_running_replys_reuse_and_speed() {
    let server = TestServer::start(&[]);
    // Without `[EOS]`, `<|end_of_msg|>` and the tags, the reasoning never ends.
    let bias = json!({"3841": -100, "3842": -100, "3843": -100, "3844": -100});
    let chat = with(&user("Hello!"), json!({"logit_bias": bias}));
    let start = server.whole(CHAT, &with(&chat, json!({"max_tokens": 10})));
    let _stream = server.post(CHAT, &with(&chat, json!({"max_tokens": 50_000, "stream": true})));
    let current = || server.get("/status").json("Status")["current"].take();
    wait_until("it has a speed", || current()["tokens_per_second"].as_f64() > Some(0.0));
    assert_eq!(current()["replayed_tokens"], 10);
    assert_eq!(current()["cached_tokens"], used(&start, "prompt_tokens"));
}

#[test]
fn status_says_how_the_model_thinks_and_samples() {
    let model = |flags| TestServer::start(flags).get("/status").json("Status")["model"].take();
    let usual = model(&[]);
    assert_eq!(usual["reasoning_effort"], "max");
    assert_eq!(usual["sampling"], Value::Null);
    let changed = model(&["--reasoning-effort=none", "--sampling", "--temperature=0.5", "--top-p=0.75"]);
    assert_eq!(changed["reasoning_effort"], "none");
    assert_eq!(changed["sampling"], json!({"temperature": 0.5, "top_p": 0.75}));
}

#[test]
fn drafted_tokens_are_marked_on_request() {
    let server = TestServer::start(&["--drafter=dspark", "--draft-width=7", "--response-memo-entries=0"]);
    let marks = |options: Value| {
        let chunks = server.streamed(CHAT, &with(&user("Hello!"), json!({"stream_options": options})));
        Vec::from_iter(chunks.iter().filter_map(|chunk| chunk["choices"][0]["drafted"].as_bool()))
    };
    assert!(marks(json!({})).is_empty());
    let marks = marks(json!({"include_drafted": true}));
    assert!(!marks[0] && marks.contains(&true), "{marks:?}");
}
