// The inputs of KDA's three convolutions. A `part` is the query's, the key's or the value's.

@group(0) @binding(0) var<storage, read> query_history: array<u32>;
@group(0) @binding(1) var<storage, read> key_history: array<u32>;
@group(0) @binding(2) var<storage, read> value_history: array<u32>;
@group(0) @binding(3) var<storage, read> query_rows: array<u32>;
@group(0) @binding(4) var<storage, read> key_rows: array<u32>;
@group(0) @binding(5) var<storage, read> value_rows: array<u32>;

// Of the history's `kept` values, followed by the rows' from `rows_at` on.
fn input_bits(part: u32, at: u32, kept: u32, rows_at: u32) -> u32 {
    if at < kept {
        switch part {
            case 0u: { return query_history[at]; }
            case 1u: { return key_history[at]; }
            default: { return value_history[at]; }
        }
    }
    switch part {
        case 0u: { return query_rows[at - kept + rows_at]; }
        case 1u: { return key_rows[at - kept + rows_at]; }
        default: { return value_rows[at - kept + rows_at]; }
    }
}
