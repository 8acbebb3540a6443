//! Whatever a model would rather say, a guided reply fits its schema.

use deltafin_text::{Chat, ChatError, Codec, Ending, Guide, Reply};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::markup::{GRANITE, QWEN};
use crate::support::{CHATML, MINI, TINY, spelled, with_template};

/// Types as Pydantic and Zod write them, each with a value that it must allow.
fn everyday_types() -> Vec<(Value, Value)> {
    let tagged = |tag: &str| json!({"type": "object", "properties": {"kind": {"const": tag}}, "required": ["kind"]});
    let map = |names| json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "boolean"}});
    vec![
        (json!({"type": "string", "description": "Any."}), json!("a \"b\"\n\\")),
        (json!({"type": "string", "maxLength": 3}), json!("\"\n\\")),
        (json!({"enum": ["a\"b", "c\nd", 7, null]}), json!("c\nd")),
        (json!({"type": "string", "pattern": "^[a-c]{2}$", "deprecated": true}), json!("ab")),
        (json!({"type": "string", "format": "date"}), json!("2026-12-29")),
        (json!({"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX}), json!(-9_000_000_000_000_000_000i64)),
        (json!({"type": "integer", "minimum": 0, "maximum": u64::MAX}), json!(9_000_000_000_000_000_000i64)),
        (json!({"type": "integer", "exclusiveMinimum": 0, "maximum": 9_007_199_254_740_991u64}), json!(1)),
        (json!({"type": "number", "minimum": f64::MIN, "maximum": f64::MAX}), json!(-2.5)),
        (json!({"anyOf": [{"type": "boolean"}, {"type": "null"}], "default": null}), json!(null)),
        (json!({"type": "integer", "minimum": 0, "maximum": i64::MAX}), json!(i64::MAX)),
        (json!({"anyOf": [{"not": {}}, {"const": 1}]}), json!(1)),
        (
            json!({"type": "array", "items": {"$ref": "#/$defs/Colour"}, "maxItems": 2, "uniqueItems": false}),
            json!(["red"]),
        ),
        (
            json!({"type": "array", "items": [{"const": 1}, {"type": "null"}], "additionalItems": false}),
            json!([1, null]),
        ),
        (
            json!({"oneOf": [{"$ref": "#/$defs/Boat"}, tagged("bus")], "discriminator": {"propertyName": "kind"}}),
            json!({"kind": "boat"}),
        ),
        (map(json!({"type": "string"})), json!({"a": true})),
        (map(json!({"$ref": "#/$defs/Colour"})), json!({"red": true})),
        (map(json!({"type": "string", "pattern": "^x.$"})), json!({"xy": true})),
        (json!({"anyOf": [{"$ref": "#"}, {"const": 0}]}), json!({"value": 0})),
    ]
}

fn holding(value: &Value) -> Value {
    let boat = json!({"type": "object", "properties": {"kind": {"const": "boat"}}, "required": ["kind"]});
    json!({
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {"value": value, "note": {"type": "integer", "minimum": 1, "maximum": 3}},
        "required": ["value"],
        "additionalProperties": false,
        "$defs": {"Colour": {"type": "string", "enum": ["red", "blue"]}, "Boat": boat},
    })
}

fn chat(extra: Value) -> Chat {
    let mut request = json!({"messages": [{"role": "user", "content": "Go."}], "reasoning_effort": "none"});
    request.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    Chat::from_json(&request.to_string()).unwrap()
}

fn formatted(schema: &Value, strict: bool) -> Chat {
    chat(json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}}))
}

fn calling(schema: &Value, choice: &str) -> Chat {
    chat(json!({"tools": [{"function": {"name": "f", "parameters": schema, "strict": true}}], "tool_choice": choice}))
}

fn guide(codec: &Codec, chat: &Chat) -> Result<Guide, ChatError> {
    codec.guide(chat).map(Option::unwrap)
}

