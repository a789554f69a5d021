// A variant's functions, and how they and dropout apply to fragments.
//% include "tile/fragment.cuh"
//% include "schedule/sequence.cuh"

//% if spec.block_q > 0 then
enum { BLOCK_UNLISTED, BLOCK_PARTIAL, BLOCK_FULL };

//% end
// One query head of one sequence. Queries and keys are counted from the sequence's start.
struct Place {
    int batch, head;
    int len_q, len_k;
    int first_q, first_k; // packed: where the sequence starts in its tensors; else 0
    int shift;            // query i stands at key i + shift
    //% if spec.block_q > 0 then
    int least_block = BLOCK_UNLISTED, most_block = BLOCK_FULL; // the kinds that bounds allow for
    //% end
};

DEVICE Place place_of(const fg_params &params, int batch, int head, Span queries, Span keys) {
    return {batch,
            head,
            queries.length,
            keys.length,
            queries.start,
            keys.start,
            params.top_left ? 0 : keys.length - queries.length};
}

struct Range {
    int low, high; // both included
};

struct Verdict {
    bool some, all; // some scores may be visible; all certainly are

    DEVICE Verdict(bool any = false, bool every = false) : some(any), all(every) {}
    // Not the default one: NVRTC 13.0 can spin for good on such a struct if registers return it.
    DEVICE Verdict(const Verdict &other) : some(other.some), all(other.all) {}
};

// Where the mask reads tensors or divides, a variant specialises this: `prepare` computes WORDS
// from a fragment's column alone, and `shows` is variant_mask given those. If they SUFFICE, it
// ignores the column's number.
template <bool BY_KEYS> struct MaskColumn {
    static constexpr int WORDS = 0;
    static constexpr bool SUFFICE = false;
};

//% include "variant/strays.cuh"
//% include "mask/cells.cuh"

// Functions are called for queries and keys past a sequence's end too, and must not fault there.
//
// variant_score gives the score of query q + dq and key k + dk, whose product is `dot`. The offsets
// are constants. `slope` becomes its derivative by dot * params.scale.
// variant_bounds judges every combination of the heads, queries and keys, which all exist, and
// ignores place.head. Where the mask may stray, they are neither all hidden nor all visible.
// variant_gradients adds to its tensors' gradients, given `d` for the score.
//% if not variant.scored then
DEVICE float variant_score(const fg_params &params, const Place &, int, int, int, int, float dot,
                           float &slope) {
    slope = 1;
    return rounded_product(dot, params.scale);
}
//% end
//% if not variant.masked then
DEVICE bool variant_mask(const fg_params &, const Place &, int, int) { return true; }
DEVICE Verdict variant_bounds(const fg_params &, const Place &, Range, Range, Range) {
    return {true, true};
}
//% end
//% if variant.code ~= "" then
$(variant.code)
//% end

// Dropout hashes a score's position, so it depends on no tiling. The reference does alike.
//
// Queries q and q ^ 8 share a hash with keys k and k ^ 8, since one lane holds all four in either
// layout of a fragment. Their draws are four steps of a multiplicative generator that starts there.
struct DropoutMask {
    u32 of_queries, of_keys;

    DEVICE static u32 mix(u32 x) {
        x = (x ^ x >> 16) * 0x85ebca6bu;
        x = (x ^ x >> 13) * 0xc2b2ae35u;
        return x ^ x >> 16;
    }

    // Of the call. It loads the seed, so a main loop keeps it, and derives each head's from it.
    DEVICE explicit DropoutMask(const fg_params &params) {
        const fg_dropout &d = params.dropout;
        const u64 seed = d.seed + (DROPOUT ? load_optional(d.offset) : 0);
        const u32 low = seed, high = seed >> 32;
        of_queries = mix(mix(low + 1) ^ high), of_keys = mix(mix(high + 2) ^ low);
    }

