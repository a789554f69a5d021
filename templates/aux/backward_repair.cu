// Backward's slow path. The main kernels raise a flag where a gradient is not finite. This kernel
// then looks through all of them, and adds such rows up again.
//% include "schedule/query_tiles.cuh"
//% include "aux/slow_path.cuh"

constexpr int REPAIRED_COLUMNS = 64; // at a time

// P, as dV needs it, or else dS, for the 8 columns from `first` on.
template <bool BY_KEYS>
DEVICE void weigh_again(const fg_params &params, const Site<BY_KEYS> &site, int first,
                        Slice queries, Slice keys, bool for_values, float (&s)[4]) {
    const Slice own = BY_KEYS ? keys : queries, other = BY_KEYS ? queries : keys;
    const fg_view &left = BY_KEYS ? params.k : params.q, &right = BY_KEYS ? params.q : params.k;
    const fg_view &d_left = BY_KEYS ? params.v : params.d_o,
                  &d_right = BY_KEYS ? params.d_o : params.v;
    float dp[4] = {};
    multiply_rows<D_QK>(s, {own.find(left, site.row[0]), own.find(left, site.row[1])},
                        other.find(right, first + own_row(0)));
    multiply_rows<D_V>(dp, {own.find(d_left, site.row[0]), own.find(d_left, site.row[1])},
                       other.find(d_right, first + own_row(0)));

    const DropoutMask dropout(params, site.place[0]);
    const float kept = DROPOUT ? params.dropout.factor : 1;
    ROLLED for (int i = 0; i < 4; i++) { // each in turn passes through element 0
        Site<BY_KEYS> one = site;
        one.row[0] = row_of(i) ? site.row[1] : site.row[0], one.column += i % 2;
        const RowStats row(params, queries, one.query(0));
        float slope;
        const float p = row.probability(one.score(params, 0, s[0], slope));
        const bool dropped = DROPOUT && !dropout.keeps(params, one.query(0), one.key(0));
        const float ds = p * slope * ((dropped ? 0 : dp[0] * kept) - row.delta);
        UNROLL for (int e = 0; e < 3; e++) s[e] = s[e + 1], dp[e] = dp[e + 1];
        s[3] = p == 0 ? 0 : !for_values ? ds : dropped ? 0 : p * kept;
    }
}

// Looks through `width` columns of a gradient's 16 rows from `first` on. For those that are not
// finite, add(sums, column, columns, spoilt) adds up so many columns.
template <class Add>
DEVICE void repair_rows(const fg_view &view, Slice slice, int first, int width, float factor,
                        Add add) {
    ROLLED for (int column = 0; column < width; column += REPAIRED_COLUMNS) {
        const int columns = min(width - column, REPAIRED_COLUMNS);
        u64 rows[2];
        bool spoilt[2];
        UNROLL for (int r = 0; r < 2; r++) {
            rows[r] = slice.address(view, first + own_row(r)) + 2 * column;
            float check = 0;
            ROLLED for (int c = first_column(); slice.has(first + own_row(r)) && c < columns;
                        c += 8) {
                const u32 pair = load_global<u32>(rows[r] + 2 * c);
                check += 0 * widen(pair) + 0 * widen(pair >> 16);
            }
            spoilt[r] = !is_finite(row_sum(check));
        }
        if (!vote_any(spoilt[0] | spoilt[1])) continue;
        float sums[REPAIRED_COLUMNS / 2] = {};
        add(sums, column, columns, spoilt);
        store_some_rows(rows, sums, factor, columns, spoilt);
    }
}

// Repairs dK and dV, or else dQ, in the strips that fall to this warp.
template <bool BY_KEYS> DEVICE void repair_side(const fg_params &params) {
    using Strips = SequenceTile<16, BY_KEYS>;
    const fg_side &side = Strips::side(params);
    const i64 strips = Strips::count(params, params.batch) * side.heads;
    ROLLED for (i64 i = (i64)blockIdx.x * ROW_WARPS + threadIdx.x / 32; i < strips;
                i += (i64)gridDim.x * ROW_WARPS) {
        const u64 index = (u64)i / side.heads;
        const Strips strip(params, index);
        if (!strip.has(0)) continue;
        const int batch = strip.batch, head = i - index * side.heads, first = strip.first;
        const Slice keys = {batch, BY_KEYS ? head : head / params.group, key_span(params, batch)};
        const Span span = span_of(params.queries, batch);

        ROLLED for (int values = 0; values <= BY_KEYS; values++) {
            auto add = [&](auto &sums, int column, int columns, const bool(&spoilt)[2]) {
                ROLLED for (int member = 0; member < (BY_KEYS ? params.group : 1); member++) {
                    const Slice queries = {batch, BY_KEYS ? head * params.group + member : head,
                                           span};
                    auto weigh = [&](const Site<BY_KEYS> &site, int from, float(&s)[4]) {
                        weigh_again(params, site, from, queries, keys, values, s);
                        const fg_view &view = !BY_KEYS ? params.k : values ? params.d_o : params.q;
                        return (BY_KEYS ? queries : keys).address(view, from + own_row(0)) +
                               2 * column;
                    };
                    const Place place = place_of(params, batch, queries.head, span, keys.span);
                    add_seen_rows(params, sums, columns, Site<BY_KEYS>::at(place, first, 0), spoilt,
                                  weigh);
                }
            };
            const fg_view &gradient = !BY_KEYS ? params.dq : values ? params.dv : params.dk;
            repair_rows(gradient, {batch, head, strip.span}, first, values ? D_V : D_QK,
                        values ? 1 : params.scale, add);
        }
    }
}

extern "C" __global__ void __launch_bounds__(32 * ROW_WARPS, 1)
    fg_backward_repair(const __grid_constant__ fg_params params) {
    if (!load_global<u32>(spoilt_flag(params))) return;
    repair_side<false>(params);
    repair_side<true>(params);
}
