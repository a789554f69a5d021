// How persistent workers share numbered tiles. A worker is a block, or a CLUSTER of them.
template <int CLUSTER = 1> struct Tickets {
    u32 taken = 0;

    DEVICE static u32 worker() { return blockIdx.x / CLUSTER; }
    DEVICE static u32 workers() { return gridDim.x / CLUSTER; }

    // With a counter, whichever worker is free takes the next ticket. Without, they take turns,
    // forwards and backwards in alternate rounds, which evens out steadily falling costs. The
    // whole warp calls this.
    DEVICE u64 take(bool counted, u64 counter) {
        const u32 turn = taken++;
        if (!counted || CLUSTER > 1 || turn == 0)
            return u64{turn} * workers() + (turn % 2 ? workers() - 1 - worker() : worker());
        u64 ticket = 0;
        if (lane_id() == 0) ticket = count_up(counter);
        return workers() + shuffle_wide(ticket, 0);
    }
};

// Where tiles differ in cost, `size` heads run side by side, as many as fit L2, and each such group
// hands out its costliest tiles first. Counting from the end makes the last group a whole one,
// which shortens the tail. It may also be larger, with `last` heads.
struct GroupedTile {
    u32 head, cheapness; // 0 is the cheapest tile of its head

    DEVICE GroupedTile(u32 index, u32 heads, u32 tiles, u32 size, u32 last = 0) {
        u32 from_end = heads * tiles - 1 - index;
        if (from_end < last * tiles) {
            size = last;
        } else {
            from_end -= last * tiles, heads -= last;
        }
        const u32 later_heads = from_end / (size * tiles) * size;
        const u32 within = from_end - later_heads * tiles, members = min(size, heads - later_heads);
        cheapness = within / members, head = heads - 1 - later_heads - within % members;
    }
};
