//! Tools and thinking with models that bring their own template.

use serde_json::json;

use crate::support::apis::{CHAT_APIS, Conversation, weather_function};
use crate::support::model::from_environment;
use crate::support::scripted::{CUE, Scripted};
use crate::support::{CHAT, TestServer, with};

/// In the manner of Qwen3's.
const TEMPLATE: &str = r#"
{%- if tools %}{{ '<|im_start|>system\n' + tools | tojson + '<|im_end|>\n' }}{% endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls %}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' + call.function.arguments | tojson + '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
{%- if add_generation_prompt and enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}"#;
const CALL: &str = "<tool_call>\n{\"name\": \"get_weather\", \"arguments\": {\"city\": \"Oslo\"}}\n</tool_call>";

#[test]
fn a_template_model_thinks_calls_and_uses_the_result_in_every_api() {
    let call = format!("<think>\nLook it up.\n</think>\n\n{CALL}<|im_end|>");
    let model = Scripted::templated(TEMPLATE, "<|im_start|>assistant\n", [&call, "It is cold.<|im_end|>"]);
    let server = model.serve(&[]);
    for (path, streams, is_strict) in CHAT_APIS.into_iter().flat_map(|path| [(path, false, false), (path, true, true)])
    {
        let mut chat = Conversation::new(path, None, &[with(&weather_function(), json!({"strict": is_strict}))]);
        let first = chat.say("Weather?").ask(&server, streams);
        assert_eq!((first.reasoning.as_str(), first.text.as_str()), ("Look it up.", ""));
        assert_eq!(first.calls, [("get_weather".into(), json!({"city": "Oslo"}))]);
        assert_eq!(chat.give_result(CUE).ask(&server, streams).text, "It is cold.");
    }
    let ask = |extra| {
        let mut chat = Conversation::new(CHAT, None, &[weather_function()]);
        chat.body = with(&chat.body, extra);
        chat.say("Weather?").ask(&server, false)
    };
    assert!(ask(json!({"tool_choice": "none", "max_tokens": 60})).calls.is_empty());
    let hurried = ask(json!({"thinking_budget": 2}));
    assert!(hurried.reasoning.len() < "Look it up.".len() && hurried.calls.len() == 1, "{hurried:?}");
    let direct = ask(json!({"reasoning_effort": "none"}));
    assert!(direct.reasoning.is_empty() && direct.calls.len() == 1, "{direct:?}");
}

#[test]
fn reasoning_may_mention_a_calls_tag_and_a_template_that_always_thinks_can_be_told_not_to() {
    let script = "No need for <tool_call> here.\n</think>\n\nFine.<|im_end|>";
    let template = format!("{}{{{{ '<think>\\n' }}}}", TEMPLATE.rsplit_once('\n').unwrap().0);
    let model = Scripted::templated(&template, "<|im_start|>assistant\n<think>\n", [script, "Unused."]);
    let server = model.serve(&[]);
    let ask = |extra| {
        let mut chat = Conversation::new(CHAT, None, &[with(&weather_function(), json!({"strict": true}))]);
        chat.body = with(&chat.body, extra);
        chat.say("Weather?").ask(&server, false)
    };
    for choice in ["auto", "none"] {
        let reply = ask(json!({"tool_choice": choice}));
        assert_eq!((&*reply.reasoning, &*reply.text), ("No need for <tool_call> here.", "Fine."));
    }
    assert_eq!(ask(json!({"reasoning_effort": "none", "max_tokens": 20})).reasoning, "");
}

#[test]
#[ignore = "needs DELTAFIN_GRANITE"]
fn granite_calls_a_tool_and_uses_its_result_in_every_api() {
    let server = TestServer::start(&["--model", &from_environment("DELTAFIN_GRANITE"), "--max-tokens=80"]);
    for (path, system) in CHAT_APIS.into_iter().flat_map(|path| [(path, None), (path, Some("You are a travel agent."))])
    {
        let mut chat = Conversation::new(path, system, &[weather_function()]);
        let call = chat.say("What's the weather in Oslo?").ask(&server, true);
        assert_eq!(call.calls, [("get_weather".into(), json!({"city": "Oslo"}))], "{call:?}");
        let answer = chat.give_result(r#"{"temperature": 17, "condition": "foggy"}"#).ask(&server, false);
        assert!(answer.text.contains("17") && answer.text.contains("fog"), "{answer:?}");
    }
    let mut function = weather_function();
    function["parameters"]["properties"]["city"]["enum"] = json!(["OSL", "BGO"]);
    let mut chat = Conversation::new(CHAT, None, &[function]);
    chat.body["tool_choice"] = "required".into();
    let forced = chat.say("Tell me a joke about Oslo.").ask(&server, false);
    assert!(["OSL", "BGO"].contains(&forced.calls[0].1["city"].as_str().unwrap()) && forced.text.is_empty());
}
