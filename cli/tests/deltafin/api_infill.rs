//! `/infill`, and a completion's `suffix`.

use serde_json::{Value, json};

use crate::support::chats::{source_file, used};
use crate::support::model::copy_of;
use crate::support::{COMPLETIONS, INFILL, TestServer, text, with};

fn fibonacci() -> Value {
    json!({"input_prefix": "def fibonacci(n):\n", "prompt": "", "input_suffix": "\nprint(1)\n", "n_predict": 48})
}

#[test]
fn without_tokens_for_it_the_prefix_is_continued_and_the_suffix_is_named() {
    let server = TestServer::start(&[]);
    let completion =
        server.post(COMPLETIONS, &json!({"prompt": "def fibonacci(n):\n", "suffix": "x", "max_tokens": 48}));
    assert_eq!(completion.header("x-deltafin-no-effect"), Some("suffix"));
    let expected = completion.json("Completion")["choices"][0]["text"].take();
    let answer =
        server.post(INFILL, &with(&fibonacci(), json!({"response_fields": ["content", "timings/predicted_n", ""]})));
    assert_eq!(answer.header("x-deltafin-no-effect"), Some("input_suffix"));
    assert_eq!(answer.text(), format!(r#"{{"content":{expected},"timings/predicted_n":48}}"#));

    let mut stream = server.post(INFILL, &with(&fibonacci(), json!({"stream": true})));
    let pieces = Vec::from_iter(std::iter::from_fn(|| stream.event()).map(|data| data.parse::<Value>().unwrap()));
    assert_eq!(String::from_iter(pieces.iter().map(|piece| text(&piece["content"]))), expected);
    assert_eq!(pieces.iter().position(|piece| piece["stop"] == true), Some(pieces.len() - 1));
}

#[test]
fn a_line_that_is_indented_less_or_comes_late_ends_the_text() {
    let server = TestServer::start(&["--response-memo-entries=0"]);
    let content = |extra| server.whole(INFILL, &with(&fibonacci(), extra))["content"].take();
    assert_eq!(
        content(json!({"n_indent": 4})),
        "    a, b = 0, 1\n    for _ in range(n):\n        a, b = b, a + b\n    return a\n"
    );
    assert_eq!(content(json!({"n_indent": 5})), "    a, b = 0, 1\n");
    assert_eq!(content(json!({"t_max_predict_ms": 0.5})), "    a, b = 0, 1\n");
}

#[test]
fn warmed_chunks_serve_wherever_the_cursor_is() {
    let server = TestServer::start(&[]);
    let extra = json!({"input_extra": [{"filename": "a.py", "text": source_file(30)}]});
    let warm = server.whole(INFILL, &with(&extra, json!({"n_predict": 0, "prompt": ""})));
    let reply = server.whole(INFILL, &with(&fibonacci(), extra));
    assert!(warm["content"] == "" && reply["tokens_cached"] == warm["tokens_evaluated"], "{warm} {reply}");
    assert_eq!(server.whole(INFILL, &json!({"n_predict": 1}))["tokens_predicted"], 1);
}

#[test]
fn a_model_with_tokens_for_it_is_shown_the_suffix() {
    let model = copy_of("mini/qwen-mini");
    let path = model.path().join("tokenizer.json");
    let mut tokenizer: Value = std::fs::read_to_string(&path).unwrap().parse().unwrap();
    let added = tokenizer["added_tokens"].as_array_mut().unwrap();
    for name in ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"] {
        if !added.iter().any(|token| token["content"] == name) {
            let id = added.last().unwrap()["id"].as_u64().unwrap() + 1;
            added.push(with(&added[0], json!({"id": id, "content": name})));
        }
    }
    std::fs::write(path, tokenizer.to_string()).unwrap();
    let server = TestServer::start(&["--model", model.path().to_str().unwrap()]);
    let reply =
        server.whole(COMPLETIONS, &json!({"prompt": "a = ", "suffix": "\nb = 2", "echo": true, "max_tokens": 0}));
    assert_eq!(reply["choices"][0]["text"], "<|fim_prefix|>a = <|fim_suffix|>\nb = 2<|fim_middle|>");
    let filled = server.post(INFILL, &json!({"input_prefix": "a = ", "input_suffix": "\nb = 2", "n_predict": 0}));
    assert_eq!(filled.header("x-deltafin-no-effect"), None);
    assert_eq!(filled.json("Infill")["tokens_evaluated"], used(&reply, "prompt_tokens"));
}
