//! What requests gain from sharing passes, and what they cost each other. It fails if a target is missed.
//!
//!     cargo bench -p deltafin-engine --bench sharing -- MODEL [--memory MIB] [--long TOKENS] [WORK]...
//!
//! The works are `long`, `many`, `replies`, `short` and `beside`; by default all run. There is no expert cache, no
//! drafter and no saved state. Each time is compared with a solo run made right before it, and ratios are medians.

use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use deltafin_engine::{
    Client, DrafterChoice, Engine, EngineError, Event, Listener, Options, Outcome, Queue, Request, Served,
};
use deltafin_text::{Grammar, Prompt};

const REPEATS: usize = 3;
const SHORT: usize = 16;

enum News {
    Layer(Instant),
    Token(Instant),
    Finished(Box<Outcome>),
}

struct Reporter {
    sender: Sender<News>,
    has_left: Arc<AtomicBool>,
}

impl Listener for Reporter {
    fn event(&mut self, event: Event) {
        match event {
            Event::Progress(_) => drop(self.sender.send(News::Layer(Instant::now()))),
            Event::Token(_) => drop(self.sender.send(News::Token(Instant::now()))),
            _ => {}
        }
    }

    fn cancelled(&self) -> bool {
        self.has_left.load(Relaxed)
    }
}

impl Client for Reporter {
    fn finished(&mut self, result: Result<Outcome, EngineError>) {
        self.sender.send(News::Finished(result.expect("a reply").into())).ok();
    }
}

struct Running {
    start: Instant,
    news: Receiver<News>,
    has_left: Arc<AtomicBool>,
}

impl Running {
    fn next_token(&self) -> Instant {
        self.news.iter().find_map(|news| if let News::Token(at) = news { Some(at) } else { None }).expect("a token")
    }

    fn next_layer(&self) -> Instant {
        self.news.iter().find_map(|news| if let News::Layer(at) = news { Some(at) } else { None }).expect("a layer")
    }

    fn first_token_seconds(self) -> f64 {
        let seconds = (self.next_token() - self.start).as_secs_f64();
        self.cancel();
        seconds
    }

    fn outcome(self) -> Outcome {
        *self
            .news
            .iter()
            .find_map(|news| if let News::Finished(outcome) = news { Some(outcome) } else { None })
            .expect("an end")
    }

    fn cancel(self) {
        self.has_left.store(true, Relaxed);
        self.outcome();
    }
}

struct Bench {
    queue: Queue,
    served: Arc<Served>,
    random: Mutex<fastrand::Rng>,
    experts: u64,
    layers: usize,
    long: usize,
}

fn median(mut measure: impl FnMut() -> f64) -> f64 {
    let mut values = [(); REPEATS].map(|()| measure());
    values.sort_by(f64::total_cmp);
    values[REPEATS / 2]
}

fn judge(holds: bool, text: String) -> bool {
    println!("{} {text}", if holds { "ok    " } else { "MISSED" });
    holds
}

impl Bench {
    fn noise(&self, tokens: usize) -> Vec<u32> {
        let mut random = self.random.lock().expect("no panic");
        (0..tokens).map(|_| random.u32(..self.served.vocab as u32)).collect()
    }

    fn submit(&self, ids: &[u32], max_new: usize) -> Running {
        let prompt = Prompt { ids: ids.to_vec(), grammar: Grammar::Raw, landmarks: Vec::new() };
        let request = self.served.admit(Request { ignore_eos: true, ..Request::new(prompt, max_new) }).expect("room");
        let (sender, news) = channel();
        let running = Running { start: Instant::now(), news, has_left: Arc::default() };
        self.queue
            .submit(vec![request], Box::new(Reporter { sender, has_left: running.has_left.clone() }))
            .expect("a place");
        running
    }

    fn bytes_read(&self) -> f64 {
        self.served.drives.read().iter().map(|drive| drive.bytes_read as f64).sum()
    }

    fn long(&self) -> bool {
        let phase = self.submit(&self.noise(20_000), 1).outcome().stats.prefill;
        let text = format!(
            "a 20,000-token prompt: {} passes, {} reads of {} experts, {:.1} s",
            phase.passes, phase.expert_reads, self.experts, phase.seconds
        );
        judge(phase.passes == 1 && phase.expert_reads == phase.experts_needed, text)
    }

    fn many(&self) -> bool {
        let prompts = Vec::from_iter((0..50).map(|_| self.noise(SHORT)));
        let before = self.bytes_read();
        let alone = Vec::from_iter(prompts.iter().map(|ids| self.submit(ids, 1).outcome().logits_digest));
        let between = self.bytes_read();
        let running = Vec::from_iter(prompts.iter().map(|ids| self.submit(ids, 1)));
        assert!(running.into_iter().map(|one| one.outcome().logits_digest).eq(alone));
        let share = (self.bytes_read() - between) / (between - before);
        judge(share <= 0.2, format!("50 short prompts at once read {share:.3} of their solo bytes; at most 0.2"))
    }

