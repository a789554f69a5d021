// How decode's work is shared out.
//
// The query heads of a group, for all of a request's queries, are the rows of one key head. A
// strand is ROWS of them with all the keys they may see, in tiles of TILE keys. The strands of all
// requests lie end to end, and each team of blocks takes an equal stretch, however ragged the
// batch. A team's blocks walk the same keys for neighbouring heads, so that they read whole pages
// between them.

constexpr bool INVARIANT = $(spec.invariant);

// A request's lengths. With PEEK they are read past L1, which may then be done before the kernel
// ahead has ended: no later read can find a stale copy there.
struct Sizes {
    Span queries;
    int keys;

    template <bool PEEK = false> DEVICE static Sizes of(const fg_params &params, int i) {
        if (i >= params.batch) return {};
        Sizes sizes = {span_of<PEEK>(params.queries, i), key_span<PEEK>(params, i).length};
        if (overruns<PEEK>(params, i)) sizes.queries.length = 0; // left to spoil_overruns
        return sizes;
    }

    DEVICE Sizes of_lane(int lane) const {
        return {{(int)shuffle(queries.start, lane), (int)shuffle(queries.length, lane)},
                (int)shuffle(keys, lane)};
    }

    DEVICE bool differ(const Sizes &other) const {
        return keys != other.keys | queries.start != other.queries.start |
               queries.length != other.queries.length;
    }
};

struct Request : Sizes {
    int number;
    int first_key, tiles; // what a variant's mask leaves of the keys; at least one tile
    u32 row_tiles;        // 0 if the request is not this kernel's

    DEVICE Request() {}
    DEVICE Request(const fg_params &params, int i) : Request(params, i, Sizes::of(params, i)) {}
    DEVICE Request(const fg_params &params, int i, Sizes sizes)
        : Sizes(sizes), number(i), first_key(0), tiles(max((keys + TILE - 1u) / TILE, 1u)) {
        const bool ours = !$(decode.mixed) || queries.length <= $(short_queries);
        row_tiles = ours ? (rows(params) + ROWS - 1) / ROWS : 0;
        if constexpr (MASKED) trim(params);
    }

    DEVICE u32 rows(const fg_params &params) const { return queries.length * params.group; }

    DEVICE Place place(const fg_params &params, int head) const {
        return place_of(params, number, head, queries, {0, keys});
    }

    // Drops the tiles at either end that bounds prove hidden, by bisection.
    DEVICE void trim(const fg_params &params) {
        auto shows = [&](int first, int end) {
            Range q = {0, queries.length - 1}, k = {first * TILE, end * TILE - 1};
            return judge_by_bounds(params, place(params, 0), {0, params.queries.heads - 1}, q, k)
                .some;
        };
        int first = 0, end = tiles;
        ROLLED for (int step = 1 << highest_bit(tiles); step > 0; step /= 2) {
            if (first + step < end && !shows(first, first + step)) first += step;
            if (end - step > first && !shows(end - step, end)) end -= step;
        }
        first_key = first * TILE, tiles = end - first;
    }

    DEVICE u32 strands(const fg_params &params) const { return row_tiles * params.team_turns; }

    // Batch-invariant strands are cut after every so many tiles, and nowhere else.
    DEVICE u32 cut() const {
        constexpr u32 LEAST = (256 + TILE - 1) / TILE;
        const u32 most_pieces = max(FG_INVARIANT_SPLITS / row_tiles, 1u);
        return max((tiles + most_pieces - 1) / most_pieces, LEAST);
    }
    DEVICE u32 pieces() const { return (tiles + cut() - 1) / cut(); }
};

// The sum over this lane and those before it.
DEVICE u64 running_sum(u64 x) {
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const u64 earlier = (u64)shuffle_up(x >> 32, distance) << 32 | shuffle_up(x, distance);
        if (lane_id() >= distance) x += earlier;
    }
    return x;
}

// A block's way along its stretch, a tile at a time. Each warp keeps its own.
struct Walk {
    Request request;
    u32 strand;
    int tile;
    int head, row; // the strand's key head, and its first row
    i64 left;      // tiles of the stretch, this one included
    bool more;

