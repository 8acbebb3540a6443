//! The loop against drafters that no flag can choose.

use std::cell::Cell;

use deltafin_drafters::{Ask, Draft, DraftError, Drafter};
use deltafin_text::{Grammar, Prompt};

use crate::drafting::{Drafting, Slot};
use crate::*;

const PROMPT: &[u8] = b"The loop keeps what is right.";

fn tiny(drafter: DrafterChoice) -> Engine {
    let model = Some(concat!(env!("CARGO_MANIFEST_DIR"), "/../fixtures/k3-tiny").into());
    Engine::open(&Options {
        model,
        records_no_use: true,
        drafter,
        state_memory: Some(0),
        state_disk: Some(0),
        ..Options::default()
    })
    .unwrap()
}

/// Cancels once it has been asked this many times.
struct Patience(Cell<usize>);

impl Listener for Patience {
    fn event(&mut self, _: Event) {}

    fn cancelled(&self) -> bool {
        self.0.replace(self.0.get().saturating_sub(1)) == 0
    }
}

fn request(engine: &Engine, max_new: usize) -> Admitted {
    let prompt =
        Prompt { ids: PROMPT.iter().map(|&byte| byte.into()).collect(), grammar: Grammar::Raw, landmarks: vec![] };
    engine.served().admit(Request::new(prompt, max_new)).unwrap()
}

fn generate(engine: &mut Engine, max_new: usize, patience: usize) -> Outcome {
    engine.generate(&request(engine, max_new), &mut Patience(patience.into())).unwrap()
}

fn slot(engine: &mut Engine, drafter: impl Drafter + 'static, width: usize) {
    engine.drafting = Drafting::new(vec![Slot::new("test".into(), Box::new(drafter), false, 0)], 0, Some(width));
}

/// Knows the reply, and gets draft `wrong` of every round wrong.
struct Spoiled {
    reply: Vec<u32>,
    wrong: usize,
}

impl Drafter for Spoiled {
    fn propose(&mut self, Ask { history, limit, .. }: Ask) -> std::result::Result<Draft, DraftError> {
        let mut tokens: Vec<u32> = self.reply[history.len() - PROMPT.len()..].iter().copied().take(limit).collect();
        if let Some(token) = tokens.get_mut(self.wrong) {
            *token ^= 1;
        }
        Ok(Draft { confidence: vec![1.0; tokens.len()], tokens })
    }
}

#[test]
fn a_drafter_that_is_wrong_at_each_position_in_turn_changes_no_bit() {
    let mut engine = tiny(DrafterChoice::Off);
    let plain = generate(&mut engine, 41, usize::MAX);
    assert_eq!((plain.ids.len(), plain.stats.decode.passes), (41, 40));
    for width in [1, 2, 3, 7, 20] {
        for wrong in 0..=width {
            slot(&mut engine, Spoiled { reply: plain.ids.clone(), wrong }, width);
            let drafted = generate(&mut engine, 41, usize::MAX);
            assert_eq!(drafted.logits_digest, plain.logits_digest, "width {width}, wrong at {wrong}");
            assert_eq!((&drafted.ids, &drafted.logprobs), (&plain.ids, &plain.logprobs));
            let rounds = 40usize.div_ceil(wrong + 1);
            assert_eq!((drafted.stats.decode.passes as usize, drafted.stats.accepted), (rounds, 40 - rounds));
        }
    }
}

#[test]
fn a_request_cancelled_at_any_layer_keeps_its_tokens_and_spoils_no_other() {
    let mut engine = tiny(DrafterChoice::Auto);
    let whole = generate(&mut engine, 6, usize::MAX);
    for patience in 0..24 {
        let cut = generate(&mut engine, 6, patience);
        // A pass of the seven layers asks eight times.
        assert_eq!((cut.finish, cut.ids.as_slice()), (Finish::Cancelled, &whole.ids[..patience / 8]));
    }
    assert_eq!(generate(&mut engine, 6, usize::MAX).logits_digest, whole.logits_digest);
}

