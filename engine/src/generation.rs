//! One request's sequence, output and drafters, and what each of its passes does to them.

use std::ops::Range;

use deltafin_kv::{Keep, Mark, Segment, Sequence};

use crate::drafting::{Drafters, Room};
use crate::images::Viewing;
use crate::landmarks::Landmarks;
use crate::output::{Output, Unfinished};
use crate::plan::{Pools, Usage};
use crate::stats::Tally;
use crate::{Engine, Event, Pass, Progress, Result, Stats, memo};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    /// It has no sequence yet, or has had to give its memory up.
    Waiting,
    /// These positions, in one chunk or several.
    Reading(Range<usize>),
    Decoding,
}

/// A segment that is under way.
pub struct OpenPass {
    pub segment: Segment,
    pub group: u64,
    /// The generation whose pass is still computing this one's first state.
    pub parent: Option<u64>,
    /// The copies of recurrent state that it is charged for.
    pub states: usize,
    /// Whether it was taken up from the disk.
    pub was_paused: bool,
}

impl OpenPass {
    /// `tokens` is the length that the sequence is sure to reach.
    pub fn usage(&self, tokens: usize, pools: &Pools) -> Usage {
        let sizes = pools.sizes;
        let rows = self.segment.tokens().len();
        let tokens = tokens.max(self.segment.positions().end);
        let state = Usage::bytes(self.states as u64 * sizes.recurrent + tokens as u64 * sizes.per_token);
        match self.segment.is_verify_block() {
            true => state + Usage::bytes(rows as u64 * sizes.verify_row),
            false => state + Usage::prompt(rows, self.segment.offloads),
        }
    }
}

/// What the pass under way has cost.
pub struct PassCost {
    /// Every step that it took part in. It has kept rows once it has ended.
    pub own: Pass,
    /// Those in which it came first, so that a shared step is counted once.
    pub counted: Pass,
    pub was_shared: bool,
    pub met_a_prompt: bool,
}

impl PassCost {
    fn new(is_prompt: bool, rows: usize) -> Self {
        let own = Pass { rows, ..Pass::empty(is_prompt) };
        Self { counted: own.clone(), own, was_shared: false, met_a_prompt: false }
    }
}

pub struct Generation<'a> {
    pub id: u64,
    /// Shared by the prompts of one request.
    pub group: u64,
    pub output: Output<'a>,
    pub drafters: Drafters,
    pub stage: Stage,
    pub sequence: Option<Sequence>,
    pub pass: Option<OpenPass>,
    pub viewing: Viewing,
    pub cost: PassCost,
    pub landmarks: Landmarks,
    /// Whether its prompt is among the recent ones.
    pub is_known: bool,
    /// Whether its client has left, and only its prompt is still read.
    pub is_deserted: bool,
    /// The generation whose later chunk it is to branch off.
    pub awaits: Option<u64>,
    /// How many later requests were let in while it waited for memory.
    pub overtaken: usize,
    /// Where it would have started when it last found no room, so that asking again loads no state.
    pub blocked_at: Option<usize>,
    /// Not after its parent has failed, or a lasting fault would fail such prompts one pass at a time.
    pub may_branch: bool,
    /// Set once it is to be retired.
    pub end: Option<Result<()>>,
    pub stats: Stats,
    /// The length of the last state that it resumed from or saved.
    saved: usize,
    resumed_a_reply: bool,
    /// The start of the prefill, and once that is over, of decoding.
    phase_start: Option<Tally>,
    has_decoded: bool,
}

impl<'a> Generation<'a> {
    pub fn new(id: u64, group: u64, output: Output<'a>, drafters: Drafters, stats: Stats) -> Self {
        Self {
            id,
            group,
            landmarks: Landmarks::new(&output.request.prompt.landmarks),
            is_known: false,
            output,
            drafters,
            stage: Stage::Waiting,
            sequence: None,
            pass: None,
            viewing: Viewing::default(),
            cost: PassCost::new(true, 0),
            is_deserted: false,
            awaits: None,
            overtaken: 0,
            blocked_at: None,
            may_branch: true,
            end: None,
            stats,
            saved: 0,
            resumed_a_reply: false,
            phase_start: None,
            has_decoded: false,
        }
    }

    /// Gives again what the memo or the disk holds of the same request's reply.
    pub fn recall(&mut self, engine: &Engine) -> Result<()> {
        let request = self.output.request.clone();
        let remembered = engine.replies.get(&request);
        let is_of_use = |Unfinished { transcript, .. }: &Unfinished| {
            !transcript.answers(&request) && remembered.as_ref().is_none_or(|known| known.len() <= transcript.len())
        };
        let stored = engine.prefixes.reply(&memo::key(&request)).and_then(|bytes| Unfinished::decode(&bytes));
        match (stored.filter(is_of_use), &remembered) {
            (Some(Unfinished { transcript, digest }), _) => {
                self.resumed_a_reply = true;
                self.output.replay(&transcript, digest)?;
            }
            (None, Some(transcript)) => self.output.replay(transcript, None)?,
            (None, None) => {}
        }
        // With no token to give, a new prompt is still worth reading if that warms the saved prefixes.
        if self.output.is_complete() && (remembered.is_some() || !engine.prefixes.is_on()) {
            self.stats.cached_tokens = remembered.map_or(0, |_| request.prompt.ids.len());
            self.end = Some(Ok(()));
        }
        Ok(())
    }

