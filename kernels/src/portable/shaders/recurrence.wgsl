// KDA's recurrence over some rows. A thread has one value channel of a head, and turns its values into corrections.

struct Args { count: u32, dim: u32, first_row: u32, end_row: u32 }

var<immediate> args: Args;
@group(0) @binding(0) var<storage, read_write> out: array<f32>;
@group(0) @binding(1) var<storage, read_write> updates: array<f32>;
@group(0) @binding(2) var<storage, read_write> memory: array<f32>;
@group(0) @binding(3) var<storage, read> queries: array<f32>;
@group(0) @binding(4) var<storage, read> strengths: array<f32>;
