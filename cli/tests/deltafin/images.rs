//! Images through the server and `run`, and installing the tower.

use std::path::Path;

use serde_json::{Value, json};

use crate::support::chats::{continued, used};
use crate::support::files::{edit, snapshot};
use crate::support::hub::{Hub, Manners, SEEING};
use crate::support::images::{asking, base64, data_url, file, image_part, request_of, scores, seeing_model};
use crate::support::model::{copy_of, set_config, tiny};
use crate::support::{CHAT, Deltafin, MESSAGES, RESPONSES, TestServer, golden, items, repo, text, with};

const PLAIN: &str = "vision-images/plain.png";
const TWIN: &str = "vision-images/twin.png";
const TOWER_SHARD: &str = "model-00007-of-000007.safetensors";

fn seeing(flags: &[&str]) -> TestServer {
    TestServer::start(&[&["--model", &seeing_model()], flags].concat())
}

fn words(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn about(name: &str, question: &str) -> Value {
    asking(&[image_part(&data_url(&file(name))), words(question)])
}

fn assert_gives_golden(server: &TestServer, case: &Value) -> Vec<(Value, f64)> {
    let request = request_of(case);
    assert_eq!(server.post("/tokenize", &request).json("Tokens")["tokens"], case["prompt_ids"]);
    let steps = items(&case["greedy_ids"]).len();
    let reply = server.whole(CHAT, &with(&request, json!({"max_tokens": steps, "logprobs": true})));
    assert_eq!(used(&reply, "prompt_tokens"), items(&case["prompt_ids"]).len());
    // Its tokens are bytes.
    let found = scores(&reply);
    let expected = Vec::from_iter(items(&case["greedy_ids"]).iter().map(|id| json!([id])));
    assert_eq!(Vec::from_iter(found.iter().map(|(bytes, _)| bytes.clone())), expected, "{}", case["name"]);
    for ((_, ours), theirs) in found.iter().zip(items(&case["logprobs"])) {
        assert!((ours - theirs.as_f64().unwrap()).abs() <= 1e-4, "{}: {ours} should be {theirs}", case["name"]);
    }
    found
}

fn all_goldens(flags: &[&str]) -> Vec<Vec<(Value, f64)>> {
    let server = seeing(flags);
    let cases = golden("fixtures/vision-tiny.golden.json")["cases"].take();
    let mut all = Vec::from_iter(items(&cases).iter().map(|case| assert_gives_golden(&server, case)));

    let (model, poster) = (copy_of("fixtures/vision-tiny"), &golden("fixtures/image-kinds.golden.json")["case"]);
    let mut settings = golden("fixtures/vision-tiny/preprocessor_config.json");
    settings["media_proc_cfg"] = with(&settings["media_proc_cfg"], poster["limits"].clone());
    std::fs::write(model.path().join("preprocessor_config.json"), settings.to_string()).unwrap();
    let server = TestServer::start(&[&["--model", model.path().to_str().unwrap()], flags].concat());
    all.push(assert_gives_golden(&server, poster));
    all
}

#[test]
fn the_goldens_pass_with_the_same_bits_however_they_are_run() {
    let plain = all_goldens(&["--drafter=off", "--state-memory=0", "--state-disk=0"]);
    assert_eq!(all_goldens(&["--prefill-chunk=5", "--threads=3", "--drafter=lookup", "--draft-width=6"]), plain);
    assert_eq!(all_goldens(&["--isa=scalar"]), plain);
}

#[test]
#[ignore = "needs a Metal or Vulkan device"]
fn on_gpu_the_goldens_have_the_processors_bits() {
    assert_eq!(all_goldens(&[crate::portable::DEVICE]), all_goldens(&crate::portable::FLUSHING));
}

#[test]
fn every_api_and_run_give_the_model_the_same_prompt() {
    let (server, bytes) = (seeing(&["--reasoning-effort=none"]), file(PLAIN));
    let call = json!({"id": "a", "type": "function", "function": {"name": "shot", "arguments": "{}"}});
    let url = data_url(&bytes);
    let chat = json!({"max_tokens": 4, "messages": [
        {"role": "user", "content": [image_part(&url), words("What?")]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [words("ok"), image_part(&url)]},
    ]});
    let tokens = used(&server.whole(CHAT, &chat), "prompt_tokens");

    let (part, said) = (json!({"type": "input_image", "image_url": url, "detail": "high"}), "input_text");
    let input = json!({"max_output_tokens": 4, "input": [
        {"role": "user", "content": [part, {"type": said, "text": "What?"}]},
        {"type": "function_call", "call_id": "a", "name": "shot", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": said, "text": "ok"}, part]},
    ]});
    let answer = server.post(RESPONSES, &input);
    assert_eq!(answer.header("x-deltafin-no-effect"), Some("detail"));
    let response = answer.json("Response");
    assert_eq!(response["usage"]["input_tokens_details"]["cached_tokens"], tokens);
    let next = json!({"previous_response_id": response["id"], "input": "More", "max_output_tokens": 1});
    let cached =
        server.post(RESPONSES, &next).json("Response")["usage"]["input_tokens_details"]["cached_tokens"].take();
    assert!(cached.as_u64() > Some(tokens as u64 - 40), "{cached}");

    let block =
        json!({"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": base64(&bytes)}});
    let messages = json!({"max_tokens": 4, "messages": [
        {"role": "user", "content": [block, words("What?")]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "shot", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [words("ok"), block]}]},
    ]});
    assert_eq!(server.post("/v1/messages/count_tokens", &messages).json("MessageTokens")["input_tokens"], tokens);
    assert_eq!(server.post(MESSAGES, &messages).json("MessageReply")["usage"]["cache_read_input_tokens"], tokens);

    let path = repo("fixtures").join(PLAIN);
    let flags =
        ["--json", "--reasoning-effort=none", "--max-new=6", "--prompt=What?", "--image", path.to_str().unwrap()];
    let report = Deltafin::run(&[&["--model", &seeing_model()], &flags[..]].concat()).json();
    let served = scores(&server.whole(CHAT, &about(PLAIN, "What?")));
    let from_run = items(&report["logprobs"]).iter().map(|score| score.as_f64().unwrap() as f32);
    assert_eq!(Vec::from_iter(from_run), Vec::from_iter(served.iter().map(|(_, score)| *score as f32)));
    let tokenized = Deltafin::new(&["tokenize", "--model", &seeing_model()]).stdin(&about(PLAIN, "What?").to_string());
    assert_eq!(tokenized.json()["tokens"], report["prompt_ids"]);
}

