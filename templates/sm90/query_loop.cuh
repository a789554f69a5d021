// What the sweeps with resident queries share. Key tiles stream past, the last first.
//% include "mask/mask_bits.cuh"

template <int GROUPS_, int KEYS, bool TRIM_FIRST> struct QuerySweep {
    static constexpr bool OVER_KEYS = false;
    static constexpr int GROUPS = GROUPS_, ROWS = 64 * GROUPS;
    using QTile = Tile<64, D_QK>; // one for each warpgroup
    using KTile = Tile<KEYS, D_QK>;
    using VTile = Tile<KEYS, D_V>;

    DEVICE static int key_tiles(int keys) { return (keys + KEYS - 1u) / KEYS; }

    DEVICE static Passing<false, ROWS, KEYS> passing(const fg_params &params, const Work &work) {
        return {work.place(params, work.head), work.row};
    }

    // With TRIM_FIRST, warpgroups that a causal sequence leaves idle sit in its first tile, which
    // sees the fewest keys, at negative rows. Any mask is guessed to show later queries more.
    DEVICE static void place(const fg_params &params, Position at, Work &work) {
        const int length = work.queries.length;
        const int idle = CAUSAL && TRIM_FIRST && !MASKED ? (at.tiles * ROWS - length) / 64 * 64 : 0;
        work.row = (CAUSAL || MASKED ? at.tiles - 1 - at.rank : at.rank) * ROWS - idle;
        const Mask mask(params, length, work.keys.length);
        work.steps = MASKED ? passing(params, work).count(params, work.end)
                            : key_tiles(mask.key_end(min(work.row + ROWS, length) - 1));
    }

    // The loader's next key tile, when j remain after it.
    DEVICE static Step next_step(const fg_params &params, const Work &work, TileWalk &walk, int j) {
        bool open = false;
        if constexpr (MASKED) walk.next(params, passing(params, work), j, open);
        return {j, open};
    }

    // How a warpgroup's rows of one work item meet the key tiles. All of it is uniform.
    struct Reach {
        Mask mask;      // as seen from the warp's first row
        int open_tiles; // so many key tiles need no mask, or else say so themselves
        int tiles;      // and so many are seen at all, but at least one
        Place place;
        int first; // the warp's row

        DEVICE Reach() {}
        DEVICE Reach(const fg_params &params, const Work &work, Consumer self) {
            const Mask whole(params, work.queries.length, work.keys.length);
            const int row = work.row + 64 * self.group;
            const bool idle = (u32)row >= (u32)work.queries.length;
            place = work.place(params, work.head), first = row + self.warp_row;
            mask = whole.from_query(first);
            open_tiles = (u32)whole.key_end(row) / KEYS;
            tiles = idle ? 1 : max(min(key_tiles(whole.key_end(row + 63)), work.steps), 1);
            if (MASKED) open_tiles = tiles = 0x7fffffff;
        }

        template <class KRing> DEVICE Step step(KRing k, int j) const {
            return k.step(j, j < open_tiles);
        }
        DEVICE Site<false> site(Step step) const {
            return Site<false>::at(place, first, step.tile * KEYS);
        }

        template <int N>
        DEVICE void survey(const fg_params &params, Step step, MaskBits<N> &mask_bits) const {
            mask_bits.show_all();
            if (!step.open) mask_bits.survey(params, site(step));
        }

        template <int N>
        DEVICE void hide(const fg_params &params, float (&x)[N], Step step, float value) const {
            if (step.open) return;
            if constexpr (MASKED) {
                site(step).hide(params, x, value);
            } else {
                hide_from(x, mask.key_end(own_row(0)) - step.tile * KEYS,
                          mask.key_end(own_row(1)) - step.tile * KEYS, value);
            }
        }
    };
};