fn takes(mut guide: Guide, ids: &[u32]) -> bool {
    ids.iter().all(|&id| guide.is_over() || guide.allows(id) && guide.push(id).is_ok()) && guide.is_over()
}

/// A reply of random tokens that lean to ending things, if it comes to an end.
fn babble(codec: &Codec, chat: &Chat, random: &mut Rng) -> Option<Reply> {
    let mut guide = guide(codec, chat).unwrap();
    let mut parser = guide.parser(codec.render(chat).unwrap().grammar);
    let mut deltas = Vec::new();
    let vocab = codec.tokenizer().vocab_size() as u32;
    let is_ending =
        |id| codec.tokenizer().is_special(id) || matches!(codec.tokenizer().token_bytes(id), [b'"' | b'}' | b']']);
    for _ in 0..400 {
        let lean = if random.u8(..3) == 0 { 1.0 } else { 0.0 };
        let mut logits = Vec::from_iter((0..vocab).map(|id| random.f32() + if is_ending(id) { lean } else { 0.0 }));
        guide.mask(&mut logits).unwrap();
        let other = random.u32(..vocab);
        assert_eq!(guide.allows(other), logits[other as usize].is_finite());
        let id = (0..vocab).max_by(|&a, &b| logits[a as usize].total_cmp(&logits[b as usize])).unwrap();
        assert!(guide.forced().first().is_none_or(|&forced| forced == id));
        guide.push(id).unwrap();
        parser.push(id, &mut deltas);
        if guide.is_over() {
            parser.finish(Ending::StopToken, &mut deltas);
            let mut reply = Reply::default();
            deltas.iter().for_each(|delta| reply.absorb(delta));
            return Some(reply);
        }
    }
    None
}

#[test]
fn answers_and_forced_calls_fit_everyday_types_in_every_format() {
    let codecs =
        [MINI.clone(), with_template(&format!("{QWEN}{CHATML}")), with_template(&format!("{GRANITE}{CHATML}"))];
    let random = &mut Rng::with_seed(14);
    let tied = json!({"anyOf": [{"properties": {"a": {"const": 1}}, "required": ["a"]}], "type": "object"});
    for schema in everyday_types().iter().map(|(own, _)| holding(own)).chain([tied]) {
        let validator = jsonschema::validator_for(&schema).unwrap();
        let assert_fits = |json: &str| assert!(validator.is_valid(&json.parse().expect(json)), "{json} for {schema}");
        for codec in &codecs {
            let mut replies = |chat: Chat| {
                assert_eq!(guide(codec, &chat).unwrap().unenforced(), [""; 0], "{schema}");
                let replies = Vec::from_iter((0..12).filter_map(|_| babble(codec, &chat, random)).take(2));
                assert!(!replies.is_empty(), "{schema}");
                replies
            };
            replies(formatted(&schema, true))
                .iter()
                .filter(|reply| reply.reasoning.is_empty())
                .for_each(|reply| assert_fits(&reply.content));
            for reply in replies(calling(&schema, "required")) {
                assert!(reply.content.is_empty() && !reply.calls.is_empty(), "{reply:?}");
                reply.calls.iter().for_each(|call| assert_fits(&call.arguments));
            }
        }
    }
}

