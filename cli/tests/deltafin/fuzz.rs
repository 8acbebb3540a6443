//! Seeded mutations of all that our own parsers read. `DELTAFIN_FUZZ_ROUNDS` multiplies their number.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};

use deltafin_engine::{Engine, Event, Listener, Options, Request};
use deltafin_text::{Chat, Codec, Ending, Grammar, Prompt, Specials, Tokenizer};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::chats::{chained_types, golden_chats, held_to, many_properties};
use crate::support::files::{name, shards_in, snapshot};
use crate::support::hub::{Hub, Manners, TINY};
use crate::support::model::copy_of;
use crate::support::repo;

const NUMBERS: [&str; 9] =
    ["0", "1", "-1", "255", "1e9", "4294967296", "9223372036854775807", "18446744073709551615", "null"];

fn fuzz(rounds: u64, mut round: impl FnMut(&mut Rng) -> bool) {
    let rounds = rounds * std::env::var("DELTAFIN_FUZZ_ROUNDS").map_or(1, |times| times.parse().unwrap());
    let mut run = |seed| {
        catch_unwind(AssertUnwindSafe(|| round(&mut Rng::with_seed(seed)))).unwrap_or_else(|_| panic!("seed {seed}"))
    };
    let accepted = (0..rounds).filter(|&seed| run(seed)).count() as u64;
    println!("{accepted} of {rounds} were accepted");
    assert!(0 < accepted && accepted < rounds, "the mutations reach only one side of the checks");
}

fn mutated(original: &[u8], random: &mut Rng) -> Vec<u8> {
    let mut bytes = original.to_vec();
    for _ in 0..random.usize(0..4) {
        // Headers come first, so the start gets more than its share.
        let reach = if random.u8(..4) == 0 { bytes.len().min(80) } else { bytes.len() };
        let at = random.usize(..=reach);
        let end = bytes.len().min(at + random.usize(1..40));
        let digits = at + bytes[at..].iter().take_while(|byte| !byte.is_ascii_digit()).count();
        let number = digits..digits + bytes[digits..].iter().take_while(|byte| byte.is_ascii_digit()).count();
        let (range, new) = match random.u8(..9) {
            0 => (at..bytes.len(), Vec::new()),
            1 => (at..end, Vec::new()),
            2 => (at..at, bytes[at..end].to_vec()),
            3 => (at..end, vec![random.choice([0, 255]).unwrap(); end - at]),
            4 | 5 => (at..end.min(at + 1), vec![random.u8(..)]),
            _ => (number, random.choice(NUMBERS).unwrap().into()),
        };
        bytes.splice(range, new);
    }
    bytes
}

struct Deaf;

impl Listener for Deaf {
    fn event(&mut self, _: Event) {}

    fn cancelled(&self) -> bool {
        false
    }
}

/// The logits' digest, and the tokens that came from saved state.
fn run(options: &Options, tokens: u32) -> Option<(String, usize)> {
    let mut engine = Engine::open(&Options { threads: Some(1), records_no_use: true, ..options.clone() }).ok()?;
    let prompt = Prompt { ids: (0..tokens).map(|at| at % 200).collect(), grammar: Grammar::Raw, landmarks: Vec::new() };
    let outcome = engine.generate(&engine.served().admit(Request::new(prompt, 1)).ok()?, &mut Deaf).ok()?;
    Some((outcome.logits_digest, outcome.stats.cached_tokens))
}

#[test]
fn shard_headers() {
    let (model, root) = (copy_of("fixtures/k3-tiny"), tempfile::tempdir().unwrap());
    let options = Options {
        model: Some(model.path().display().to_string()),
        model_root: Some(root.path().into()),
        state_disk: Some(0),
        ..Options::default()
    };
    let shards = shards_in(model.path());
    fuzz(150, |random| {
        let path = random.choice(&shards).unwrap();
        let original = fs::read(path).unwrap();
        let (header, data) = original[8..].split_at(u64::from_le_bytes(*original.first_chunk().unwrap()) as usize);
        let header = mutated(header, random);
        let len = if random.u8(..8) == 0 { random.u64(..) >> random.u32(..64) } else { header.len() as u64 };
        fs::write(path, [&len.to_le_bytes(), &header[..], data].concat()).unwrap();
        let ran = run(&options, 2).is_some();
        fs::write(path, original).unwrap();
        ran
    });
}