    pub fn usage(&self, pools: &Pools) -> Usage {
        let tokens = self.output.history().len();
        let segment = self.pass.as_ref().map(|pass| &pass.segment);
        let images = self.viewing.usage(&self.output.request.images, segment, pools);
        let text = match (&self.pass, &self.sequence) {
            (Some(pass), _) => pass.usage(tokens, pools),
            (None, Some(sequence)) => {
                let state = if sequence.tokens().is_empty() { 0 } else { pools.sizes.recurrent };
                Usage::bytes(state + tokens as u64 * pools.sizes.per_token)
            }
            (None, None) => Usage::default(),
        };
        text + images
    }

    /// Its pass, if that is a prompt's and is to go on.
    pub fn prompt_pass(&self) -> Option<&OpenPass> {
        self.pass.as_ref().filter(|pass| !pass.segment.is_verify_block() && self.end.is_none())
    }

    pub fn parent(&self) -> Option<u64> {
        self.pass.as_ref()?.parent
    }

    /// The tokens that its sequence holds.
    pub fn position(&self) -> usize {
        self.sequence.as_ref().map_or(0, |sequence| sequence.tokens().len())
    }

    /// Starts from the longest saved prefix.
    pub fn resume(&mut self, engine: &mut Engine) -> Result<()> {
        self.phase_start.get_or_insert_with(|| Tally::of(&engine.model));
        if self.output.awaits_scores() {
            let known = engine.scores.longest(&self.output.request);
            self.output.adopt_scores(known);
            known.len().checked_sub(1).into_iter().for_each(|landmark| self.landmarks.add(landmark));
        }
        let known = &self.output.history()[..self.output.first_row_needed()];
        let saved = engine.prefixes.longest(known, &self.landmarks.all, engine.drafting.rows_owner());
        let shared = engine.recent.shared(known);
        self.start_from(saved.map_or_else(|| engine.model.new_sequence(), Ok)?);
        if !self.is_known && engine.needs_landmarks() {
            self.landmarks.part_at(self.output.history(), shared, self.saved, engine.served().codec.tokenizer());
        }
        engine.drafting.equip(&mut self.drafters, &self.output.request, |_| false);
        Ok(())
    }

    pub fn start_from(&mut self, sequence: Sequence) {
        self.saved = sequence.tokens().len();
        if self.stats.prefill.passes == 0 {
            self.stats.cached_tokens = self.saved.min(self.output.request.prompt.ids.len());
        }
        self.stage = Stage::Reading(self.saved..self.output.history().len());
        self.sequence = Some(sequence);
    }

    pub fn begin_chunk(&mut self, pass: OpenPass, layers: usize) {
        self.cost = PassCost::new(true, pass.segment.tokens().len());
        self.viewing.begin(&self.output.request.images, &pass.segment);
        self.pass = Some(pass);
        self.report_progress(layers);
    }

    pub fn report_progress(&mut self, layers: usize) {
        let (Stage::Reading(unread), Some(OpenPass { segment, .. })) = (&self.stage, &self.pass) else { return };
        let chunk = segment.positions();
        let done = (chunk.start - unread.start) * layers + chunk.len() * segment.layer;
        let progress =
            Progress { done: done as u64, total: (unread.len() * layers) as u64, layer: segment.layer, layers };
        self.output.caller.event(Event::Progress(progress));
    }

    /// Makes a segment of the anchor, which the model has chosen but not yet read, and the drafts after it.
    pub fn begin_round(&mut self, engine: &mut Engine, room: Room) {
        let Some(sequence) = &mut self.sequence else { return };
        let mut rows = self.output.history()[sequence.tokens().len()..].to_vec();
        rows.extend(engine.drafting.propose(&mut self.drafters, &engine.model, sequence, &self.output, room));
        let segment = engine.model.new_segment(sequence, &rows, Keep::Undecided);
        self.cost = PassCost::new(false, rows.len());
        self.pass = Some(OpenPass { segment, group: self.group, parent: None, states: 1, was_paused: false });
    }

    /// The rows of its segment whose logits it needs.
    pub fn rows_needed(&self, segment: &Segment) -> Range<usize> {
        let Range { start, end } = segment.positions();
        self.output.first_row_needed().clamp(start, end) - start..end - start
    }

    /// Emits each row's choice, up to and including the first that the next row didn't guess. Gives their number.
    pub fn verify(&mut self, engine: &Engine, logits: &[f32], vocab: usize) -> Result<usize> {
        let rows = self.pass.as_ref().map_or(&[][..], |pass| pass.segment.tokens());
        let mut kept = 0;
        for logits in logits.chunks(vocab) {
            kept += 1;
            let was_guessed = self.output.choose(logits, rows.get(kept).copied())?;
            if !was_guessed || self.output.room() == 0 || self.output.has_just_reasoned() && engine.needs_landmarks() {
                break;
            }
        }
        Ok(kept)
    }

