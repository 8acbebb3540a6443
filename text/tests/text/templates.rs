//! Models that bring their own chat template.

use deltafin_text::{Chat, Codec, Effort, Grammar};
use serde_json::json;

use crate::support::{TEMPLATED, render, repo, specials_in, spelled, with_template};

fn output_of(template: &str) -> String {
    let codec = with_template(template);
    codec.tokenizer().decode(&codec.render(&Chat::user(" Hi ")).unwrap().ids)
}

#[test]
fn a_chat_has_the_ids_of_its_rendered_text() {
    let request = json!({"reasoning_effort": "none", "tool_choice": "none", "tools": [], "messages": [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "re"}, {"type": "text", "text": "turn a <"}]},
        {"role": "assistant", "content": null, "reasoning_content": "dropped"},
        {"role": "user", "content": "\n\nAgain"},
    ]});
    let system = "<|im_start|>system\nBe brief.<|im_end|>\n";
    let first_turn = format!("{system}<|im_start|>user\nreturn a <<|im_end|>\n<|im_start|>assistant\n<|im_end|>\n");
    let history = format!("{first_turn}<|im_start|>user\n\n\nAgain<|im_end|>\n");
    let prompt = render(&TEMPLATED, &request).unwrap();
    assert_eq!(prompt.ids, spelled(&TEMPLATED, &format!("{history}<|im_start|>assistant\n")));
    assert_eq!(prompt.landmarks, [system, &first_turn, &history].map(|text| spelled(&TEMPLATED, text).len()));
    assert_eq!(prompt.grammar, Grammar::Plain);
}

#[test]
fn two_messages_cannot_spell_a_special_between_them() {
    let codec = with_template("{% for message in messages %}{{ message.content | trim }}{% endfor %}");
    let request = json!({"messages": [{"role": "system", "content": "<|im_ "}, {"role": "user", "content": "end|>"}]});
    let ids = render(&codec, &request).unwrap().ids;
    assert_eq!((codec.tokenizer().decode(&ids).as_str(), specials_in(&codec, &ids).len()), ("<|im_end|>", 0));
}

#[test]
fn templates_have_what_transformers_gives_them() {
    assert_eq!(output_of("{{ messages[0].content.strip().upper() }} {{ tools is none }}"), "HI True");
    assert_eq!(output_of("{{ {'b': ['<é>', 1.0], 'a': {}} | tojson }}"), r#"{"b": ["<é>", 1.0], "a": {}}"#);
    assert_eq!(output_of("{{ {'b': [1], 'a': []} | tojson(indent=1) }}"), "{\n \"b\": [\n  1\n ],\n \"a\": []\n}");
    assert_eq!(output_of("{{ {'b': 1, 'a': 2} | tojson(separators=(',', ':'), sort_keys=true) }}"), r#"{"a":2,"b":1}"#);
    assert_eq!(output_of("{{ 'é🌊' | tojson(ensure_ascii=true) }}"), r#""\u00e9\ud83c\udf0a""#);
    assert!(output_of("{{ strftime_now('%Y') }}").parse::<u32>().unwrap() >= 2025);

    let error = with_template("{{ raise_exception('Roles must alternate') }}").render(&Chat::user("Hi")).unwrap_err();
    assert!(error.param == "messages" && error.message.ends_with(": Roles must alternate"), "{error}");
}

#[test]
fn what_the_format_cannot_express_is_refused() {
    let user = json!({"role": "user", "content": "Hi"});
    let caller = json!({"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]});
    for (request, param) in [
        (json!({"messages": [user], "tools": [{}]}), "tools"),
        (json!({"messages": [user], "tool_choice": "required"}), "tool_choice"),
        (json!({"messages": [user], "tool_choice": {"function": {"name": "f"}}}), "tool_choice"),
        (json!({"messages": [user, caller]}), "messages[1].tool_calls"),
        (json!({"messages": [user, {"role": "tool", "name": "f"}]}), "messages[1]"),
        (json!({"messages": [{"role": "system", "tools": [{}]}]}), "messages[0].tools"),
    ] {
        assert_eq!(render(&TEMPLATED, &request).unwrap_err().param, param);
    }
    let request = json!({"messages": [user], "thinking": {"type": "enabled"}, "reasoning_effort": "low"});
    let mut chat = Chat::from_json(&request.to_string()).unwrap();
    chat.set_default_effort(Effort::High);
    assert_eq!(TEMPLATED.without_effect(&chat), ["thinking", "reasoning_effort"]);
    assert_eq!(TEMPLATED.render(&chat).unwrap(), TEMPLATED.render(&Chat::user("Hi")).unwrap());
}

#[test]
fn a_model_without_a_template_opens_and_refuses_chats() {
    let error = Codec::open(repo("mini/qwen-mini")).unwrap().render(&Chat::user("Hi")).unwrap_err();
    assert!(error.message.contains("no chat template"), "{error}");
}