    DEVICE static u64 cost_of(const fg_params &params, int i, Sizes sizes) {
        const Request request(params, i, sizes);
        return (u64)request.strands(params) * request.tiles;
    }

    // Returns the length of a stretch. Lane i has the sizes of request i, and for a batch of up to
    // 32 no others are read.
    DEVICE u64 start(const fg_params &params, Sizes sizes) {
        u64 cost = cost_of(params, lane_id(), sizes), through = running_sum(cost), later = 0;
        // Each warp starts elsewhere, so that between them they fetch all lengths at once.
        const u32 rest = max(params.batch - 1, 0) / 32 * 32,
                  own = threadIdx.x < rest ? threadIdx.x : lane_id();
        ROLLED for (u32 n = own; n < own / 32 * 32 + rest; n += 32) {
            const int i = 32 + (n < rest ? n : n - rest);
            later += cost_of(params, i, Sizes::of(params, i));
        }
        const u64 total = shuffle_wide(through + (rest ? running_sum(later) : 0), 31);
        const u32 teams = gridDim.x / params.team;
        const u64 quota = (total + teams - 1) / teams;
        u64 ahead = blockIdx.x / params.team * quota;
        more = ahead < total;
        if (!more) return quota;
        left = min(quota, total - ahead);

        int base = 0, found;
        ROLLED while ((found = vote_first(ahead < through)) < 0) {
            ahead -= shuffle_wide(through, 31), base += 32;
            more = base < params.batch; // unless the lengths changed meanwhile
            if (!more) return quota;
            sizes = Sizes::of(params, base + lane_id());
            cost = cost_of(params, base + lane_id(), sizes), through = running_sum(cost);
        }
        ahead -= shuffle_wide(through - cost, found);
        request = Request(params, base + found, sizes.of_lane(found));
        strand = ahead / request.tiles, tile = ahead - (u64)strand * request.tiles;
        enter(params);
        if (INVARIANT && tile % request.cut()) { // that piece is the team's before
            const int last =
                min((tile / request.cut() + 1) * request.cut(), (u32)request.tiles) - 1;
            left -= last - tile, tile = last;
            next(params);
        }
        return quota;
    }

    // Moves on to a request that has the strand, and finds its head and rows.
    DEVICE void enter(const fg_params &params) {
        ROLLED while (strand >= request.strands(params)) {
            more = request.number + 1 < params.batch;
            if (!more) return;
            request = Request(params, request.number + 1), strand = 0;
        }
        head = strand / request.row_tiles * params.team + blockIdx.x % params.team;
        row = strand % request.row_tiles * ROWS;
    }

    // Whether a piece of the strand ends with this tile.
    DEVICE bool ends_piece() const {
        return tile + 1 == request.tiles ||
               (INVARIANT ? (tile + 1) % request.cut() == 0 : left == 1);
    }

    DEVICE void next(const fg_params &params) {
        more = left > 1 || !ends_piece();
        left--, tile++;
        if (!more || tile < request.tiles) return;
        strand++, tile = 0;
        enter(params);
    }

    DEVICE int key(int crew) const { return request.first_key + tile * TILE + crew * KEYS; }
};

// What the strand's rows see of a step's keys.
struct MaskBits {
    Range heads, queries;

    DEVICE MaskBits() {}
    DEVICE MaskBits(const fg_params &params, const Walk &walk) {
        const u32 last = min((u32)walk.row + ROWS, walk.request.rows(params)) - 1;
        heads = {walk.head * params.group, (walk.head + 1) * params.group - 1};
        queries = {(int)((u32)walk.row / params.group), (int)(last / params.group)};
    }

    DEVICE Verdict judge(const fg_params &params, const Walk &walk, int key,
                         int count = KEYS) const {
        Range q = queries, k = {key, key + count - 1};
        const Verdict verdict = judge_by_bounds(params, walk.request.place(params, 0), heads, q, k);
        return {verdict.some, verdict.all && key + count <= walk.request.keys};
    }
};
