//! Thirty-two unruly clients, two failing drives, pauses, floods of connections and a `kill -9`, for `DELTAFIN_SOAK_SECONDS` (600 by default).

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, Read};
use std::net::TcpStream;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Mutex, RwLock};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::chats::{
    chained_types, gist, golden_chats, held_to, many_properties, source_file, streamed_gist, user,
};
use crate::support::files::shards_in;
use crate::support::hub::{Hub, MINI, Manners};
use crate::support::{CHAT, COMPLETIONS, Deltafin, Http, TestServer, items, repo, text, with};

const CLIENTS: u64 = 32;
const REQUESTS: u64 = 600;

pub fn seconds() -> u64 {
    std::env::var("DELTAFIN_SOAK_SECONDS").map_or(600, |seconds| seconds.parse().unwrap())
}

fn request(number: u64) -> (&'static str, Value) {
    let (mut random, limit) = (Rng::with_seed(number), json!({"max_tokens": 8 + number % 50}));
    let tool =
        json!({"name": "get_weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}});
    let (path, body) = match number % 5 {
        0 => (CHAT, random.choice(golden_chats()).unwrap()["request"].take()),
        1 => (CHAT, user(&format!("What is {} + {}?", random.u16(..), random.u16(..)))),
        2 => (
            CHAT,
            with(
                &user(&format!("What is the weather in Town {number}?")),
                json!({"tools": [{"type": "function", "function": tool}], "reasoning_effort": "none"}),
            ),
        ),
        3 => (
            CHAT,
            with(
                &user(&format!("Describe {number}.")),
                json!({"response_format": {"type": "json_object"}, "reasoning_effort": "none"}),
            ),
        ),
        _ => {
            let prompt = source_file(random.usize(1..80));
            (COMPLETIONS, json!({"prompt": prompt, "logprobs": 2, "echo": random.bool(), "stop": "value_30"}))
        }
    };
    (path, with(&body, limit))
}

/// How one attempt ended, and the answer if it finished. An `Err` is a broken connection.
fn attempt(
    http: &Http,
    number: u64,
    random: &mut Rng,
) -> Result<(&'static str, Option<Value>), Box<dyn std::error::Error>> {
    let ((path, body), manner) = (request(number), random.u8(..10));
    let body = match manner {
        0 if random.u8(..8) == 0 => {
            held_to(if random.bool() { many_properties(7000) } else { chained_types(3000) }).to_string()
        }
        0 if random.u8(..8) == 0 => json!({"unknown": vec![json!({"a": 1}); 20_000]}).to_string(),
        0 => random
            .choice(["{", "[]", r#"{"prompt": ""}"#, r#"{"messages": [], "n": 2}"#, &"[".repeat(500)])
            .unwrap()
            .into(),
        _ => with(&body, json!({"stream": manner < 7})).to_string(),
    };
    let mut answer = http.call("POST", path, body)?;
    assert!(
        if manner == 0 { answer.status == 400 } else { [200, 429, 500].contains(&answer.status) },
        "{}",
        answer.text()
    );
    let mut objects: Vec<Value> = Vec::new();
    if manner >= 7 || answer.status != 200 {
        let mut whole = String::new();
        answer.body.read_to_string(&mut whole)?;
        objects.push(serde_json::from_str(&whole)?);
    }
    for line in answer.body.lines() {
        match line?.strip_prefix("data: ") {
            _ if manner <= 2 && random.u8(..6) == 0 => return Ok(("cancelled", None)),
            Some("[DONE]") => return Ok(("finished", Some(streamed_gist(&objects)))),
            Some(data) => objects.push(serde_json::from_str(data)?),
            None if manner == 3 => sleep(Duration::from_millis(random.u64(..60))),
            None => {}
        }
    }
    let last = objects.last().ok_or("an empty stream")?;
    Ok(match last["error"]["type"].as_str() {
        None if manner < 7 => return Err("a stream without an end".into()),
        None => ("finished", Some(gist(last))),
        Some("server_error") => {
            assert!(text(&last["error"]["message"]).contains(".safetensors"), "{last}");
            ("failed", None)
        }
        Some("rate_limit_error") => ("turned away", None),
        Some(_) => ("refused", None),
    })
}

/// For a while, a shard is cut short or its experts have wrong bits.
fn fault(model: &Path, lasts: Duration, random: &mut Rng) {
    let path = shards_in(model).swap_remove(random.usize(1..8));
    let (sound, file) = (fs::read(&path).unwrap(), File::options().write(true).open(&path).unwrap());
    let half = sound.len() / 2;
    match random.bool() {
        true => file.set_len(half as u64),
        false => file.write_all_at(&Vec::from_iter(sound[half..].iter().map(|byte| byte ^ 1)), half as u64),
    }
    .unwrap();
    sleep(lasts);
    file.write_all_at(&sound[half..], half as u64).unwrap();
}

/// The medians of memory and of open files, in the second quarter of a process's life and in the last.
fn assert_flat(samples: &[[u64; 2]]) {
    let median = |quarter: usize, figure: usize| {
        let mut values = Vec::from_iter(
            samples[quarter * samples.len() / 4..][..samples.len() / 4].iter().map(|sample| sample[figure]),
        );
        values.sort_unstable();
        values[values.len() / 2]
    };
    let (memory, files) = ([1, 3].map(|quarter| median(quarter, 0) >> 20), [1, 3].map(|quarter| median(quarter, 1)));
    println!("memory {memory:?} MiB, open files {files:?}");
    assert!(memory[1] <= memory[0] + memory[0] / 10 && files[1] <= files[0] + 8);
}

#[test]
#[ignore = "takes ten minutes"]
fn soak_every_finished_answer_is_its_cold_run_and_nothing_grows() {
    let seconds = seconds();
    let root = tempfile::tempdir().unwrap();
    Hub::start(Manners::default()).command(root.path(), &["setup", "--full", "--model", MINI]).succeeds();
    let [drive, unplugged] = ["drive", "unplugged"].map(|name| root.path().join(name));
    let place = ["place", "--model", MINI, "--budget=2M", "--drive", drive.to_str().unwrap()];
    Deltafin::new(&place).root(root.path()).succeeds();
    let drafters = ["dspark", "draft-model"]
        .into_iter()
        .zip(["dspark", "qwen"])
        .map(|(flag, name)| format!("--{flag}={}", repo(&format!("mini/{name}-mini")).display()));
    let others =
        "--served-model-name=k3-mini --parallel=12 --queue=12 --expert-cache=3M --state-memory=16M --state-disk=64M --response-memo-entries=50".split(' ');
    let flags = Vec::from_iter(drafters.chain(others.chain(["--model", MINI]).map(String::from)));
    let start = || {
        let args = Vec::from_iter(["serve", "--port=0"].into_iter().chain(flags.iter().map(String::as_str)));
        let program = Deltafin::new(&args).root(root.path());
        // In a short life, glibc's store of freed buffers is still growing, and would pass for a leak.
        TestServer::from(if seconds < 300 { program.with_steady_allocator() } else { program })
    };

    // Each life of the server has a number, so that only the kill excuses a broken connection.
    let mut server = start();
    let life = RwLock::new((0, Some(server.address)));
    let mut most_sharing = 0;
    let (answers, ends, mut lives) =
        (Mutex::new(BTreeMap::new()), Mutex::new(BTreeMap::<_, usize>::new()), [Vec::new(), Vec::new()]);
    let client = |seed| {
        let mut random = Rng::with_seed(seed);
        while let (born, Some(address)) = { *life.read().unwrap() } {
            let number = random.u64(..REQUESTS);
            let (end, answer) = attempt(&Http::new(address), number, &mut random).unwrap_or_else(|error| {
                assert_ne!(life.read().unwrap().0, born, "{error}");
                ("cut off", None)
            });
            *ends.lock().unwrap().entry(end).or_default() += 1;
            if let Some(answer) = answer {
                assert_eq!(*answers.lock().unwrap().entry(number).or_insert(answer.clone()), answer);
            }
            sleep(Duration::from_millis(random.u64(..1000)));
        }
    };
    scope(|threads| {
        (0..CLIENTS).for_each(|seed| _ = threads.spawn(move || client(seed)));
        let mut random = Rng::with_seed(0);
        for (number, samples) in lives.iter_mut().enumerate() {
            let born = Instant::now();
            while born.elapsed().as_secs() < seconds / 2 {
                sleep(Duration::from_millis(250));
                let files = fs::read_dir(format!("/proc/{}/fd", server.process.child.id())).unwrap().count();
                samples.push([server.process.memory("VmRSS:"), files as u64]);
                let status = server.get("/status").json("Status");
                let sharing = items(&status["passes"]).iter().filter_map(|pass| pass["requests"].as_u64());
                most_sharing = sharing.fold(most_sharing, u64::max);
                if samples.len() % 80 == 5 {
                    server.process.signal(Signal::STOP);
                    sleep(Duration::from_secs(3));
                    server.process.signal(Signal::CONT);
                }
                if samples.len() % 40 == 10 {
                    let _idle = Vec::from_iter((0..200).map(|_| TcpStream::connect(server.address).unwrap()));
                    server.get("/health").json("Health");
                }
                match samples.len() % 40 {
                    12 => fs::rename(&drive, &unplugged).unwrap(),
                    16 => fs::rename(&unplugged, &drive).unwrap(),
                    _ => {}
                }
                if samples.len() % 40 == 30 {
                    let (model, away) = (root.path().join("models").join(MINI), root.path().join("away"));
                    fs::rename(&model, &away).unwrap();
                    sleep(Duration::from_millis(150));
                    fs::rename(away, model).unwrap();
                }
                if samples.len() % 40 == 20 {
                    // A layer's retries outlast only the short ones.
                    let lasts = Duration::from_millis(if samples.len() % 80 == 20 { 1500 } else { 150 });
                    fault(&root.path().join("models").join(MINI), lasts, &mut random);
                }
            }
            fs::rename(&unplugged, &drive).ok();
            let mut life = life.write().unwrap();
            if number == 0 {
                server.process.child.kill().unwrap();
                server = start();
            }
            *life = (1, (number == 0).then_some(server.address));
        }
    });
    drop(server);

    let (answers, ends, cold) = (answers.into_inner().unwrap(), ends.into_inner().unwrap(), TestServer::cold());
    println!("{ends:?}; {} distinct answers; up to {most_sharing} requests in a pass", answers.len());
    assert!(most_sharing >= 4);
    assert!(["finished", "cancelled", "failed", "refused", "cut off"].iter().all(|end| ends.contains_key(end)));
    for (number, answer) in answers {
        let (path, body) = request(number);
        assert_eq!(answer, gist(&cold.whole(path, &body)), "{body}");
    }
    lives.iter().for_each(|samples| assert_flat(samples));
}
