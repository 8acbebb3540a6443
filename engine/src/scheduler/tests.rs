//! The scheduler in a simulated world.

use super::*;

/// The seconds of a layer by its rows.
type Curve = fn(f64) -> f64;
const DRIVES_BOUND: Curve = |rows| 0.01 * rows.min(400.0).powf(0.66) + rows * 6e-5;
const TRUNK_STREAMED: Curve = |rows| 0.2 + 0.04 * rows.min(400.0).powf(0.66) + rows * 1e-3;
const COMPUTE_BOUND: Curve = |rows| 0.004 + 0.002 * rows;

struct Request {
    arrives: f64,
    /// Of each pass, if it decodes. That goes on for ever.
    candidate: Candidate,
    first_token: Option<f64>,
}

fn request(id: u64, kind: Kind, rows: usize, arrives: f64) -> Request {
    Request { arrives, candidate: Candidate { id, group: id, kind, layer: 0, rows }, first_token: None }
}

struct World {
    layers: usize,
    curve: Curve,
}

fn worlds() -> impl Iterator<Item = World> {
    [8, 93]
        .into_iter()
        .flat_map(|layers| [DRIVES_BOUND, TRUNK_STREAMED, COMPUTE_BOUND].map(|curve| World { layers, curve }))
}

impl World {
    fn solo(&self, rows: usize) -> f64 {
        self.layers as f64 * (self.curve)(rows as f64)
    }

    /// Until every prompt is read. Gives each step's layer and ids.
    fn run(&self, requests: &mut [Request]) -> Vec<(usize, Vec<u64>)> {
        let mut scheduler = Scheduler::new(self.layers);
        let mut now = 0.0;
        let mut steps = Vec::new();
        let is_open = |request: &Request| request.first_token.is_none();
        while requests.iter().any(|request| is_open(request) && request.candidate.kind != Kind::Decode) {
            let ready = requests.iter().filter(|request| request.arrives <= now && is_open(request));
            let step = scheduler.choose(&Vec::from_iter(ready.map(|request| request.candidate))).unwrap();
            let ids = Vec::from_iter(step.ids());
            let members = Vec::from_iter(requests.iter_mut().filter(|request| ids.contains(&request.candidate.id)));
            assert!(members.iter().all(|member| member.candidate.layer == step.layer));
            let rows: usize = members.iter().map(|member| member.candidate.rows).sum();
            let seconds = if step.layer < self.layers { (self.curve)(rows as f64) } else { 1e-4 };
            now += seconds;
            for member in members {
                member.candidate.layer = (step.layer + 1) % (self.layers + 1);
                if step.layer == self.layers && member.candidate.kind != Kind::Decode {
                    member.first_token = Some(now - member.arrives);
                }
            }
            scheduler.record(&step, seconds);
            steps.push((step.layer, ids));
        }
        steps
    }
}

#[test]
fn a_short_request_waits_for_little_more_than_a_layer_of_a_long_one() {
    let others = [(Kind::Decode, 1), (Kind::Decode, 64), (Kind::Prompt, 600), (Kind::Prompt, 20_000)];
    for world in worlds() {
        for ((kind, rows), short) in others.into_iter().flat_map(|other| [1, 20, 100].map(|short| (other, short))) {
            for when in [0.01, 0.3, 0.7] {
                let mut requests =
                    [request(0, kind, rows, 0.0), request(1, Kind::Prompt, short, when * world.solo(rows))];
                world.run(&mut requests);
                let bound = 3.0 * world.solo(short) + (world.curve)(rows as f64);
                let took = requests[1].first_token.unwrap();
                assert!(took <= bound, "{} layers, {short} behind {kind:?} of {rows}: {took} > {bound}", world.layers);
            }
        }
    }
}

#[test]
fn a_long_prompt_has_half_the_time_and_takes_its_layers_with_the_decoding_pass() {
    for world in worlds() {
        let mut requests = [request(0, Kind::Decode, 1, 0.0), request(1, Kind::Prompt, 6769, 0.1)];
        let steps = world.run(&mut requests);
        let ratio = requests[1].first_token.unwrap() / world.solo(6769);
        assert!((1.7..=2.2).contains(&ratio), "{ratio}");
        let alone = steps.iter().filter(|(layer, ids)| *ids == [1] && *layer < world.layers).count();
        assert!(alone <= world.layers / 4, "{alone} of {}", world.layers);
    }
}

#[test]
fn prompts_that_arrive_nearly_together_end_in_one_pass() {
    for world in worlds() {
        let arrival = |id: u64| id.min(2) as f64 * (world.curve)(30.0) * 0.9;
        let mut requests = Vec::from_iter((0..50).map(|id| request(id, Kind::Prompt, 30 + id as usize, arrival(id))));
        let steps = world.run(&mut requests);
        assert!(steps.len() <= world.layers + 1 + 4, "{}", steps.len());
    }
}

#[test]
fn a_steady_stream_of_prompts_holds_none_of_them_for_long() {
    let world = World { layers: 93, curve: DRIVES_BOUND };
    let solo = world.solo(50);
    let mut requests = Vec::from_iter((0..60).map(|id| request(id, Kind::Prompt, 50, id as f64 * 0.3 * solo)));
    world.run(&mut requests);
    // With equal shares and no pass shared, the first would take (e^3.33 - 1) / 3.33 of its solo time.
    assert!(requests[0].first_token < Some(8.1 * solo), "{:?} against {solo}", requests[0].first_token);
}

#[test]
fn a_background_prompt_runs_only_when_nothing_else_can_or_its_retry_needs_it() {
    let world = World { layers: 8, curve: DRIVES_BOUND };
    let steps = world.run(&mut [request(0, Kind::Background, 50, 0.0), request(1, Kind::Prompt, 50, 0.0)]);
    assert!(steps[..9].iter().all(|(_, ids)| *ids == [1]) && steps.len() == 18);

    let mut retry = request(1, Kind::Prompt, 10, 0.5 * world.solo(5000));
    retry.candidate.group = 0;
    let steps = world.run(&mut [request(0, Kind::Background, 5000, 0.0), retry]);
    assert_eq!(steps.last(), Some(&(8, vec![1, 0])));
}

#[test]
fn in_any_crowd_every_prompt_ends_and_none_overtakes_one_of_its_group() {
    let mut random = fastrand::Rng::with_seed(5);
    for world in (0..10).flat_map(|_| worlds()) {
        let mut requests = vec![request(0, Kind::Decode, 3, 0.0)];
        for id in 1..12 {
            let mut next = request(id, Kind::Prompt, 1 << random.u32(0..11), id as f64 * world.solo(9) * 0.3);
            next.candidate.group = random.u64(1..5);
            requests.push(next);
        }
        let steps = world.run(&mut requests);
        let taken = |id: u64, layer: usize| steps.iter().position(|step| step.0 == layer && step.1.contains(&id));
        for (earlier, later) in requests[1..].iter().flat_map(|a| requests[1..].iter().map(move |b| (a, b))) {
            let [a, b] = [earlier, later].map(|request| request.candidate);
            let keeps_behind = (0..=world.layers).all(|layer| taken(a.id, layer) <= taken(b.id, layer));
            assert!(a.group != b.group || a.id > b.id || keeps_behind);
        }
    }
}