#[test]
fn saved_state() {
    let (model, root) = (repo("fixtures/k3-tiny").display().to_string(), tempfile::tempdir().unwrap());
    let options = Options { model: Some(model), model_root: Some(root.path().into()), ..Options::default() };
    let (cold, _) = run(&options, 300).unwrap();
    let (saved, (_, most)) = (snapshot(&root.path().join("state")), run(&options, 300).unwrap());
    let saved = Vec::from_iter(saved.into_iter().filter(|(path, _)| name(path).len() > 32));
    fuzz(40, |random| {
        saved.iter().for_each(|(path, bytes)| fs::write(path, mutated(bytes, random)).unwrap());
        let (digest, cached) = run(&options, 300).unwrap();
        assert_eq!(digest, cold);
        cached == most
    });
}

#[test]
fn rank_files() {
    let model = copy_of("mini/k3-mini");
    let path = model.path().join("tiktoken.model");
    let original = fs::read(&path).unwrap();
    fuzz(200, |random| {
        fs::write(&path, mutated(&original, random)).unwrap();
        let Ok(tokenizer) = Tokenizer::open(model.path()) else { return false };
        let text =
            String::from_iter((0..200).map(|_| if random.bool() { random.char('\0'..='~') } else { random.char(..) }));
        assert_eq!(tokenizer.decode(&tokenizer.encode(&text, Specials::Allowed).unwrap()), text);
        true
    });
}

#[test]
fn model_output() {
    let codec = Codec::open(repo("mini/k3-mini")).unwrap();
    let call = r#"<|open|>call tool="f" index="1"<|sep|><|open|>argument key="a" type="number"<|sep|>12<|close|>argument<|sep|><|close|>call<|sep|>"#;
    let reply = format!(
        "é<|close|>think<|sep|><|open|>response<|sep|>Hi<|close|>response<|sep|><|open|>tools<|sep|>{call}{call}<|close|>tools<|sep|>"
    );
    fuzz(5000, |random| {
        let mut ids = codec
            .tokenizer()
            .encode(&String::from_utf8_lossy(&mutated(reply.as_bytes(), random)), Specials::Allowed)
            .unwrap();
        (0..random.usize(..3)).for_each(|_| {
            ids.insert(random.usize(..=ids.len()), random.u32(..codec.tokenizer().vocab_size() as u32 + 9))
        });
        let grammar = random.choice([Grammar::K3Think, Grammar::K3Response, Grammar::Raw, Grammar::Plain]).unwrap();
        let (mut parser, mut deltas) = (codec.parser(grammar), Vec::new());
        ids.into_iter().for_each(|id| parser.push(id, &mut deltas));
        parser.finish(random.choice([Ending::StopToken, Ending::CutShort]).unwrap(), &mut deltas);
        parser.calls_ended() == 2
    });
}

#[test]
fn records() {
    let (own, root) = (copy_of("fixtures/k3-tiny"), tempfile::tempdir().unwrap());
    Hub::start(Manners::default()).command(root.path(), &["setup", "--full", "--model", TINY]).succeeds();
    let options = [TINY.into(), own.path().display().to_string()].map(|model| Options {
        model: Some(model),
        model_root: Some(root.path().into()),
        state_disk: Some(0),
        ..Options::default()
    });
    let [sound, _] = options.each_ref().map(|options| run(options, 5).unwrap());
    let mut records = Vec::from_iter(snapshot(root.path()));
    records.retain(|(path, _)| ["checksums", "install.json", "drives.json", "fingerprints.json"].contains(&name(path)));
    fuzz(120, |random| {
        let (path, original) = random.choice(&records).unwrap();
        fs::write(path, mutated(original, random)).unwrap();
        let ran = run(&options[usize::from(name(path) == "fingerprints.json")], 5);
        fs::write(path, original).unwrap();
        ran.inspect(|ran| assert_eq!(*ran, sound)).is_some()
    });
}