    /// Tokens a second after the first.
    fn decode_speed(&self, replies: usize) -> f64 {
        const TOKENS: usize = 12;
        let running =
            self.queue.together(|| Vec::from_iter((0..replies).map(|_| self.submit(&self.noise(4), TOKENS + 1))));
        let start = running[0].next_token();
        running.into_iter().for_each(|one| drop(one.outcome()));
        (replies * TOKENS) as f64 / start.elapsed().as_secs_f64()
    }

    fn replies(&self) -> bool {
        let gain = median(|| self.decode_speed(1).recip() * self.decode_speed(8));
        let is_streamed = self.served.plan.trunk.streamed > 0;
        let target = if is_streamed { "at least 3" } else { "no target, as the trunk is not streamed" };
        judge(
            gain >= 3.0 || !is_streamed,
            format!("8 replies give {gain:.2} times the tokens a second of one; {target}"),
        )
    }

    fn short(&self) -> bool {
        let long = self.noise(self.long);
        let long_layer = self.submit(&long, 1).first_token_seconds() / self.layers as f64;
        let reply_layer = self.decode_speed(1).recip() / self.layers as f64;
        let behind = |other: &dyn Fn() -> Running, layer: f64| {
            median(|| {
                let short = self.noise(SHORT);
                let solo = self.submit(&short, 1).first_token_seconds();
                let other = other();
                let seconds = self.submit(&short, 1).first_token_seconds();
                other.cancel();
                seconds / (3.0 * solo + layer)
            })
        };
        let prompt = || {
            let running = self.submit(&long, 1);
            // Right at the start of its second layer, which is the longest wait.
            (0..2).for_each(|_| _ = running.next_layer());
            running
        };
        let cases = [("reply", behind(&|| self.endless_reply(), reply_layer)), ("prompt", behind(&prompt, long_layer))];
        let judged = cases.map(|(other, share)| {
            judge(share <= 1.0, format!("a short request behind a long {other} takes {share:.2} of the time allowed"))
        });
        judged == [true; 2]
    }

    fn endless_reply(&self) -> Running {
        let running = self.submit(&self.noise(4), usize::MAX);
        (0..2).for_each(|_| _ = running.next_token());
        running
    }

    fn beside(&self) -> bool {
        let long = self.noise(self.long);
        let ratio = median(|| {
            let solo = self.submit(&long, 1).first_token_seconds();
            let reply = self.endless_reply();
            let seconds = self.submit(&long, 1).first_token_seconds();
            reply.cancel();
            seconds / solo
        });
        judge(
            ratio <= 2.2,
            format!("{} tokens beside a reply take {ratio:.2} times their solo time; at most 2.2", self.long),
        )
    }
}

fn main() -> ExitCode {
    let mut args = Vec::from_iter(std::env::args().skip(1).filter(|arg| arg != "--bench"));
    let mut number = |flag: &str| {
        let at = args.iter().position(|arg| arg == flag)?;
        Some(args.drain(at..at + 2).next_back()?.parse::<usize>().expect("a number"))
    };
    let memory = number("--memory").map(|mib| (mib as u64) << 20);
    let long = number("--long").unwrap_or(4096);
    let model = if args.is_empty() { "k3-mini".into() } else { args.remove(0) };
    let options = Options {
        model: Some(model),
        memory,
        expert_cache: Some(0),
        drafter: DrafterChoice::Off,
        state_memory: Some(0),
        state_disk: Some(0),
        records_no_use: true,
        ..Options::default()
    };
    let engine = Engine::open(&options).expect("a model");
    println!("{}; up to {} requests at once", engine.plan(), engine.parallel());
    let demands = engine.demands();
    let experts = (demands.footprint.expert_layers * demands.footprint.experts_per_layer) as u64;
    let layers = demands.shape.layers.len();
    let served = engine.served();
    let (queue, _) = Queue::start(engine, 256).expect("a thread");
    let bench = Bench { queue, served, random: fastrand::Rng::with_seed(0).into(), experts, layers, long };

    let works = [
        ("long", Bench::long as fn(&Bench) -> bool),
        ("many", Bench::many),
        ("replies", Bench::replies),
        ("short", Bench::short),
        ("beside", Bench::beside),
    ];
    assert!(args.iter().all(|arg| works.iter().any(|(name, _)| name == arg)), "unknown work in {args:?}");
    let chosen = works.iter().filter(|(name, _)| args.is_empty() || args.iter().any(|arg| arg == name));
    if chosen.filter(|(_, work)| !work(&bench)).count() == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
