// Queries against one page of the cache. They are counted from the first row that is being worked on.

struct Page {
    heads: u32,
    // The page's first position, and the positions that the first row sees.
    first: u32,
    visible: u32,
    is_causal: u32,
}

fn depth_of(query: u32) -> u32 {
    let visible = args.page.visible + args.page.is_causal * (query / args.page.heads);
    return min(max(visible, args.page.first) - args.page.first, PAGE_ROWS);
}