#[test]
fn a_drafter_that_fails_or_panics_is_dropped_and_the_request_goes_on() {
    struct Failing(bool);
    impl Drafter for Failing {
        fn propose(&mut self, Ask { history, .. }: Ask) -> std::result::Result<Draft, DraftError> {
            match history.len() - PROMPT.len() {
                ..=3 => Ok(Draft::default()),
                _ if self.0 => panic!("on purpose"),
                _ => Err(DraftError::NotANumber),
            }
        }
    }
    let mut engine = tiny(DrafterChoice::Off);
    let plain = generate(&mut engine, 12, usize::MAX);
    for panics in [false, true] {
        slot(&mut engine, Failing(panics), 2);
        for asked in [3, 0] {
            let outcome = generate(&mut engine, 12, usize::MAX);
            assert_eq!((&outcome.logits_digest, outcome.stats.drafters[0].asked), (&plain.logits_digest, asked));
        }
    }
}

#[test]
fn a_limit_of_zero_runs_no_pass_when_no_state_is_saved() {
    let outcome = generate(&mut tiny(DrafterChoice::Auto), 0, usize::MAX);
    assert_eq!((outcome.finish, outcome.ids.len(), outcome.stats.prefill.passes), (Finish::Length, 0, 0));
}

#[test]
fn a_panic_in_one_request_is_its_error_and_one_that_shares_its_passes_is_right() {
    /// Panics at this event.
    struct Faulty(usize, std::sync::mpsc::Sender<Result<Outcome>>);
    impl Listener for Faulty {
        fn event(&mut self, _: Event) {
            self.0 = self.0.checked_sub(1).expect("a planted fault");
        }

        fn cancelled(&self) -> bool {
            false
        }
    }
    impl Client for Faulty {
        fn finished(&mut self, result: Result<Outcome>) {
            self.1.send(result).unwrap();
        }
    }
    let mut engine = tiny(DrafterChoice::Auto);
    let (expected, request) = (generate(&mut engine, 12, usize::MAX).logits_digest, request(&engine, 12));
    let ((queue, _), (sender, results)) = (Queue::start(engine, 1).unwrap(), std::sync::mpsc::channel());
    for event in 0..24 {
        let submit =
            |patience| queue.submit(vec![request.clone()], Box::new(Faulty(patience, sender.clone()))).unwrap();
        queue.together(|| [event, usize::MAX].map(submit));
        assert!(results.recv().unwrap().unwrap_err().to_string().contains("a planted fault"));
        assert_eq!(results.recv().unwrap().unwrap().logits_digest, expected);
    }
}

#[test]
fn one_client_hears_of_its_requests_in_turn_although_they_run_together() {
    struct Collector(Vec<u32>, std::sync::mpsc::Sender<(Vec<u32>, Outcome)>);
    impl Listener for Collector {
        fn event(&mut self, event: Event) {
            self.0.extend(if let Event::Token(token) = event { Some(token.id) } else { None });
        }

        fn cancelled(&self) -> bool {
            false
        }
    }
    impl Client for Collector {
        fn finished(&mut self, result: Result<Outcome>) {
            self.1.send((std::mem::take(&mut self.0), result.unwrap())).unwrap();
        }
    }
    let engine = tiny(DrafterChoice::Off);
    let requests = [9, 2, 5].map(|max_new| request(&engine, max_new));
    let (passes, heard) = std::sync::mpsc::channel();
    let settings = QueueSettings::new(0).on_pass(move |_, requests| passes.send(requests).unwrap());
    let (queue, _) = Queue::start_with(engine, settings).unwrap();
    let (sender, results) = std::sync::mpsc::channel();
    queue.submit(requests.into(), Box::new(Collector(Vec::new(), sender))).unwrap();
    for (len, (streamed, outcome)) in [9, 2, 5].into_iter().zip(results.iter()) {
        assert_eq!((streamed.len(), &streamed), (len, &outcome.ids));
    }
    assert_eq!(Vec::from_iter(heard.try_iter()), [3, 3, 2, 2, 2, 1, 1, 1, 1]);
}
