// Where two documents meet, a mask takes each key either for the first of a tile or for its last.
// Those two then stand for all.
//% include "variant/variant.cuh"

// For RUNS times 32 keys. The whole warp makes this.
template <int RUNS, class Column = MaskColumn<false>> struct TwoKinds {
    u32 words[2][Column::WORDS];
    u32 like_first[RUNS]; // a bit for each key
    bool suffice;         // no key is of a third kind

    DEVICE TwoKinds(const fg_params &params, const Place &place, Range keys) {
        u32 own[RUNS][Column::WORDS];
        UNROLL for (int run = 0; run < RUNS; run++) {
            const int key = min(keys.low + 32 * run + lane_id(), keys.high);
            Column::prepare(params, place, key, own[run]);
        }
        Column::prepare(params, place, keys.low, words[0]);
        Column::prepare(params, place, keys.high, words[1]);
        bool third = false;
        UNROLL for (int run = 0; run < RUNS; run++) {
            bool like[2] = {true, true};
            UNROLL for (int w = 0; w < Column::WORDS; w++) {
                like[0] &= own[run][w] == words[0][w], like[1] &= own[run][w] == words[1][w];
            }
            third |= !like[0] & !like[1];
            like_first[run] = vote_bits(like[0]);
        }
        suffice = !vote_any(third);
    }

    DEVICE bool shows(const fg_params &params, const Place &place, int query, int kind) const {
        return Column::shows(params, place, query, 0, words[kind]);
    }
};
