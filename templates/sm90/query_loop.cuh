// What the main loops with resident queries share. Key tiles stream past, the last first.
//% include "mask/mask_bits.cuh"

template <int GROUPS_, int KEYS, bool TRIM_FIRST> struct QueryLoop {
    static constexpr bool OVER_KEYS = false;
    static constexpr int GROUPS = GROUPS_, ROWS = 64 * GROUPS;
    using QTile = Tile<64, D_QK>; // one for each warpgroup
    using KTile = Tile<KEYS, D_QK>;
    using VTile = Tile<KEYS, D_V>;

    DEVICE static int key_tiles(int keys) { return (keys + KEYS - 1u) / KEYS; }

    DEVICE static StreamedTiles<false, ROWS, KEYS> streamed_tiles(const fg_params &params,
                                                                  const Work &work) {
        return {work.place(params, work.head), work.row};
    }

    // With TRIM_FIRST, warpgroups that a causal sequence leaves idle sit in its first tile, which
    // sees the fewest keys, at negative rows. Any mask is guessed to show later queries more.
    DEVICE static void place(const fg_params &params, Position at, Work &work) {
        const int length = work.queries.length;
        const int idle = CAUSAL && TRIM_FIRST && !MASKED ? (at.tiles * ROWS - length) / 64 * 64 : 0;
        work.row = (CAUSAL || MASKED ? at.tiles - 1 - at.rank : at.rank) * ROWS - idle;
        const Mask mask(params, length, work.keys.length);
        work.steps = key_tiles(mask.key_end(min(work.row + ROWS, length) - 1));
        if constexpr (MASKED) work.steps = streamed_tiles(params, work).count(params, work.end);
    }

    // The loader's next key tile, when j remain after it.
    DEVICE static Step next_step(const fg_params &params, const Work &work,
                                 VisibleTileIterator &iterator, int j) {
        bool unmasked = false;
        if constexpr (MASKED) iterator.next(params, streamed_tiles(params, work), j, unmasked);
        return {j, unmasked};
    }

    // Which key tiles a warpgroup's rows of one work tile see, and which need a mask. All of it is
    // uniform.
    struct MaskBounds {
        Mask mask;          // as seen from the warp's first row
        int unmasked_tiles; // so many key tiles need no mask, or else say so themselves
        int tiles;          // and so many are seen at all, but at least one
        Place place;
        int first; // the warp's row

        DEVICE MaskBounds() {}
        DEVICE MaskBounds(const fg_params &params, const Work &work, Consumer self) {
            const Mask whole(params, work.queries.length, work.keys.length);
            const int row = work.row + 64 * self.group;
            const bool idle = (u32)row >= (u32)work.queries.length;
            place = work.place(params, work.head), first = row + self.warp_row;
            mask = whole.from_query(first);
            unmasked_tiles = (u32)whole.key_end(row) / KEYS;
            tiles = idle ? 1 : max(min(key_tiles(whole.key_end(row + 63)), work.steps), 1);
            if (MASKED) unmasked_tiles = tiles = 0x7fffffff;
        }

        template <class KPipe> DEVICE Step step(KPipe k, int j) const {
            return k.step(j, j < unmasked_tiles);
        }
        DEVICE Site<false> site(Step step) const {
            return Site<false>::at(place, first, step.tile * KEYS);
        }

        // Replaces the tile's hidden scores by `value`.
        template <int N>
        DEVICE void apply(const fg_params &params, float (&x)[N], Step step, float value) const {
            if (step.unmasked) return;
            if constexpr (MASKED) return site(step).hide(params, x, value);
            hide_from(x, mask.key_end(own_row(0)) - step.tile * KEYS,
                      mask.key_end(own_row(1)) - step.tile * KEYS, value);
        }
    };
};