#[test]
fn an_image_is_known_by_its_pixels_also_after_a_restart() {
    let (root, cold) = (tempfile::tempdir().unwrap(), seeing(&["--state-memory=0", "--state-disk=0"]));
    let start = || TestServer::at(root.path(), &["--model", &seeing_model()]);
    let ask = |server: &TestServer, request: &Value| {
        let reply = server.whole(CHAT, request);
        assert_eq!(scores(&reply), scores(&cold.whole(CHAT, request)));
        (used(&reply, "cached_tokens"), scores(&reply))
    };
    let ids = cold.post("/tokenize", &about(PLAIN, "What?")).json("Tokens")["tokens"].take();
    let [before_image, after_image] = [274, 276].map(|marker| items(&ids).iter().position(|id| id == marker).unwrap());

    let mut server = start();
    let (_, of_plain) = ask(&server, &about(PLAIN, "What?"));
    let (cached, of_twin) = ask(&server, &about(TWIN, "What?"));
    assert!(cached <= before_image && of_plain != of_twin);
    assert_eq!(ask(&server, &about(PLAIN, "And why is that?")).0, after_image + 1);
    server.process.signal(rustix::process::Signal::TERM);
    server.process.exit_code();

    let server = start();
    let turn = continued(
        &about(TWIN, "What?"),
        &[json!({"role": "assistant", "content": "A wave."}), json!({"role": "user", "content": "And now?"})],
    );
    let read = || server.get("/status").json("Status")["drives"][0]["bytes_read"].as_u64().unwrap();
    ask(&server, &asking(&[words(&String::from_iter((32..127u8).map(char::from)).repeat(4))]));
    let before = read();
    assert!(ask(&server, &turn).0 > after_image);
    assert_eq!(read(), before, "the tower was read");
}

