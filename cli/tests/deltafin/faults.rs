//! A fault costs a layer, and not the reply. Most of these drive the engine itself, to fail at an exact point.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

use deltafin_engine::{
    Admitted, Client, DrafterChoice, Engine, EngineError, Event, Listener, Options, Outcome, Queue, Request,
};
use deltafin_text::{Grammar, Prompt};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::chats::{gist, source_file, used};
use crate::support::files::{shards_in, snapshot, spoil};
use crate::support::hub::{Hub, Manners, TINY};
use crate::support::{COMPLETIONS, Deltafin, TestServer, items, repo, wait_until, with};

/// An install of k3-tiny that reads every expert in every pass.
struct Install {
    root: TempDir,
    sound: BTreeMap<PathBuf, Vec<u8>>,
}

impl Install {
    fn new() -> Self {
        let root = TempDir::new().unwrap();
        Hub::start(Manners::default()).command(root.path(), &["setup", "--full", "--model", TINY]).succeeds();
        let shards = shards_in(&root.path().join("models"));
        Self { sound: shards.into_iter().map(|shard| (shard.clone(), fs::read(shard).unwrap())).collect(), root }
    }

    fn open(&self, state_disk: Option<u64>) -> Engine {
        let options = Options {
            model: Some(TINY.into()),
            model_root: Some(self.root.path().into()),
            expert_cache: Some(0),
            drafter: DrafterChoice::Dspark,
            dspark: Some(repo("fixtures/dspark-tiny")),
            draft_width: Some(0),
            state_disk,
            ..Options::default()
        };
        Engine::open(&options).unwrap()
    }

    fn damage(&self, tensors: &str) {
        spoil(&self.root.path().join("models"), tensors, |bytes| bytes.fill(0));
    }

    fn mend(&self) {
        self.sound.iter().for_each(|(shard, bytes)| fs::write(shard, bytes).unwrap());
    }
}

const LAYER_5: &str = "layers.5.block_sparse_moe.experts.";

struct Watcher<F>(F);

impl<F: FnMut(Event)> Listener for Watcher<F> {
    fn event(&mut self, event: Event) {
        self.0(event);
    }

    fn cancelled(&self) -> bool {
        false
    }
}

fn request(engine: &Engine, ids: Vec<u32>, max_new: usize) -> Admitted {
    let prompt = Prompt { ids, grammar: Grammar::Raw, landmarks: Vec::new() };
    engine.served().admit(Request { ignore_eos: true, ..Request::new(prompt, max_new) }).unwrap()
}

fn ids(len: u32) -> Vec<u32> {
    (0..len).map(|at| 33 + (at * at + at / 40) % 90).collect()
}

fn assert_same(outcome: &Outcome, expected: &Outcome) {
    assert_eq!((&outcome.ids, &outcome.logprobs), (&expected.ids, &expected.logprobs));
    assert_eq!(outcome.logits_digest, expected.logits_digest);
}

#[test]
fn a_brief_fault_is_ridden_out() {
    let install = Install::new();
    let mut engine = install.open(Some(0));
    let request = request(&engine, ids(20), 9);
    let expected = install.open(Some(0)).generate(&request, &mut Watcher(drop)).unwrap();
    install.damage(LAYER_5);
    let outcome = std::thread::scope(|threads| {
        engine.generate(
            &request,
            &mut Watcher(|event| {
                if matches!(event, Event::Progress(progress) if progress.layer == 5) {
                    threads.spawn(|| {
                        std::thread::sleep(Duration::from_millis(20));
                        install.mend();
                    });
                }
            }),
        )
    });
    assert_same(&outcome.unwrap(), &expected);
}

#[test]
fn a_reply_that_fails_at_token_150_goes_on_from_there_after_a_restart() {
    let install = Install::new();
    let mut engine = install.open(None);
    let request = request(&engine, ids(20), 200);
    let expected = install.open(Some(0)).generate(&request, &mut Watcher(drop)).unwrap();
    let mut tokens = 0;
    let fail_at_150 = |event| {
        tokens += usize::from(matches!(event, Event::Token(_)));
        if tokens == 150 && matches!(event, Event::Token(_)) {
            install.damage(LAYER_5);
        }
    };
    let error = engine.generate(&request, &mut Watcher(fail_at_150)).unwrap_err();
    assert!(error.to_string().contains(".safetensors"), "{error}");
    drop(engine);

    install.mend();
    let outcome = install.open(None).generate(&request, &mut Watcher(drop)).unwrap();
    assert_same(&outcome, &expected);
    assert_eq!(outcome.stats.prefill.passes + outcome.stats.decode.passes, 50);
    assert!(outcome.stats.prefill.experts_needed <= 6 * 6, "one row is read again");
    assert!(snapshot(&install.root.path().join("state/replies")).is_empty());
}

#[test]
fn a_prompt_that_fails_at_a_layer_goes_on_from_that_layer() {
    for (state_disk, earlier) in [(None, 0), (None, 300), (Some(0), 300)] {
        let install = Install::new();
        let mut engine = install.open(state_disk);
        let long = request(&engine, ids(1200), 6);
        let expected = install.open(Some(0)).generate(&long, &mut Watcher(drop)).unwrap();
        if earlier > 0 {
            engine.generate(&request(&engine, ids(earlier), 0), &mut Watcher(drop)).unwrap();
        }
        install.damage(LAYER_5);
        engine.generate(&long, &mut Watcher(drop)).unwrap_err();
        install.mend();
        if state_disk.is_none() {
            drop(engine);
            engine = install.open(state_disk);
        }

        let mut layers = Vec::new();
        let note_layer =
            |event| layers.extend(if let Event::Progress(progress) = event { Some(progress.layer) } else { None });
        assert_same(&engine.generate(&long, &mut Watcher(note_layer)).unwrap(), &expected);
        assert_eq!(layers, [5, 6, 7]);
        assert!(snapshot(&install.root.path().join("state/passes")).is_empty());
        // Only a state that has DSpark's rows is resumed, so its landmarks and its taps came through too.
        let again = engine.generate(&long, &mut Watcher(drop)).unwrap();
        assert_same(&again, &expected);
        assert_eq!(again.stats.cached_tokens, 1160);
    }
}

