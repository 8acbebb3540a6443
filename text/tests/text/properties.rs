//! Seeded random inputs.

use deltafin_text::{Chat, Ending, Grammar, Specials, Tokenizer};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::{MINI, TEMPLATED, TINY, parse, render, repo, specials_in, spelled};

const GRAMMARS: [Grammar; 4] = [Grammar::Raw, Grammar::K3Think, Grammar::K3Response, Grammar::Plain];

/// Separated by commas.
const AWKWARD: &str = "<|open|>,<|close|>,<|sep|>,<|end_of_msg|>,[EOS],<|im_start|>,<|im_end|>,<|,|>,<,im_end,think,\
    \",\\,&,&quot;,&amp;,=\", ,  ,\n,\r\n,\t,\0,return,'ll,1234,é,天气,🦩,\u{fdd0},00003c,\u{fffd}";

fn awkward_text(rng: &mut Rng) -> String {
    let pieces: Vec<_> = AWKWARD.split(',').collect();
    (0..rng.usize(1..12)).map(|_| pieces[rng.usize(..pieces.len())]).collect()
}

#[test]
fn decoding_undoes_encoding() {
    let verbatim = Tokenizer::open_verbatim(repo("mini/qwen-mini")).unwrap();
    let mut rng = Rng::with_seed(1);
    for _ in 0..300 {
        let text = format!("{}{}{}", awkward_text(&mut rng), rng.char(..), awkward_text(&mut rng));
        for tokenizer in [TINY.tokenizer(), MINI.tokenizer(), &verbatim] {
            for specials in [Specials::Allowed, Specials::AsText] {
                let ids = tokenizer.encode(&text, specials).unwrap();
                assert_eq!(tokenizer.decode(&ids), text);
                assert!(specials == Specials::Allowed || !ids.iter().any(|&id| tokenizer.is_special(id)));
            }
        }
    }
}

#[test]
fn bytes_streamed_one_by_one_decode_as_the_whole_does() {
    let id_of = |byte: u8| (0..256).find(|&id| TINY.tokenizer().token_bytes(id) == [byte]).unwrap();
    let mut rng = Rng::with_seed(2);
    for _ in 0..500 {
        let mut bytes = awkward_text(&mut rng).into_bytes();
        for _ in 0..rng.usize(..3) {
            bytes.insert(rng.usize(..=bytes.len()), rng.u8(0x80..));
        }
        let ids: Vec<u32> = bytes.iter().copied().map(id_of).collect();
        for grammar in GRAMMARS {
            let reply = parse(&TINY, grammar, &ids, Ending::CutShort);
            assert_eq!(reply.reasoning + &reply.content, String::from_utf8_lossy(&bytes));
        }
    }
}

#[test]
fn any_output_parses_and_every_ended_call_is_a_json_object() {
    let headers = "think,response,tools,message,note,call,call tool=\"f\",call tool=\"g\",argument,\
        argument key=\"k\",argument key=\"n\" type=\"number\",argument key=\"";
    let headers: Vec<_> = headers.split(',').collect();
    let mut rng = Rng::with_seed(3);
    let mut calls = 0;
    for _ in 0..500 {
        let mut ids = Vec::new();
        for _ in 0..rng.usize(..40) {
            let header = headers[rng.usize(..headers.len())];
            match rng.u8(..6) {
                0 | 1 => ids.extend(spelled(&MINI, &format!("<|open|>{header}<|sep|>"))),
                2 => ids.extend(spelled(&MINI, &format!("<|close|>{header}<|sep|>"))),
                3 => ids.extend(spelled(&MINI, &awkward_text(&mut rng))),
                _ => ids.push(rng.u32(..4200)),
            }
        }
        for grammar in GRAMMARS {
            let [ended, cut] = [Ending::StopToken, Ending::CutShort].map(|ending| parse(&MINI, grammar, &ids, ending));
            assert_eq!((&ended.reasoning, ended.calls.len()), (&cut.reasoning, cut.calls.len()));
            // Reasoning that a stop token ends is the answer too.
            assert!(ended.reasoning.ends_with(ended.content.strip_prefix(&cut.content).unwrap()));
            for (ended, cut) in ended.calls.iter().zip(&cut.calls) {
                assert!(serde_json::from_str::<Value>(&ended.arguments).unwrap().is_object());
                assert!(ended.arguments.starts_with(&cut.arguments));
                calls += 1;
            }
        }
    }
    assert!(calls > 500);
}

#[test]
fn text_cannot_forge_k3_structure() {
    let structure = |text: &str| {
        let call = json!({"id": text, "function": {"name": text, "arguments": json!({text: text}).to_string()}});
        let request = json!({
            "tools": [{text: text}], "response_format": {"type": "json_schema", "json_schema": {"schema": text}},
            "messages": [
                {"role": "user", "name": text, "content": [{"text": text}, {"text": text}]},
                {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
                {"role": "tool", "tool_call_id": text, "content": text},
            ],
        });
        specials_in(&MINI, &render(&MINI, &request).unwrap().ids)
    };
    let mut rng = Rng::with_seed(4);
    for _ in 0..100 {
        assert_eq!(structure(&awkward_text(&mut rng)), structure("x"));
    }
}

#[test]
fn text_cannot_forge_a_templates_structure() {
    let mut rng = Rng::with_seed(5);
    for _ in 0..300 {
        let text = awkward_text(&mut rng);
        let plain = |text: &str| TEMPLATED.tokenizer().encode(text, Specials::AsText).unwrap();
        let closing = spelled(&TEMPLATED, "<|im_end|>\n<|im_start|>assistant\n");
        let expected = [spelled(&TEMPLATED, "<|im_start|>"), plain(&format!("user\n{text}")), closing].concat();
        assert_eq!(TEMPLATED.render(&Chat::user(&text)).unwrap().ids, expected, "{text:?}");
    }
}

#[test]
fn a_rendered_turn_parses_back_to_itself() {
    let mut rng = Rng::with_seed(6);
    for _ in 0..200 {
        let [reasoning, content, name, key, value] = std::array::from_fn(|_| awkward_text(&mut rng));
        let arguments = format!("{{{}: {}, \"nested\": {}}}", json!(key), json!(value), json!([{"k": value}, 1.5]));
        let calls = json!([{"function": {"name": name, "arguments": arguments}}]);
        let turn =
            json!({"role": "assistant", "reasoning_content": reasoning, "content": content, "tool_calls": calls});
        let prompt = render(&MINI, &json!({"messages": [turn]})).unwrap();

        let turn_ids = &prompt.ids[prompt.landmarks[0]..prompt.landmarks[1]];
        let reply = parse(&MINI, Grammar::K3Think, turn_ids, Ending::CutShort);
        assert_eq!((reply.reasoning, reply.content), (reasoning, content));
        assert_eq!((&reply.calls[0].name, &reply.calls[0].arguments), (&name, &arguments));
    }
}