#[test]
fn requests_with_and_without_images_share_passes() {
    let (server, cold) = (seeing(&["--sampling", "--temperature=0"]), seeing(&["--state-memory=0", "--state-disk=0"]));
    let preamble = words(&"A long and shared preamble. ".repeat(9));
    let request = |name: &str| asking(&[preamble.clone(), image_part(&data_url(&file(name))), words("What?")]);
    let mut requests = Vec::from([PLAIN, TWIN, "vision-images/large.png", PLAIN].map(request));
    requests.push(asking(&[preamble.clone(), words("Nothing.")]));
    std::thread::scope(|clients| {
        for request in &requests {
            clients.spawn(|| {
                let reply = server.whole(CHAT, &with(request, json!({"n": 2, "temperature": 1, "top_k": 1})));
                assert_eq!(reply["choices"][0]["logprobs"], reply["choices"][1]["logprobs"]);
                assert_eq!(scores(&reply), scores(&cold.whole(CHAT, request)));
            });
        }
    });
}

#[test]
fn urls_as_clients_write_them_are_taken_and_nothing_is_fetched_or_opened() {
    let (server, encoded) = (seeing(&[]), base64(&file("vision-images/dot.png")[..]));
    let ask = |part: Value| server.post(CHAT, &asking(&[part]));
    let expected = scores(&ask(image_part(&format!("data:image/png;base64,{encoded}"))).json("ChatCompletion"));
    let broken = Vec::from_iter(encoded.as_bytes().chunks(19).map(|line| str::from_utf8(line).unwrap())).join("\r\n");
    for part in [
        image_part(&format!("data:application/octet-stream;base64,{broken}\n")),
        image_part(&format!("DATA:image/jpg;name=a.jpg;BASE64,{}", encoded.trim_end_matches('='))),
        json!({"type": "image_url", "image_url": format!("data:;base64,{encoded}")}),
    ] {
        assert_eq!(scores(&ask(part).json("ChatCompletion")), expected);
    }

    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let path = repo("fixtures").join(PLAIN).display().to_string();
    let jpeg = file("image-kinds/progressive.jpg");
    let mut spoilt = file(PLAIN);
    spoilt[3000] ^= 1;
    for (url, cause) in [
        (format!("http://{}/a.png", listener.local_addr().unwrap()), "no URL is fetched"),
        (format!("file://{path}"), "no file opened"),
        (path, "no file opened"),
        ("data:image/png;base64,*".into(), "not valid base64"),
        (data_url(b"<svg/>"), "not a PNG, JPEG, WebP or GIF"),
        (data_url(&jpeg[..jpeg.len() - 9]), "damaged JPG image: it is cut short"),
        (data_url(&spoilt), "damaged PNG"),
    ] {
        let error = ask(image_part(&url)).error(400);
        assert!(text(&error["message"]).contains(cause), "{error}");
        assert!(text(&error["param"]).starts_with("messages[0].content[0]"), "{error}");
    }
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
    let in_system =
        json!({"input": [{"role": "system", "content": [{"type": "input_image", "image_url": data_url(&jpeg)}]}]});
    assert!(text(&server.post(RESPONSES, &in_system).error(400)["message"]).contains("only a user or a tool"));
}

#[test]
fn an_oversized_image_is_refused_from_its_header() {
    let server = seeing(&["--memory=400M", "--context=130", "--response-memo-bytes=1M"]);
    let sized = |side: u16| {
        let mut gif = file("image-kinds/animated.gif");
        gif[6..10].copy_from_slice(&side.to_le_bytes().repeat(2));
        asking(&[image_part(&data_url(&gif))])
    };
    let large = image_part(&data_url(&file("vision-images/large.png")));
    for (request, cause) in [
        (sized(65_535), "65535 x 65535 pixels, and the limits are"),
        (sized(9000), "raise --memory"),
        (sized(2000), "raise --memory"),
        (asking(&[large.clone(), large]), "maximum context length is 130"),
    ] {
        let error = server.post(CHAT, &request).error(400);
        assert!(text(&error["message"]).contains(cause), "{error}");
    }
    server.whole(CHAT, &sized(900));
    #[cfg(target_os = "linux")]
    assert!(server.process.peak_memory() < 120 << 20);
}

