// Top-k attention's backward in the mma.sync family. The resident rows are 16 heads of one token,
// and the streamed ones are 32 entries of its list.
$(wide.offsets)

//% include "wide/portable_team.cuh"

struct ListedTeam : Team, Lists {
    using Queries = Rows<OWN, RESIDENT, D_QK>;
    using Outputs = Rows<OWN_VALUES, RESIDENT, D_V>; // their gradient
    using Listed = Rows<OTHER, STREAMED, D_QK>;

    // Adds dS' Q + P' dO to the sums of the tile's keys. Lane i gives the i-th key's.
    DEVICE void add_to_keys(const fg_params &params, u64 sums) const {
        ROLLED for (int strip = 0; strip < 2; strip++) {
            const Words4 p = weights<true>(P, strip), ds = weights<true>(DS, strip);
            u64 rows[2];
            UNROLL for (int r = 0; r < 2; r++) rows[r] =
                KeySums::own_part(sums, 16 * strip + own_row(r));
            ROLLED for (int box = 0; 64 * box + 16 * warp < D_QK; box++) {
                float x[8] = {};
                add_square(x, 0, ds, Queries::square<true>(0, box, warp));
                scale_rows(x, {params.scale, params.scale});
                if (box < Outputs::BOXES) add_square(x, 0, p, Outputs::square<true>(0, box, warp));
                KeySums::add(rows, 64 * box + 16 * warp, x);
            }
        }
    }

    DEVICE void differentiate(const fg_params &params, const Work &work) const {
        const Keys keys(params, work);
        const Site<false> site = site_of(params, work, {});
        const RowStats own[2] = {stats_of(params, work, site, 0), stats_of(params, work, site, 1)};
        Queries::load(warp, [&](int row) { return address_of(params, params.q, work, row); });
        Outputs::load(warp, [&](int row) { return address_of(params, params.d_o, work, row); });
        float dq[Listed::BOXES][8] = {};
        ROLLED for (int step = 0; step < work.steps; step++) {
            const int entry = keys.fetch(params, step * STREAMED + lane_id());
            const KeyRow key = keys.row(params, 0, entry);
            Listed::load(warp, [&](int row) { return shuffle_wide(key.address(params.k), row); });
            const u32 absent = vote_bits(entry == Keys::NONE) >> 16 * strip();
            find_weights<Queries, Outputs, Listed, Listed>(
                [&](float(&s)[8], float(&dp)[8], u32(&p)[4]) {
                    weigh_listed(params, site, own, absent, 1, s, dp);
                    pack_fragment(p, s);
                });
            add<Listed>(dq, DS);
            add_to_keys(params, key.address(params.key_sums));
            sync_block();
        }
        UNROLL for (int r = 0; r < 2; r++)
            store<D_QK>(address_of(params, params.dq, work, own_row(r)), dq, r, params.scale);
    }

    DEVICE void run(const fg_params &params) const {
        if (warp == 0) clear_dq_padding(params);
        Works works(params);
        for (Work work; works.next(params, work);) differentiate(params, work);
    }
};
