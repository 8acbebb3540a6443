//! What agents were recorded to send: each request's outcome, and what their conversations cost.

use deltafin_text::{Chat, Codec, Dialect};
use serde_json::{Value, json};

use crate::support::apis::CHAT_APIS;
use crate::support::chats::{continued, golden_chat, source_file, used, user};
use crate::support::{Answer, CHAT, MESSAGES, RESPONSES, TestServer, golden, items, repo, text, with};

fn entry(id: &Value) -> Value {
    items(&golden("fixtures/agent-requests.json")).iter().find(|entry| entry["id"] == *id).unwrap().clone()
}

fn path(entry: &Value) -> &str {
    text(&entry["path"]).split('?').next().unwrap()
}

fn ids(entry: &Value) -> Vec<u32> {
    let dialect = match path(entry) {
        CHAT => Dialect::ChatCompletions,
        RESPONSES => Dialect::Responses,
        _ => Dialect::Messages,
    };
    let chat = Chat::read(dialect, &entry["body"].to_string(), &[]).unwrap();
    Codec::open(repo("mini/k3-mini")).unwrap().render(&chat).unwrap().ids
}

fn send(server: &TestServer, entry: &Value) -> Answer {
    let headers = entry["headers"].as_object().unwrap();
    let has_key = headers.contains_key("authorization") || headers.contains_key("x-api-key");
    let client = server.sending(if has_key { "x-client" } else { "x-api-key" }, "KEY");
    let client = headers.iter().fold(client, |client, (name, value)| client.sending(name, text(value)));
    client.post(text(&entry["path"]), &entry["body"])
}

#[test]
fn every_recorded_request_has_its_outcome() {
    let server = TestServer::start(&["--served-model-name=MODEL", "--api-key=KEY", "--max-tokens=12"]);
    for entry in items(&golden("fixtures/agent-requests.json")) {
        println!("{}", entry["id"]);
        let answer = send(&server, entry);
        let named = answer.header("x-deltafin-no-effect").unwrap_or("").to_owned();
        let body = entry["body"].to_string();
        for name in ["web_search", "x-anthropic-billing-header", "is_error", "context_management"] {
            assert!(answer.status != 200 || named.contains(name) == body.contains(name), "{name} in {named}");
        }
        match path(entry) {
            _ if entry["expect"] == 400 => {
                assert!(text(&answer.error(400)["param"]).starts_with(text(&entry["param"])))
            }
            path if entry["body"]["stream"] == true => assert!(answer.all_events(path).len() > 2),
            CHAT => drop(answer.json("ChatCompletion")),
            RESPONSES => drop(answer.json("Response")),
            MESSAGES => drop(answer.json("MessageReply")),
            "/infill" => drop(answer.json("Infill")),
            "/v1/messages/count_tokens" => assert_eq!(answer.json("MessageTokens")["input_tokens"], ids(entry).len()),
            _ => drop(answer.json("ResponseTokens")),
        }
        if let Some(twin) = entry.get("same_ids") {
            assert_eq!(ids(entry), ids(&self::entry(twin)));
        }
        if let Some(earlier) = entry.get("extends") {
            assert!(ids(entry).starts_with(&ids(&self::entry(earlier))));
        }
    }
}

/// Sends the entries with no room for a reply. Gives each one's prompt, and its record in the log.
fn replay(server: &TestServer, entries: &[Value]) -> Vec<(Vec<u32>, Value)> {
    let one = |entry: &Value| {
        let limit = if path(entry) == RESPONSES { "max_output_tokens" } else { "max_tokens" };
        let reply = server.whole(path(entry), &with(&entry["body"], json!({limit: 0, "stream": false, "model": ""})));
        (ids(entry), server.record_of(&reply["id"]))
    };
    entries.iter().map(one).collect()
}

/// The entry as it was before each of the assistant's turns, and then whole.
fn steps(entry: &Value) -> Vec<Value> {
    let field = if path(entry) == RESPONSES { "input" } else { "messages" };
    let list = items(&entry["body"][field]);
    let is_reply =
        |item: &Value| item["role"] == "assistant" || item["type"] == "reasoning" || item["type"] == "function_call";
    let ends = (1..list.len()).filter(|&end| is_reply(&list[end]) && !is_reply(&list[end - 1])).chain([list.len()]);
    ends.map(|end| with(entry, json!({"body": with(&entry["body"], json!({field: list[..end]}))}))).collect()
}