    /// Ends its pass, of which the first `kept` rows stay.
    pub fn commit(&mut self, engine: &mut Engine, kept: usize) -> Result<()> {
        // A commit that fails leaves the sequence of no use, so it is put back only afterwards.
        let (Some(pass), Some(mut sequence)) = (self.pass.take(), self.sequence.take()) else { return Ok(()) };
        let (marks, tiles) = engine.model.commit_segment(&mut sequence, pass.segment, kept)?;
        engine.drafting.observe(&mut self.drafters, &engine.model, &mut sequence, tiles, kept);
        self.cost.own.kept = kept;
        match self.stage.clone() {
            Stage::Reading(unread) => {
                self.stats.prefill.passes += 1;
                self.end_chunk(engine, &mut sequence, marks, unread.end);
            }
            _ => {
                self.stats.decode.passes += 1;
                self.stats.drafted += self.cost.own.rows - 1;
                self.stats.accepted += kept - 1;
                // Or one changed byte in an echoed call would cost all of the reasoning.
                if self.output.has_just_reasoned() && engine.needs_landmarks() {
                    engine.drafting.settle(&mut self.drafters, &engine.model, &mut sequence);
                    engine.prefixes.save(sequence.clone());
                }
            }
        }
        if pass.was_paused {
            engine.prefixes.forget_paused(sequence.tokens(), engine.drafting.rows_owner());
        }
        if self.stage == Stage::Decoding && self.output.is_complete() {
            self.end = Some(Ok(()));
        }
        self.sequence = Some(sequence);
        Ok(())
    }

    fn end_chunk(&mut self, engine: &mut Engine, sequence: &mut Sequence, marks: Vec<Mark>, end: usize) {
        let is_last = sequence.tokens().len() == end;
        if !marks.is_empty() || !is_last {
            engine.drafting.settle(&mut self.drafters, &engine.model, sequence);
        }
        if engine.prefixes.is_on() {
            marks.into_iter().for_each(|mark| engine.prefixes.save(sequence.at(mark)));
            engine.scores.keep(&self.output.request, &self.output.transcript().prompt);
            if !is_last {
                engine.prefixes.save(sequence.clone());
                self.saved = sequence.tokens().len();
            }
        }
        if is_last {
            self.stage = Stage::Decoding;
            if !self.has_decoded {
                self.close_phase(engine);
                self.phase_start = Some(Tally::of(&engine.model));
                self.has_decoded = true;
            }
        }
    }

    fn close_phase(&mut self, engine: &Engine) {
        let Some(start) = self.phase_start.take() else { return };
        match self.has_decoded {
            true => self.stats.decode = self.stats.close(self.stats.decode.passes, &start, &engine.model),
            false => self.stats.prefill = self.stats.close(self.stats.prefill.passes, &start, &engine.model),
        }
    }

    /// Saves its sequence and gives up its memory. If `goes_on`, it or its retry will need that state, and a prompt's
    /// unfinished pass is given back with its sequence.
    pub fn put_away(&mut self, engine: &mut Engine, goes_on: bool) -> Option<(Sequence, OpenPass)> {
        // A branch's sequence is incomplete until its parent is done.
        let is_whole = self.parent().is_none() && engine.prefixes.is_on();
        let pass = self.pass.take().filter(|pass| !pass.segment.is_verify_block() && pass.segment.layer > 0);
        let mut sequence = self.sequence.take().filter(|_| is_whole);
        if let Some(sequence) = &mut sequence {
            engine.drafting.settle(&mut self.drafters, &engine.model, sequence);
            match sequence.tokens().len() > self.saved {
                true if goes_on => engine.prefixes.save_for_retry(sequence.clone()),
                true => engine.prefixes.save(sequence.clone()),
                false => {}
            }
        }
        engine.drafting.release(&mut self.drafters);
        self.viewing = Viewing::default();
        self.stage = Stage::Waiting;
        sequence.zip(pass).filter(|_| goes_on)
    }

    /// Keeps the text so far for a retry, if `may_retry`, and completes the figures.
    pub fn close(&mut self, engine: &mut Engine, may_retry: bool) {
        self.close_phase(engine);
        if !self.has_decoded {
            self.stats.decode = self.stats.close(0, &Tally::of(&engine.model), &engine.model);
        }
        self.stats.drafters = self.drafters.stats();
        let request = &self.output.request;
        engine.replies.keep(request, self.output.transcript());
        if self.is_known {
            engine.recent.keep(self.output.history());
        }
        match self.output.unfinished().filter(|_| may_retry).and_then(Unfinished::encode) {
            Some(reply) => engine.prefixes.save_reply(&memo::key(request), &reply),
            None if self.resumed_a_reply => engine.prefixes.forget_reply(&memo::key(request)),
            None => {}
        }
    }
}