struct Reporter(Sender<Result<Outcome, EngineError>>);

impl Listener for Reporter {
    fn event(&mut self, _: Event) {}

    fn cancelled(&self) -> bool {
        false
    }
}

impl Client for Reporter {
    fn finished(&mut self, result: Result<Outcome, EngineError>) {
        self.0.send(result).unwrap();
    }
}

fn routed_at_layer_5(root: &Path, id: u32) -> Vec<u64> {
    let trace = root.join("trace");
    let args = ["--model", TINY, "--max-new=1", "--state-disk=0", "--json", "--router-trace", trace.to_str().unwrap()];
    Deltafin::run(&[&args[..], &["--prompt-ids", &id.to_string()]].concat()).root(root).succeeds();
    let lines = fs::read_to_string(trace).unwrap();
    let mut lines = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    items(&lines.find(|line| line["layer"] == 5).unwrap()["ids"]).iter().map(|id| id.as_u64().unwrap()).collect()
}

#[test]
fn an_expert_that_cannot_be_read_fails_only_the_requests_that_need_it() {
    let install = Install::new();
    let mut engine = install.open(Some(0));
    let [unlucky, lucky] = [65, 97].map(|id| routed_at_layer_5(install.root.path(), id));
    let expert = unlucky.iter().find(|expert| !lucky.contains(expert)).unwrap();
    let requests = [65, 97].map(|id| request(&engine, vec![id], 1));
    let expected = engine.generate(&requests[1], &mut Watcher(drop)).unwrap();
    install.damage(&format!("{LAYER_5}{expert}."));

    let (queue, _) = Queue::start(engine, 0).unwrap();
    let submit = |request| {
        let (sender, result) = channel();
        queue.submit(vec![request], Box::new(Reporter(sender))).unwrap();
        result
    };
    let [unlucky, lucky] = queue.together(|| requests.map(submit)).map(|result| result.recv().unwrap());
    assert!(unlucky.unwrap_err().to_string().contains(".safetensors"));
    assert_same(&lucky.unwrap(), &expected);
}

#[test]
fn a_stopped_server_loses_neither_its_replies_nor_its_prompts_layers() {
    let root = TempDir::new().unwrap();
    let flags = ["--drafter=off", "--isa=scalar"];
    let reply =
        |index| json!({"prompt": format!("# {index}\n    @property\n    def name(self):\n"), "max_tokens": 400});
    let prompt = json!({"prompt": source_file(150), "max_tokens": 1, "logprobs": 1});
    let mut server = TestServer::at(root.path(), &flags);
    let mut streams = [0, 1, 2].map(|index| server.post(COMPLETIONS, &with(&reply(index), json!({"stream": true}))));
    streams.iter_mut().for_each(|stream| (0..30).for_each(|_| drop(stream.chunk())));
    let _reading = server.post_unread(COMPLETIONS, &prompt);
    server.wait_for_layer(2);
    server.process.signal(Signal::TERM);
    assert_eq!(server.process.exit_code(), Some(0));

    let server = TestServer::at(root.path(), &["--drafter=off"]);
    let cold = TestServer::cold();
    for request in [0, 1, 2].map(reply) {
        let before = server.passes("decode");
        let retry = server.whole(COMPLETIONS, &request);
        assert!(server.passes("decode") - before <= (used(&retry, "completion_tokens") - 30) as f64);
        assert_eq!(gist(&retry), gist(&cold.whole(COMPLETIONS, &request)));
    }
    let needed = |server: &TestServer| {
        let before = server.metric("experts_needed_total");
        let reply = gist(&server.whole(COMPLETIONS, &prompt));
        (reply, server.metric("experts_needed_total") - before)
    };
    let [resumed, alone] = [&server, &cold].map(needed);
    assert!(resumed.0 == alone.0 && resumed.1 < alone.1, "{} experts of {}", resumed.1, alone.1);
}

#[test]
fn an_interrupted_run_goes_on_and_gives_the_whole_runs_digest() {
    let root = TempDir::new().unwrap();
    let args = ["--prompt=def fibonacci(n):", "--ignore-eos", "--max-new=900", "--drafter=off"];
    let mut run = Deltafin::run(&[&args[..], &["--isa=scalar"]].concat()).root(root.path()).spawn();
    std::io::Read::read_exact(run.child.stdout.as_mut().unwrap(), &mut [0; 100]).unwrap();
    run.signal(Signal::TERM);
    assert_eq!(run.exit_code(), Some(130));
    wait_until("its reply is on disk", || !snapshot(&root.path().join("state/replies")).is_empty());

    let args = [&args[..], &["--json"]].concat();
    let [retry, whole] = [Deltafin::run(&args).root(root.path()), Deltafin::run(&args)].map(Deltafin::json);
    assert_eq!((&retry["logits_digest"], &retry["text"]), (&whole["logits_digest"], &whole["text"]));
    assert!(retry["stats"]["decode"]["passes"].as_u64() < Some(880));
}