    DEVICE DropoutMask(const DropoutMask &call, const Place &place)
        : of_queries(mix(call.of_queries + place.batch * 0x9e3779b1u + place.head)),
          of_keys(mix(call.of_keys + place.head * 0x85ebca77u + place.batch)) {}

    DEVICE DropoutMask(const fg_params &params, const Place &place)
        : DropoutMask(DropoutMask(params), place) {}

    // q and k have bit 3 clear, and the flags stand for it.
    DEVICE bool keeps(const fg_params &params, u32 q, u32 k, bool later_q, bool later_k) const {
        constexpr u32 STEP = 0x93d765ddu, TWO = STEP * STEP;
        u32 x = (q * 0x9e3779b1u + of_queries) ^ (k * 0x85ebca77u + of_keys);
        x = (x ^ x >> 16) * 0x7feb352du;
        const u32 steps = (later_q ? TWO : 1) * (later_k ? TWO : STEP);
        return (x ^ x >> 15) * steps >= params.dropout.threshold;
    }

    DEVICE bool keeps(const fg_params &params, int q, int k) const {
        return keeps(params, q & ~8, k & ~8, q & 8, k & 8);
    }
};

// Where this thread's share of a fragment of scores lies. Its rows are keys if BY_KEYS.
template <bool BY_KEYS> struct Site {
    Place place[2];
    int row[2];
    int column; // of element 0

    // For a warp's fragment within one head.
    DEVICE static Site at(const Place &place, int first_row, int first) {
        return {{place, place},
                {first_row + own_row(0), first_row + own_row(1)},
                first + first_column()};
    }

    DEVICE int query(int i) const { return BY_KEYS ? column + column_of(i) : row[row_of(i)]; }
    DEVICE int key(int i) const { return BY_KEYS ? row[row_of(i)] : column + column_of(i); }

    DEVICE float score(const fg_params &params, int i, float dot, float &slope) const {
        const int r = row_of(i);
        return BY_KEYS
                   ? variant_score(params, place[r], column, row[r], column_of(i), 0, dot, slope)
                   : variant_score(params, place[r], row[r], column, 0, column_of(i), dot, slope);
    }

    // By the lengths and the causal mask. Rows of queries need not exist.
    DEVICE int key_end(int r) const {
        const Place &p = place[r];
        return CAUSAL ? min(max(row[r] + p.shift + 1, 0), p.len_k) : p.len_k;
    }
    DEVICE bool inside(int i) const {
        if (!BY_KEYS) return column_of(i) < key_end(row_of(i)) - column;
        const Place &p = place[row_of(i)];
        const int own = row[row_of(i)];
        return (column_of(i) < (own < p.len_k ? p.len_q : 0) - column) &
               (!CAUSAL || column_of(i) >= min(max(own - p.shift, 0), p.len_q) - column);
    }

    // And by the variant's.
    DEVICE bool sees(const fg_params &params, int i) const {
        return inside(i) & variant_mask(params, place[row_of(i)], query(i), key(i));
    }

    // Calls visit(i, seen) for elements FIRST to END - 1. The whole warp calls this. Each lane
    // prepares one column in 32, so few loads are made, and all of them at once.
    template <int FIRST, int END, class Visit>
    DEVICE void look(const fg_params &params, Visit visit) const {
        using Column = MaskColumn<BY_KEYS>;
        if constexpr (Column::WORDS == 0) {
            UNROLL for (int i = FIRST; i < END; i++) visit(i, sees(params, i));
        } else {
            u32 own[(END + 15) / 16][Column::WORDS], words[Column::WORDS];
            UNROLL for (int n = FIRST / 16; n < (END + 15) / 16; n++) {
                Column::prepare(params, place[0], column - first_column() + 32 * n + lane_id(),
                                own[n]);
            }
            UNROLL for (int n = FIRST; n < END; n++) {
                const int i = n / 4 * 4 + n % 2 * 2 + n / 2 % 2; // a column's two, side by side
                UNROLL for (int w = 0; row_of(i) == 0 && w < Column::WORDS; w++) words[w] =
                    shuffle(own[i / 16][w], column_of(i) % 32 + first_column());
                visit(i,
                      inside(i) & Column::shows(params, place[row_of(i)], query(i), key(i), words));
            }
        }
    }

    // A bit for each row in which this lane's elements FIRST to END - 1 stray. The whole warp calls
    // this. Backward need not look, since the LSE of such a row is NaN.
    template <bool OF_MASK, int FIRST, int END> DEVICE u32 strays(const fg_params &params) const {
        if ($(spec.pass == "backward")) return 0;
        return stray_rows<Reads<OF_MASK>, (END - FIRST) / 4, 8>(
            params, place, row, column + column_of(FIRST), {key_end(0), key_end(1)});
    }

    // ALIGNED promises that the fragment starts at a row and a column that are multiples of 16.
    template <bool ALIGNED>
    DEVICE bool is_kept(const fg_params &params, const DropoutMask &dropout, int i) const {
        if (!ALIGNED) return dropout.keeps(params, query(i), key(i));
        const int r = row_of(i), own = PACKS_HEADS ? row[r] & ~8 : row[0];
        const u32 other = (u32)column + (column_of(i) & ~8);
        const bool later_row = PACKS_HEADS ? row[r] & 8 : r, later_column = column_of(i) & 8;
        return BY_KEYS ? dropout.keeps(params, other, own, later_column, later_row)
                       : dropout.keeps(params, own, other, later_row, later_column);
    }

    // These four take elements FIRST to END - 1, or to the last.
    template <int FIRST = 0, int END = 0, int N>
    DEVICE void rescore(const fg_params &params, float (&s)[N]) const {
        float slope;
        UNROLL for (int i = FIRST; SCORED && i < (END ? END : N); i++) s[i] =
            score(params, i, s[i], slope);
        spoil_strays<FIRST, END>(params, s);
    }

    // The same where the second row is 8 after the first, in the same head. What is linear in their
    // distance from the key is then computed once for both, but rounds otherwise.
    template <int N> DEVICE void rescore_adjacent(const fg_params &params, float (&s)[N]) const {
        float slope;
        UNROLL for (int i = 0; i < N; i++) s[i] = variant_score(
            params, place[0], row[0], column, 8 * row_of(i), column_of(i), s[i], slope);
        spoil_strays(params, s);
    }

    // One of such a row's scores is visible, so `hide` leaves a NaN.
    template <int FIRST = 0, int END = 0, int N>
    DEVICE void spoil_strays(const fg_params &params, float (&s)[N]) const {
        if (const u32 rows = strays<false, FIRST, (END ? END : N)>(params)) {
            UNROLL for (int i = FIRST; i < (END ? END : N); i++) s[i] =
                rows >> row_of(i) & 1 ? QUIET_NAN : s[i];
        }
    }

    template <int FIRST = 0, int END = 0, int N>
    DEVICE void hide(const fg_params &params, float (&s)[N], float value) const {
        const u32 rows = strays<true, FIRST, (END ? END : N)>(params); // later, it would spill
        look<FIRST, (END ? END : N)>(params, [&](int i, bool seen) { s[i] = seen ? s[i] : value; });
        spoil<FIRST>(s, rows);
    }

    // Forward's dropout, after the weights have been summed. close_row scales those that are kept.
    template <int FIRST = 0, int END = 0, int N>
    DEVICE void drop(const fg_params &params, float (&s)[N]) const {
        if (DROPOUT) drop<FIRST, END, false>(params, DropoutMask(params), s);
    }

    template <int FIRST, int END, bool ALIGNED, int N>
    DEVICE void drop(const fg_params &params, const DropoutMask &call, float (&s)[N]) const {
        const DropoutMask first(call, place[0]), second(call, place[PACKS_HEADS]);
        UNROLL for (int i = FIRST; i < (END ? END : N); i++) s[i] =
            is_kept<ALIGNED>(params, row_of(i) ? second : first, i) ? s[i] : 0;
    }
};
