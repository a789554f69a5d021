// What the sweeps of the mma.sync family share. A block takes one resident tile, and all of its
// warps both copy and compute.
//% include "ptx/barrier.cuh"
//% include "common/visible.cuh"
//% include "common/mask.cuh"
//% include "common/schedule.cuh"
//% include "sm80/tile.cuh"
//% include "sm80/product.cuh"

// The shuffle tells the compiler that this is the same in all lanes.
DEVICE int warp_id() { return shuffle(threadIdx.x / 32, 0); }

// A block's resident tile. It is kept in shared memory, which leaves the registers to the main
// loop.
struct Work {
    int batch, head, row;
    int key_head;
    Span queries, keys;

    // False if there is none: a packed problem's grid is an upper bound.
    template <class Sweep> DEVICE static bool take(const fg_params &params, u32 at) {
        Position p;
        if (!Schedule<Sweep>{params}.next(p)) return false;
        const u32 tile = CAUSAL && !Sweep::OVER_KEYS ? p.tiles - 1 - p.rank : p.rank;
        const u32 head = Sweep::OVER_KEYS ? p.head * params.group : p.head;
        const u32 key_head = Sweep::OVER_KEYS ? p.head : head / params.group;
        const Span q = span_of(params.queries, p.batch), k = key_span(params, p.batch);
        if (threadIdx.x == 0) {
            store_shared4(at, {{(u32)p.batch, head, tile * Sweep::ROWS, key_head}});
            store_shared4(at + 16, {{(u32)q.start, (u32)q.length, (u32)k.start, (u32)k.length}});
        }
        sync_block();
        return true;
    }

    DEVICE static Work read(const fg_params &params, u32 at) {
        const Words4 a = load_shared4(at), b = PACKED || CACHED ? load_shared4(at + 16) : Words4{};
        return {(int)a.word[0],
                (int)a.word[1],
                (int)a.word[2],
                (int)a.word[3],
                PACKED ? Span{(int)b.word[0], (int)b.word[1]} : span_of(params.queries, 0),
                PACKED || CACHED ? Span{(int)b.word[2], (int)b.word[3]} : span_of(params.keys, 0)};
    }

    // With resident keys, `head` is the first of their group.
    DEVICE Slice query_slice() const { return {batch, head, queries}; }
    DEVICE Slice key_slice() const { return {batch, key_head, keys}; }

    DEVICE Mask mask(const fg_params &params) const {
        return Mask(params, queries.length, keys.length);
    }
    DEVICE Place place(const fg_params &params, int member = 0) const {
        return place_of(params, batch, head + member, queries, keys);
    }
};

// A streamed tile.
struct Step {
    int tile;  // -1 after the last
    bool open; // nothing in it is hidden
};

// Goes through the streamed tiles from end - 1 down to `begin`, or those that a variant may show.
struct Walk {
    int begin;
    TileWalk visible;

    DEVICE Walk(int first, int end) : begin(first), visible{end} {}

    // tiles() gives the sweep's Passing.
    template <class Tiles> DEVICE Step next(const fg_params &params, Tiles tiles) {
        Step step = {-1, false};
        if (MASKED) {
            visible.next(params, tiles(), step.tile, step.open);
        } else if (--visible.base >= begin) {
            step.tile = visible.base;
        }
        return step;
    }
};