#[test]
fn chat_requests() {
    let codec = Codec::open(repo("mini/k3-mini")).unwrap();
    let requests = Vec::from_iter(golden_chats().iter().map(|chat| chat["request"].to_string()));
    fuzz(5000, |random| {
        let body = String::from_utf8_lossy(&mutated(random.choice(&requests).unwrap().as_bytes(), random)).into_owned();
        Chat::from_json(&body).and_then(|chat| codec.render(&chat).and(codec.guide(&chat))).is_ok()
    });
}

fn schema(random: &mut Rng, depth: usize) -> Value {
    let number = |random: &mut Rng| serde_json::from_str::<Value>(random.choice(NUMBERS).unwrap()).unwrap();
    let some = |random: &mut Rng| Vec::from_iter((0..random.usize(..4)).map(|_| schema(random, depth - 1)));
    match random.u8(..if depth == 0 { 5 } else { 11 }) {
        0 => json!({"$ref": random.choice(["#", "#/$defs/a", "#/$defs/b", "#/nowhere"]).unwrap()}),
        1 => {
            json!({"type": random.choice(["integer", "number"]).unwrap(), *random.choice(&["minimum", "multipleOf"]).unwrap(): number(random)})
        }
        2 => json!({"type": "string", *random.choice(&["minLength", "maxLength"]).unwrap(): number(random)}),
        3 => {
            json!({"type": "string", "pattern": random.choice(["^(a*)*b$", "(.{9}){99}", "[", "^\\p{L}{3,}$"]).unwrap()})
        }
        4 => json!({"enum": [number(random), "a", {"b": []}]}),
        5 | 6 => json!({*random.choice(&["anyOf", "allOf", "oneOf"]).unwrap(): some(random)}),
        7 => json!({"type": "array", "prefixItems": some(random), "minItems": number(random)}),
        8 => json!({"type": "array", "items": schema(random, depth - 1), "maxItems": number(random)}),
        _ => {
            json!({"type": "object", "properties": {"a": schema(random, depth - 1), "b": schema(random, depth - 1)}, "required": ["a"]})
        }
    }
}

/// Whether it is accepted. If so, some tokens are taken under it.
fn follow(codec: &Codec, schema: Value, random: &mut Rng) -> bool {
    let Ok(Some(mut guide)) = codec.guide(&Chat::from_json(&held_to(schema).to_string()).unwrap()) else {
        return false;
    };
    for _ in 0..12 {
        let mut logits = Vec::from_iter((0..codec.tokenizer().vocab_size()).map(|_| random.f32()));
        if guide.is_over() || guide.mask(&mut logits).is_err() {
            break;
        }
        let best = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap();
        guide.push(best as u32).ok();
    }
    true
}

#[test]
fn schemas() {
    let codec = Codec::open(repo("mini/k3-mini")).unwrap();
    fuzz(400, |random| {
        let mut root = schema(random, 3);
        root["$defs"] = json!({"a": schema(random, 2), "b": schema(random, 2)});
        follow(&codec, root, random)
    });

    let random = &mut Rng::with_seed(0);
    assert!(follow(&codec, chained_types(1990), random) && follow(&codec, many_properties(5990), random));
    assert!(!follow(&codec, chained_types(2010), random) && !follow(&codec, many_properties(6010), random));
    let link = |keyword: &str, at: usize| json!({keyword: vec![json!({"$ref": format!("#/$defs/{}", at + 1)}); 2]});
    let doubling = |keyword| {
        let types = (0..1500).map(|at| (at.to_string(), link(keyword, at))).chain([("1500".into(), json!({}))]);
        json!({"$ref": "#/$defs/0", "$defs": serde_json::Map::from_iter(types)})
    };
    let hostile = [
        doubling("anyOf"),
        doubling("allOf"),
        doubling("oneOf"),
        json!({"type": "string", "pattern": "a?".repeat(200_000)}),
        json!({"const": "a".repeat(900_000)}),
        json!({"enum": Vec::from_iter(0..49_000)}),
        json!({"const": vec![0; 49_000]}),
        json!({"type": "object", "required": Vec::from_iter((0..49_000).map(|at| at.to_string()))}),
    ];
    hostile.into_iter().for_each(|schema| _ = follow(&codec, schema, random));
}
