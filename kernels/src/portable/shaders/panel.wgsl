// Widens rows into a panel, [16 turns, depth, width]. The lanes take turns in the order in which they are added. A thread
// has four columns of four rows.

struct Args { weights: Weights, depth: u32, width: u32, padding: u32 }

var<immediate> args: Args;
@group(0) @binding(2) var<storage, read_write> panel: array<vec4f>;

// Rows past the end repeat the last.
fn four_columns(row: u32, col: u32) -> vec4f {
    let own = min(row, args.weights.rows - 1u);
    return widened(args.weights.format, fetched(args.weights.format, own, col), own, col);
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = 32u * group.y + thread % 8u * 4u;
    let col = 128u * group.x + thread / 8u * 4u;
    let padding = bitcast<vec4f>(vec4u(args.padding));
    var columns = Square(padding, padding, padding, padding);
    if col < args.weights.cols {
        let rows = Square(four_columns(row, col), four_columns(row + 1u, col), four_columns(row + 2u, col), four_columns(row + 3u, col));
        columns = transposed(rows);
    }
    // A lane's turn is its number with the bits reversed.
    let turn = col / 8u % 2u + col / 4u % 2u * 2u;
    let at = ((turn * args.depth + col / 16u) * args.width + row) / 4u;
    let four_turns = args.depth * args.width;
    panel[at] = columns.a;
    panel[at + 2u * four_turns] = columns.b;
    panel[at + four_turns] = columns.c;
    panel[at + 3u * four_turns] = columns.d;
}
