// Backward attention with mma.sync for head dims above 256, in 99 KB of shared memory. One launch
// keeps keys resident and gives dK and dV, and another keeps queries and gives dQ. Every sum has a
// fixed order.

//% include "tile/prelude.cuh"
//% include "ptx/copy.cuh"
//% include "sm90/pipeline.cuh"
//% include "softmax/weights.cuh"
//% include "aux/backward_rows.cuh"

namespace wide {

constexpr int CLUSTER = 1;
$(wide.offsets)

//% include "wide/places.cuh"
//% include "wide/gather.cuh"
//% include "wide/portable_team.cuh"

template <bool BY_KEYS> struct Gradients : Team {
    static constexpr bool OVER_KEYS = BY_KEYS;
    static constexpr int ROWS = RESIDENT;

    // Q or K, and dO or V, of each side.
    using Own = Rows<OWN, RESIDENT, D_QK>;
    using OwnValues = Rows<OWN_VALUES, RESIDENT, D_V>;
    using Other = Rows<OTHER, STREAMED, D_QK>;
    using OtherValues = Rows<OTHER_VALUES, STREAMED, D_V>;

    // Gives P and dS for the streamed rows from `first` on.
    DEVICE void weigh(const fg_params &params, Slice queries, Slice keys, int row,
                      int first) const {
        const Place place = place_of(params, queries.batch, queries.head, queries.span, keys.span);
        const Site<BY_KEYS> site = Site<BY_KEYS>::at(place, row, first + 16 * strip());
        find_weights<Own, OwnValues, Other, OtherValues>([&](float(&s)[8], float(&dp)[8],
                                                             u32(&p)[4]) {
            RowStats stats[4]; // of the thread's columns, or else of its rows
            bool large = false;
            UNROLL for (int n = 0; n < (BY_KEYS ? 4 : 2); n++) {
                stats[n] =
                    RowStats(params, queries, site.query(BY_KEYS ? n / 2 * 4 + n % 2 : 2 * n));
                large |= is_large(stats[n].lse);
            }
            auto of = [&](int i) { return stats[BY_KEYS ? i / 4 * 2 + i % 2 : row_of(i)]; };
            Weights<BY_KEYS, 8> weights(params, site, vote_any(large));
            UNROLL for (int i = 0; i < 8; i++) weights.take(s, p, i, of(i).lse);
            Words4 offsets;
            UNROLL for (int n = 0; n < 4; n++) offsets.word[n] =
                as_bits(Stats::in_offset(stats[n].correction));
            if (BY_KEYS) weights.correct(s, p, 0, offsets);
            weights.hide(s, p);
            UNROLL for (int i = 0; i < 8; i++) dp[i] = weights.gradient(s, i, dp[i], of(i).delta);
            weights.finish(s, p);
        });
    }

    template <int WIDTH>
    DEVICE void close(const fg_params &params, const fg_view &view, Slice slice, int row,
                      const float (&sums)[boxes_of(WIDTH)][8], const float (&factor)[2]) const {
        check_gradient(params, *(const float(*)[8 * boxes_of(WIDTH)]) sums);
        UNROLL for (int r = 0; r < 2; r++)
            store<WIDTH>(slice.find(view, row + own_row(r)), sums, r, factor[r]);
    }

    DEVICE void run(const fg_params &params) const {
        Position at;
        if (!Schedule<Gradients>{params}.next(at)) return;
        const int row = ROWS * (CAUSAL && !BY_KEYS ? at.tiles - 1 - at.rank : at.rank);
        const Slice queries = {at.batch, BY_KEYS ? at.head * params.group : at.head,
                               span_of(params.queries, at.batch)};
        const Slice keys = {at.batch, queries.head / params.group, key_span(params, at.batch)};
        Own::load(warp, BY_KEYS ? params.k : params.q, BY_KEYS ? keys : queries, row);
        OwnValues::load(warp, BY_KEYS ? params.v : params.d_o, BY_KEYS ? keys : queries, row);

        float sums[Other::BOXES][8] = {}, dv[OtherValues::BOXES][8] = {};
        const StreamedTiles<BY_KEYS, RESIDENT, STREAMED> tiles = {
            place_of(params, at.batch, queries.head, queries.span, keys.span), row};
        VisibleTileIterator iterator = {tiles.tiles(params)};
        int tile;
        for (bool unmasked; iterator.next(params, tiles, tile, unmasked);) {
            ROLLED for (int member = 0; member < (BY_KEYS ? params.group : 1); member++) {
                const Slice head = {at.batch, queries.head + member, queries.span};
                const int first = tile * STREAMED;
                Other::load(warp, BY_KEYS ? params.q : params.k, BY_KEYS ? head : keys, first);
                OtherValues::load(warp, BY_KEYS ? params.d_o : params.v, BY_KEYS ? head : keys,
                                  first);
                weigh(params, head, keys, row, first);
                add<Other>(sums, DS);
                if (BY_KEYS) add<OtherValues>(dv, P);
                sync_block();
            }
        }
        copy_commit();
        copy_wait<0>(); // the resident rows, if no tile has needed them

        float factor[2] = {params.scale, params.scale};
        if (!BY_KEYS) dq_factors(params, queries, row, true, factor);
        close<D_QK>(params, BY_KEYS ? params.dk : params.dq, BY_KEYS ? keys : queries, row, sums,
                    factor);
        if (BY_KEYS) close<D_V>(params, params.dv, keys, row, dv, {1, 1});
    }
};

} // namespace wide

extern "C" __global__ void __launch_bounds__(32 * wide::TEAM, 1)
    fg_backward_keys(const __grid_constant__ fg_params params) {
    if (threadIdx.x < 32) {
        clear_padding(params.keys, params.batch, [&](Slice slice, int first, int count) {
            clear_rows<D_QK>(params.dk, slice, first, count);
            clear_rows<D_V>(params.dv, slice, first, count);
        });
        clear_dq_padding(params);
    }
    wide::Gradients<true>().run(params);
}

extern "C" __global__ void __launch_bounds__(32 * wide::TEAM, 1)
    fg_backward_queries(const __grid_constant__ fg_params params) {
    wide::Gradients<false>().run(params);
}

//% include "aux/backward_repair.cu"