fn shared(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

#[test]
fn an_agents_next_step_reads_only_what_is_new() {
    let agents = [
        "codex-compaction",
        "codex-namespace",
        "openai-loop",
        "opencode-next-day",
        "opencode-responses",
        "opencode-messages",
        "kimi-chat",
        "kimi-messages",
        "kimi-responses",
        "anthropic-loop",
        "claude-code-1",
    ];
    for id in agents {
        let read = replay(&TestServer::start(&[]), &steps(&entry(&id.into())));
        assert!(read.len() > 1);
        for [(earlier, _), (_, record)] in read.array_windows() {
            assert_eq!(record["cached_tokens"], earlier.len(), "{id}");
            assert!(record["reread_tokens"].is_null());
        }
    }
}

#[test]
fn in_no_agents_conversation_is_a_shared_token_read_a_third_time() {
    // No state is saved for fewer than 8 tokens, and one is saved at the start of a word of up to 8.
    const SLACK: usize = 15;
    let edited = |id: &str, from: &str, to: &str| entry(&id.into()).to_string().replace(from, to).parse().unwrap();
    let mut all = items(&golden("fixtures/agent-requests.json")).to_vec();
    all.push(edited("opencode-next-day", "Sun Dec 27", "Mon Dec 28"));
    all.push(edited(
        "aider-2",
        "Why?",
        r#"Why?"},{"role":"assistant","content":"So."},{"role":"user","content":"Sure?"#,
    ));
    all.extend(["/srv/b", "/srv/c"].map(|folder| edited("codex-1", "/srv/a", folder)));
    all.retain(|entry| {
        entry["expect"] == 200 && CHAT_APIS.contains(&path(entry)) && !entry["body"]["input"].is_string()
    });
    let agent = |entry: &Value| (text(&entry["client"]).to_owned(), path(entry).to_owned());
    all.sort_by_key(agent);
    for conversation in all.chunk_by(|a, b| agent(a) == agent(b)) {
        let entries = Vec::from_iter(conversation.iter().flat_map(steps));
        let read = replay(&TestServer::start(&["--response-memo-entries=0"]), &entries);
        let cached = |record: &Value| record["cached_tokens"].as_u64().unwrap() as usize;
        for (index, (prompt, record)) in read.iter().enumerate() {
            let before = read[..index].iter().map(|(earlier, record)| cached(record)..shared(earlier, prompt));
            let was_read_twice = |position: &usize| before.clone().filter(|read| read.contains(position)).count() > 1;
            let third_reads = (cached(record)..prompt.len()).filter(was_read_twice).count();
            assert!(third_reads < SLACK, "{third_reads} in {}: {record}", entries[index]["id"]);
        }
    }
}

#[test]
fn aiders_second_turn_keeps_its_files() {
    let [first, second] = ["aider-1", "aider-2"].map(|id| entry(&id.into()));
    let mut files = first.clone();
    files["body"]["messages"][3]["content"] = "".into();
    // Without memory for states a pass hands out only two, as K3's does on most machines.
    for flags in [&[][..], &["--state-memory=0"]] {
        let read = replay(&TestServer::start(flags), &[first.clone(), second.clone()]);
        let question = shared(&ids(&files), &read[1].0);
        let cached = read[1].1["cached_tokens"].as_u64().unwrap() as usize;
        assert!(question - 10 < cached && cached <= question, "{cached} of {question}");
    }
}

#[test]
fn the_log_says_how_much_was_read_again_and_where_the_prompts_first_differ() {
    let server = TestServer::start(&[]);
    let tool = |name, about| json!({"type": "function", "function": {"name": name, "description": about}});
    let chat = |tools: Value, date: &str| {
        let system = json!({"role": "system", "content": format!("You edit files. Today is {date}.")});
        json!({"messages": [system, user(&source_file(40))["messages"][0]], "tools": tools, "max_tokens": 0})
    };
    let record = |body| server.record_of(&server.whole(CHAT, &body)["id"]);
    let tools = json!([tool("read", "Reads."), tool("write", "Writes.")]);
    let first = server.whole(CHAT, &chat(tools.clone(), "Monday"));
    assert!(server.record_of(&first["id"])["reread_tokens"].is_null());
    for (body, part) in [
        (chat(tools, "Tuesday"), "messages[0]"),
        (chat(json!([tool("read", "Reads."), tool("write", "Plans.")]), "Tuesday"), "tools[1]"),
        (chat(json!([]), "Tuesday"), "tools or effort"),
    ] {
        let record = record(body);
        let reread = record["reread_tokens"].as_u64().unwrap() as usize;
        assert!(
            300 < reread && reread < used(&first, "prompt_tokens") && record["first_difference"] == part,
            "{record}"
        );
    }
}

#[test]
fn a_changed_call_does_not_cost_the_reasoning() {
    let server = TestServer::start(&[]);
    let request = golden_chat("What is 1234 + 987?")["request"].take();
    let first = server.whole(CHAT, &request);
    for (place, changed) in [("/content", "(no content)"), ("/tool_calls/0/function/arguments", r#"{"a": 1234.0}"#)] {
        let mut message = first["choices"][0]["message"].clone();
        *message.pointer_mut(place).unwrap() = changed.into();
        let result = json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "2221"});
        let second = server.whole(CHAT, &continued(&request, &[message, result]));
        assert!(used(&second, "cached_tokens") >= used(&first, "prompt_tokens") + used(&first, "reasoning_tokens"));
    }
}

#[test]
fn a_third_question_finds_its_document_although_the_first_two_began_alike() {
    let server = TestServer::start(&[]);
    let ask = |question| server.whole(CHAT, &with(&user(&(source_file(40) + question)), json!({"max_tokens": 0})));
    let [.., third] = ["Which is the first?", "Which is the last?", "Name one."].map(ask);
    assert!(used(&third, "cached_tokens") + 30 > used(&third, "prompt_tokens"), "{third}");
}