#[test]
fn without_a_usable_tower_text_works_and_an_image_is_told_why() {
    type Damage = fn(&Path);
    let damages: [(Damage, &str); 5] = [
        (|model| std::fs::remove_file(model.join("preprocessor_config.json")).unwrap(), "put preprocessor_config.json"),
        (|model| std::fs::remove_file(model.join(TOWER_SHARD)).unwrap(), "is missing"),
        (|model| edit(model.join(TOWER_SHARD), |bytes| bytes.truncate(30_000)), "is truncated"),
        (|model| set_config(model, "/vision_config/norm_type", json!("layernorm")), "`vision_config.norm_type`"),
        (|model| set_config(model, "/vision_config/vt_num_hidden_layers", json!(2)), "has no place"),
    ];
    let expected = scores(&seeing(&[]).whole(CHAT, &asking(&[words("Hi")])));
    for (damage, cause) in damages {
        let model = copy_of("fixtures/vision-tiny");
        damage(model.path());
        let server = TestServer::start(&["--model", model.path().to_str().unwrap()]);
        assert_eq!(scores(&server.whole(CHAT, &asking(&[words("Hi")]))), expected);
        let error = server.post(CHAT, &about(PLAIN, "What?")).error(400);
        assert!(text(&error["message"]).contains(cause), "{error}");
    }
    for (model, cause) in [("k3-mini".into(), "has no vision tower"), (tiny(), "is not installed")] {
        let path = repo("fixtures").join(PLAIN);
        assert!(
            Deltafin::run(&["--model", &model, "--prompt=Hi", "--image", path.to_str().unwrap()])
                .fails()
                .contains(cause)
        );
    }
}

#[test]
fn setup_tops_up_an_install_with_the_tower_and_fetches_nothing_else() {
    let expected = scores(&seeing(&[]).whole(CHAT, &about(PLAIN, "What?")));
    for mode in ["--full", "--stream"] {
        let hub = Hub::start(Manners { lacks: Some("preprocessor_config.json"), ..Manners::default() });
        let root = tempfile::tempdir().unwrap();
        let serve = || TestServer::from(hub.command(root.path(), &["serve", "--port=0", "--model", SEEING]));
        hub.command(root.path(), &["setup", mode, "--model", SEEING]).succeeds();
        let server = serve();
        server.whole(CHAT, &asking(&[words("Hi")]));
        let error = server.post(CHAT, &about(PLAIN, "What?")).error(400);
        assert!(text(&error["message"]).contains("run `deltafin setup --model test/seeing`"), "{error}");
        drop(server);

        let before = snapshot(&root.path().join("models"));
        *hub.manners() = Manners::default();
        assert!(hub.command(root.path(), &["setup", "--model", SEEING]).succeeds().0.contains("the vision tower only"));
        let is_of_the_tower =
            |request: &String| ["preprocessor", "00006-of", "00007-of"].iter().any(|name| request.contains(name));
        assert!(hub.manners().requests.iter().all(is_of_the_tower), "{mode}");
        let after = snapshot(&root.path().join("models"));
        assert!(before.keys().all(|path| after.contains_key(path)));
        assert_eq!(scores(&serve().whole(CHAT, &about(PLAIN, "What?"))), expected, "{mode}");
        hub.command(root.path(), &["setup", "--check", "--model", SEEING]).succeeds();

        let fresh = tempfile::tempdir().unwrap();
        hub.command(fresh.path(), &["setup", mode, "--model", SEEING]).succeeds();
        assert!(hub.command(fresh.path(), &["doctor", "--model", SEEING]).succeeds().0.contains("ok       images"));
    }
}
