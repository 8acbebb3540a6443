//! However a sequence is cut into passes, and whatever was tried and dropped in between, its logits are the same.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use deltafin_kernels::Cpu;
use deltafin_kv::{Keep, Segment, Sequence};
use deltafin_storage::{CacheRoom, Residency, Store};
use deltafin_verifier::{Blueprint, Model, ModelError};

fn tiny(expert_cache: u64) -> Model {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/k3-tiny");
    let blueprint = Blueprint::open(&Store::alone(&folder).unwrap(), false).unwrap();
    let residency = Residency::whole(&blueprint.weights.footprint, false);
    blueprint
        .load(Arc::new(Cpu::new(None, None).unwrap()), &residency, CacheRoom { memory: expert_cache, card: 0 })
        .unwrap()
}

/// The bits of the kept rows' logits.
fn advance(model: &mut Model, sequence: &mut Sequence, tokens: &[u32], kept: usize, keep: Keep) -> Vec<u32> {
    let pass = model.pass(sequence, tokens, keep, &mut |_| ControlFlow::Continue(())).unwrap();
    let logits = model.logits(&pass, 0..kept).unwrap();
    model.commit(sequence, pass, kept).unwrap();
    logits.into_iter().map(f32::to_bits).collect()
}

#[test]
fn rejected_rows_cancelled_passes_and_forks_leave_no_trace() {
    let mut random = fastrand::Rng::with_seed(4);
    let tokens: Vec<u32> = (0..600).map(|_| random.u32(0..512)).collect();
    let mut model = tiny(u64::MAX);
    let mut sequence = model.new_sequence().unwrap();
    let at_once = advance(&mut model, &mut sequence, &tokens, tokens.len(), Keep::All);

    for expert_cache in [0, 300_000, u64::MAX] {
        let mut model = tiny(expert_cache);
        let (mut sequence, mut in_pieces) = (model.new_sequence().unwrap(), Vec::new());
        while sequence.tokens().len() < tokens.len() {
            let rest = &tokens[sequence.tokens().len()..];
            let most = if random.bool() { 3 } else { 30 };
            let right = &rest[..random.usize(1..=most).min(rest.len())];
            let wrong: Vec<u32> = (0..random.usize(1..20)).map(|_| random.u32(0..512)).collect();
            let keep = if random.bool() { Keep::All } else { Keep::Undecided };
            match random.u8(0..4) {
                0 => {
                    let last = random.usize(0..=7);
                    let mut watch =
                        |done| if done == last { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
                    assert!(matches!(model.pass(&mut sequence, &wrong, keep, &mut watch), Err(ModelError::Cancelled)));
                }
                1 => drop(advance(&mut model, &mut sequence.clone(), &wrong, wrong.len(), keep)),
                2 => in_pieces.extend(advance(&mut model, &mut sequence, right, right.len(), keep)),
                _ => in_pieces.extend(advance(
                    &mut model,
                    &mut sequence,
                    &[right, &wrong].concat(),
                    right.len(),
                    Keep::Undecided,
                )),
            }
        }
        assert!(in_pieces == at_once, "cache of {expert_cache}");
    }
}

#[test]
fn segments_that_share_layers_in_any_way_get_their_own_logits() {
    let mut random = fastrand::Rng::with_seed(9);
    for round in 0..40 {
        let mut model = tiny([0, 300_000, u64::MAX][round % 3]);
        let layers = model.shape().layers.len();
        let mut texts: Vec<Vec<u32>> = Vec::new();
        let mut sequences = Vec::new();
        let mut segments: Vec<Segment> = Vec::new();
        let mut parents = Vec::new();
        model.set_tile_rows(random.usize(1..80));

        // Each step lets another in, or takes some of those at one layer through it.
        while segments.len() < 5 || segments.iter().any(|segment| segment.layer < layers) {
            if segments.len() < 5 && (segments.is_empty() || random.bool()) {
                let most = if random.bool() { 8 } else { 300 };
                let own = Vec::from_iter((0..random.usize(1..most)).map(|_| random.u32(0..512)));
                let mut sequence = model.new_sequence().unwrap();
                let parent = random.usize(0..=segments.len());
                let point = segments
                    .get(parent)
                    .and_then(|segment| segment.branch_point(&sequences[parent], random.usize(0..400)));
                let origin = point.map(|point| segments[parent].branch(&sequences[parent], point, &mut sequence));
                let marks = [sequence.tokens().len() + own.len().div_ceil(2)];
                let keep = if own.len() < 8 && origin.is_none() { Keep::Undecided } else { Keep::Marking(&marks) };
                let mut segment = model.new_segment(&sequence, &own, keep);
                segment.offloads = random.bool();
                origin.into_iter().for_each(|origin| segment.follow(origin));
                parents.push(point.map(|_| parent));
                texts.push([sequence.tokens(), &own].concat());
                sequences.push(sequence);
                segments.push(segment);
                continue;
            }
            let layer = segments[random.usize(0..segments.len())].layer;
            let mut chosen: Vec<bool> = Vec::new();
            for (segment, parent) in segments.iter().zip(&parents) {
                let may_go = parent.is_none_or(|parent| segments[parent].layer > layer || chosen[parent]);
                chosen.push(segment.layer == layer && layer < layers && may_go && random.u8(0..4) > 0);
            }
            let all = segments.iter_mut().zip(&mut sequences).zip(chosen);
            let mut members = Vec::from_iter(all.filter_map(|(member, is_chosen)| is_chosen.then_some(member)));
            if !members.is_empty() {
                model.layer(&mut members).unwrap();
            }
        }

        let wanted = Vec::from_iter(segments.iter().map(|segment| (segment, 0..segment.tokens().len())));
        let shared = Vec::from_iter(model.finish(&wanted).unwrap().into_iter().map(f32::to_bits));
        model.set_tile_rows(usize::MAX);
        let mut alone = Vec::new();
        for (text, segment) in texts.iter().zip(&segments) {
            let mut sequence = model.new_sequence().unwrap();
            let logits = advance(&mut model, &mut sequence, text, text.len(), Keep::All);
            alone.extend_from_slice(&logits[segment.positions().start * model.shape().vocab..]);
        }
        assert!(shared == alone, "round {round}");
    }
}