#[test]
fn what_fits_is_allowed_with_its_keys_in_either_order() {
    for (own, value) in everyday_types() {
        for object in [json!({"value": value, "note": 2}), json!({"note": 2, "value": value})] {
            let answer = spelled(&TINY, &format!("{object}<|close|>"));
            assert!(takes(guide(&TINY, &formatted(&holding(&own), true)).unwrap(), &answer), "{object}");

            let call = json!({"function": {"name": "f", "arguments": object}});
            let turn = chat(json!({"messages": [{"role": "assistant", "content": "Now.", "tool_calls": [call]}]}));
            let opening = spelled(&TINY, r#"<|open|>message role="assistant"<|sep|><|open|>response<|sep|>"#);
            let ids = TINY.render(&turn).unwrap().ids;
            assert!(takes(guide(&TINY, &calling(&holding(&own), "auto")).unwrap(), &ids[opening.len()..]), "{object}");
        }
    }
}

#[test]
fn what_is_beyond_the_grammar_is_named_and_only_a_strict_format_is_refused_for_it() {
    let overlapping = json!([{"type": "object"}, {"type": "object", "required": ["a"]}]);
    for (own, keyword, allowed, barred) in [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems", "[1,1]", "7"),
        (json!({"type": "string", "pattern": "^(?!-(x|[)]))[a-z-]+$"}), "pattern", r#""-x""#, r#""A""#),
        (json!({"oneOf": overlapping}), "oneOf", "{}", "[]"),
        (json!({"type": "integer", "not": {"const": 1}}), "not", "1", "true"),
        (json!({"type": "string", "format": "path"}), "format", r#""a""#, "1"),
        (
            json!({"type": "string", "format": "time", "pattern": "^[0-9]{2}:[0-9]{2}$"}),
            "format",
            r#""06:40""#,
            r#""6""#,
        ),
        (json!({"type": "string", "format": "email", "pattern": "^(?!x)[a-z@.]+$"}), "pattern", r#""a@b.c""#, r#""a""#),
        (json!({"type": "any", "maxLength": 1}), "type", "7", r#""ab""#),
        (json!({"type": "integer", "maximum": 9_007_199_254_740_993u64}), "maximum", "1", "9107199254740993"),
        (json!({"type": "number", "minimum": 0, "maximum": 1e30}), "maximum", "602000000000000000000000", "-1"),
    ] {
        let schema = holding(&own);
        let loose = guide(&TINY, &formatted(&schema, false)).unwrap();
        let answer = |value| spelled(&TINY, &format!(r#"{{"value":{value}}}<|close|>"#));
        assert!(takes(loose.clone(), &answer(allowed)) && !takes(loose.clone(), &answer(barred)), "{own}");
        assert_eq!([loose.unenforced(), guide(&TINY, &calling(&schema, "auto")).unwrap().unenforced()], [[keyword]; 2]);
        let refusal = guide(&TINY, &formatted(&schema, true)).err();
        assert!(
            refusal.map_or(own["format"].is_string() || keyword == "maximum", |error| error.message.contains(keyword)),
            "{own}"
        );
    }
}

#[test]
fn a_schema_under_another_type_of_format_is_named() {
    let chat = chat(json!({"response_format": {"type": "json_object", "json_schema": {"schema": {"type": "array"}}}}));
    assert_eq!(TINY.without_effect(&chat), ["response_format.json_schema"]);
}

#[test]
fn a_whole_number_never_passes_its_exclusive_bound() {
    for (own, allowed, barred) in [
        (json!({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}), "0.001", "0"),
        (json!({"type": "number", "exclusiveMinimum": 1, "exclusiveMaximum": 1.5}), "1.2", "1"),
        (json!({"type": "number", "minimum": -1.5, "exclusiveMaximum": -1}), "-1.1", "-1"),
    ] {
        let guide = guide(&TINY, &formatted(&holding(&own), true)).unwrap();
        let takes = |value| takes(guide.clone(), &spelled(&TINY, &format!(r#"{{"value":{value}}}<|close|>"#)));
        assert!(takes(allowed) && !takes(barred), "{own}");
    }
}

#[test]
fn a_reference_may_lead_into_a_nullable_object_and_a_call_may_have_further_arguments() {
    let inner = json!({"type": "object", "nullable": true, "properties": {"a": {"const": 1}}});
    let schema = json!({"type": "object", "properties": {"v": inner, "w": {"$ref": "#/properties/v/properties/a"}}});
    assert!(takes(guide(&TINY, &formatted(&schema, true)).unwrap(), &spelled(&TINY, r#"{"v":null,"w":1}<|close|>"#)));

    let open = |further| json!({"type": "object", "properties": {"a": {"const": 1}}, "additionalProperties": further});
    let call = r#"<|open|>tools<|sep|><|open|>call tool="f" index="1"<|sep|><|open|>json type="object"<|sep|>{"a":1,"b":"c"}<|close|>json<|sep|><|close|>call<|sep|><|close|>"#;
    assert!(takes(guide(&TINY, &calling(&open(json!({"type": "string"})), "auto")).unwrap(), &spelled(&TINY, call)));
    assert_eq!(guide(&TINY, &calling(&open(json!(true)), "auto")).unwrap().unenforced(), ["additionalProperties"]);
}

#[test]
fn a_small_schema_that_would_take_gigabytes_or_minutes_is_refused_at_a_limit() {
    let either = |at| json!({"anyOf": [{"required": [format!("a{at}")]}, {"required": [format!("b{at}")]}]});
    let large = json!({"type": "object", "properties": {"z": {"enum": Vec::from_iter(0..2000)}}});
    let multiplied = |first: Value, count| json!({"allOf": Vec::from_iter([first].into_iter().chain((0..count).map(either))), "$defs": {"large": large}});
    guide(&TINY, &formatted(&multiplied(large.clone(), 1), true)).unwrap();
    for (schema, limit) in [
        (multiplied(large.clone(), 10), "multiply out"),
        (multiplied(json!({"$ref": "#/$defs/large"}), 200), "multiply out"),
        (json!({"type": "string", "pattern": r"\w{1,50}\p{L}".repeat(1000)}), "patterns"),
        (json!({"properties": Value::from_iter((0..25_000).map(|at| (at.to_string(), true)))}), "6000 properties"),
    ] {
        assert!(guide(&TINY, &formatted(&schema, false)).unwrap_err().message.contains(limit), "{limit}");
    }
}

#[test]
fn a_function_that_is_not_strict_stays_free_beside_one_that_is() {
    let closed = json!({"type": "object", "additionalProperties": false});
    let tools = json!([{"function": {"name": "a", "parameters": closed}}, {"function": {"name": "b", "parameters": closed, "strict": true}}]);
    let guide = guide(&TINY, &chat(json!({"tools": tools}))).unwrap();
    let call = |name| {
        let argument = r#"<|open|>argument key="x" type="number"<|sep|>1<|close|>argument<|sep|>"#;
        spelled(
            &TINY,
            &format!(
                r#"<|open|>tools<|sep|><|open|>call tool="{name}" index="1"<|sep|>{argument}<|close|>call<|sep|><|close|>"#
            ),
        )
    };
    assert_eq!(["a", "b", "c"].map(|name| takes(guide.clone(), &call(name))), [true, false, false]);
}

#[test]
fn required_keys_may_come_first_and_a_nullable_value_may_be_null() {
    let properties = json!({"title": {"const": 1}, "note": {"type": "string", "nullable": true}, "id": {"const": 2}});
    let schema =
        json!({"type": "object", "properties": properties, "required": ["title", "id"], "additionalProperties": false});
    let answer = spelled(&TINY, r#"{"title": 1, "id": 2, "note": null}<|close|>"#);
    assert!(takes(guide(&TINY, &formatted(&schema, true)).unwrap(), &answer));
}

#[test]
fn a_held_call_keeps_k3s_own_syntax_and_may_skip_a_closing_tag() {
    let argument = |key| format!(r#"<|open|>argument key="{key}" type="string"<|sep|>x"#);
    let call = format!(
        r#"<|open|>tools<|sep|><|open|>call tool="f" index="1"<|sep|>{}{}<|close|>call<|sep|><|close|>"#,
        argument("a"),
        argument("b")
    );
    let properties = json!({"a": {"type": "string", "maxLength": 4}, "b": {"type": "string"}});
    for schema in
        [json!({"properties": properties, "additionalProperties": true, "x-order": 1}), json!({"properties": {}})]
    {
        assert!(takes(guide(&TINY, &calling(&schema, "required")).unwrap(), &spelled(&TINY, &call)), "{schema}");
    }
}
