// The main loop that keeps keys and values resident while Q, dO and the row statistics stream past,
// last tile first. It takes the query heads of a group in turn, so dK and dV stay in registers.
// Products are transposed: a fragment's rows are keys and its columns queries.
//
// A team of warps shares some keys. Its members divide the queries to compute P and dS, and then
// the columns of dK and dV. A team of one keeps P and dS in registers.
//% include "sm80/shared_operand.cuh"

struct KeyGradients {
    $(keys.constants)
    static constexpr u32 WORK = $(keys.work);
    static constexpr bool OVER_KEYS = true, FUSED = $(tiling.fused), SPREAD = $(tiling.spread);
    static constexpr bool GQA_SPLITS = $(tiling.share);
    static constexpr int ROWS = $(tiling.n), BM = SLOT_ROWS, STAGES = $(tiling.stages);
    static constexpr int WARPS = $(tiling.warps), THREADS = 32 * WARPS, TEAM = $(tiling.team);
    static constexpr int KEY_STRIPS = ROWS / 16 * TEAM / WARPS;

    // A warp takes its queries in parts, each of which gives a thread so many scores for a strip.
    static constexpr int PARTS = $(tiling.parts), PART_STRIPS = STRIPS / TEAM / PARTS;
    static constexpr int SCORES = 8 * PART_STRIPS;

    // For dQ, the warps divide the queries into so many groups, and each group the columns.
    static constexpr int DQ_GROUPS = $(dq_groups), DQ_STRIPS = STRIPS / DQ_GROUPS;

    // Columns of each gradient that a warp holds. The last warps' may lie past the end.
    static constexpr int DK_COLUMNS = $(columns.dk), DV_COLUMNS = $(columns.dv);
    static constexpr int DQ_COLUMNS = $(columns.dq);

    using KTile = Tile<ROWS, D_QK>;
    using VTile = Tile<ROWS, D_V>;
    using QTile = Tile<BM, D_QK>;
    using DoTile = Tile<BM, D_V>;
    using Packed = RegisterOperand<KEY_STRIPS, SCORES / 2>;

    const fg_params &params;
    int warp = warp_id();
    mutable ThreadPlace own = {};

    DEVICE Work work() const { return Work::read(params, WORK); }
    DEVICE u32 member() const { return (u32)warp % TEAM; }
    DEVICE u32 key_strip() const { return (u32)warp / TEAM * KEY_STRIPS; }

    DEVICE KTile k_tile() const { return {K_TILE, own}; }
    DEVICE VTile v_tile() const { return {V_TILE, own}; }
    DEVICE QTile q_tile(u32 stage) const { return QTile{Q_TILES, own}[stage]; }
    DEVICE DoTile do_tile(u32 stage) const { return DoTile{DO_TILES, own}[stage]; }
    DEVICE static u32 stats(u32 stage) { return shared_base() + STATS + stage * Stats::BYTES; }
    DEVICE SharedOperand<STRIPS, false> p_tile() const {
        return {shared_base() + P_TILE, own.lane()};
    }
    DEVICE SharedOperand<STRIPS, FUSED> ds_tile() const {
        return {shared_base() + DS_TILE, own.lane()};
    }

    DEVICE void clear_all_padding() const {
        const fg_side keys = {params.keys.offsets, params.keys.rows,
                              params.keys.heads * (int)gqa_splits()};
        clear_padding(keys, params.batch, [&](Slice slice, int first, int count) {
            if (gqa_splits() > 1)
                return clear_rows<2 * (D_QK + D_V)>(params.key_sums, slice, first, count);
            clear_rows<D_QK>(params.dk, slice, first, count);
            clear_rows<D_V>(params.dv, slice, first, count);
        });
        clear_dq_padding(params);
    }

    // A query tile of one head of the group.
    struct HeadStep {
        Step step;
        u32 head;
    };

    // With few key tiles, several blocks split a group's query heads. The schedule's heads are then
    // these GQA splits.
    DEVICE u32 gqa_splits() const { return GQA_SPLITS ? params.gqa_splits : 1; }

    DEVICE void locate(Work &w) const {
        const u32 each = params.group / gqa_splits(), spare = params.group % gqa_splits();
        const u32 i = w.head % gqa_splits();
        w.split = w.head, w.key_head = w.head / gqa_splits(), w.heads = each + (i < spare);
        w.head = w.key_head * params.group + i * each + min(i, spare);
        w.streamed[0] = w.query_slice().address(params.q, 0);
        w.streamed[1] = w.query_slice().address(params.d_o, 0);
        w.slot = slot_of(params, w.query_slice(), 0);
    }

    DEVICE u64 slot_at(const Work &w, HeadStep current) const {
        return w.slot + (u64)(u32)current.step.tile * (u32)params.queries.heads + current.head;
    }

    // Returns the side work that fills a stage.
    DEVICE auto fill(u32 stage, HeadStep current) const {
        const Work w = work();
        const int tile = current.step.tile;
        auto source = [&](int i, const fg_view &view) {
            return Source{w.streamed[i] + current.head * view.head, (u64)view.row,
                          w.queries.length};
        };
        const Copy<QTile, THREADS> q(q_tile(stage), source(0, params.q), tile * BM);
        const Copy<DoTile, THREADS> d_o(do_tile(stage), source(1, params.d_o), tile * BM);
        const u64 from = params.row_stats + slot_at(w, current) * Stats::BYTES;
        static_assert(Stats::BYTES <= 16 * THREADS);
        const u32 at = 16 * own.thread;
        return [=](int part, int parts) {
            if (part == 0 && at < Stats::BYTES && tile >= 0)
                copy_async(stats(stage) + at, from + at, true);
            q(part, parts), d_o(part, parts);
        };
    }

    // The values in one array of Stats for the columns of a part.
    struct Columns {
        Words4 of_strip[PART_STRIPS];

        DEVICE static Columns read(u32 array, int first_strip) {
            Columns x;
            UNROLL for (int k = 0; k < PART_STRIPS; k++) {
                x.of_strip[k] = load_shared4(array + 64 * (first_strip + k));
            }
            return x;
        }
        DEVICE float operator[](int i) const { return Stats::of_element(of_strip[i / 8], i); }
    };

    DEVICE Site<true> site(const Work &w, HeadStep current, int strip, int query_strip) const {
        return Site<true>::at(w.place(params, current.head), w.row + 16 * (key_strip() + strip),
                              current.step.tile * BM + 16 * query_strip);
    }

    // Sets the hidden exponents to minus infinity.
    DEVICE void hide(float (&s)[KEY_STRIPS][SCORES], HeadStep current, int query_strip) const {
        const Work w = work();
        UNROLL for (int strip = 0; strip < KEY_STRIPS; strip++) {
            const Site<true> at = site(w, current, strip, query_strip);
            auto begin = [&](int r) {
                if (at.row[r] >= w.keys.length) return BM;
                return w.mask(params).query_begin(at.row[r]) - (at.column - first_column());
            };
            if (MASKED) at.hide(params, s[strip], -INF);
            if (!MASKED) hide_before(s[strip], begin(0), begin(1), -INF);
        }
    }

    // P and dS of the warp's keys, for the queries from a strip on. It does the side work that
    // make_side_work() returns.
    template <class MakeSideWork>
    DEVICE void compute_p_and_ds(Packed &p, Packed &ds, u32 stage, HeadStep current, int first,
                                 MakeSideWork make_side_work) const {
        float s[KEY_STRIPS][SCORES] = {}, dp[KEY_STRIPS][SCORES] = {};
        auto columns = [&](u32 array) {
            return Columns::read(stats(stage) + array + own.lane() % 4 * 16, first);
        };
        auto find_dp = [&] {
            multiply<VTile::STEPS, VTile::STEPS>(dp, v_tile().left(16 * key_strip()),
                                                 do_tile(stage).along(16 * first),
                                                 make_side_work());
        };
        multiply<KTile::STEPS>(s, k_tile().left(16 * key_strip()), q_tile(stage).along(16 * first));

        auto any_large = [&] {
            return vote_any(load_shared1(stats(stage) + Stats::LARGE + own.lane() % STRIPS * 4));
        };
        if constexpr (REWEIGHED) {
            find_dp();
            UNROLL for (int strip = 0; strip < KEY_STRIPS; strip++) {
                Weights<true, SCORES> weights(params, site(work(), current, strip, first),
                                              DROPOUT && any_large());
                const Columns lse = columns(Stats::LSE);
                UNROLL for (int i = 0; i < SCORES; i++)
                    weights.take(s[strip], p.words[strip], i, lse[i]);
                if (__builtin_expect(any_large(), 0)) {
                    const Columns offset = columns(Stats::OFFSET);
                    UNROLL for (int k = 0; k < PART_STRIPS; k++)
                        weights.correct(s[strip], p.words[strip], k, offset.of_strip[k]);
                }
                if (!current.step.unmasked) weights.hide(s[strip], p.words[strip]);
                const Columns delta = columns(Stats::DELTA);
                UNROLL for (int i = 0; i < SCORES; i++) {
                    dp[strip][i] = weights.gradient(s[strip], i, dp[strip][i], delta[i]);
                }
                weights.finish(s[strip], p.words[strip]);
            }
        } else {
            // Rare tiles get their exponents here, so that no branch comes between the exponentials
            // and the product that hides them.
            const bool large = any_large();
            Columns offset = columns(Stats::OFFSET);
            float scale = params.scale_log2;
            if (__builtin_expect(large || !current.step.unmasked, 0)) {
                if (large) {
                    const Columns lse = columns(Stats::LSE);
                    for_each(s, [&](float &x, int, int i) {
                        x = large_exponent(params, x, lse[i]) +
                            fast_log2(Stats::correction(offset[i]));
                    });
                } else {
                    for_each(s, [&](float &x, int, int i) { x = exponent(params, x, offset[i]); });
                }
                if (!current.step.unmasked) hide(s, current, first);
                scale = 1, offset = {};
            }
            find_dp();
            const Columns delta = columns(Stats::DELTA);
            for_each(s, [&](float &x, int strip, int i) {
                x = fast_exp2(fmaf(x, scale, -offset[i]));
                dp[strip][i] = x * (dp[strip][i] - delta[i]);
            });
            p.pack(s);
        }
        ds.pack(dp);
    }

    // Computes the warp's part of a tile's dQ, and returns the side work that adds it to the sums.
    template <class SideWork = NoSideWork>
    DEVICE auto find_dq(HeadStep current, const SideWork &side_work = {}) const {
        constexpr int COLUMN_GROUPS = WARPS / DQ_GROUPS, WORDS = DQ_COLUMNS / 2;
        const u32 strip = (u32)warp % DQ_GROUPS * DQ_STRIPS, column_group = (u32)warp / DQ_GROUPS;
        const int words = (D_QK - (int)column_group * DQ_COLUMNS) / 2; // that exist
        float dq[DQ_STRIPS][WORDS] = {};
        const bool idle = (COLUMN_GROUPS - 1) * DQ_COLUMNS >= D_QK && words <= 0;
        multiply<ROWS / 16>(dq, ds_tile().from(0, strip).turned(),
                            k_tile().down<DQ_COLUMNS>(0, idle ? 0 : column_group), side_work);

        // In the order of word_offset.
        const u64 sums = params.dq_sums + slot_at(work(), current) * (STRIPS * STRIP_SUM_BYTES) +
                         (strip * STRIP_SUM_BYTES + column_group * WORDS * 128 + 4 * own.lane());
        return [=](int part, int parts) {
            UNROLL for (int i = 0; i < DQ_STRIPS * WORDS; i++) {
                const bool exists =
                    (COLUMN_GROUPS - 1) * WORDS + i % WORDS < D_QK / 2 || i % WORDS < words;
                if (i * parts / (DQ_STRIPS * WORDS) != part || !exists) continue;
                add_global(sums + i / WORDS * STRIP_SUM_BYTES + i % WORDS * 128,
                           dq[i / WORDS][i % WORDS]);
            }
        };
    }

    // Writes the warp's part of dK or dV.
    template <bool VALUES, int N> DEVICE void store(const float (&x)[KEY_STRIPS][N]) const {
        constexpr int WIDTH = VALUES ? D_V : D_QK;
        const Work w = work();
        const int first = member() * 2 * N,
                  columns = TEAM * 2 * N > WIDTH ? min(WIDTH - first, 2 * N) : 2 * N;
        UNROLL for (int strip = 0; strip < KEY_STRIPS; strip++) check_gradient(params, x[strip]);
        UNROLL for (int i = 0; i < 2 * KEY_STRIPS; i++) {
            const int row = w.row + 16 * (key_strip() + i / 2) + own_row(i % 2);
            const int stored = w.key_slice().has(row) ? columns : 0;
            if (gqa_splits() == 1) {
                store_row(w.key_slice().address(VALUES ? params.dv : params.dk, row) + 2 * first,
                          x[i / 2], i % 2, VALUES ? 1 : params.scale, stored);
                continue;
            }
            const u64 at = Slice{w.batch, w.split, w.keys}.address(params.key_sums, row) +
                           4 * ((VALUES ? D_QK : 0) + first + first_column());
            UNROLL for (int c = i % 2 * 2; c < N; c += 4) {
                if (column_of(c) < stored)
                    store_global(at + 4 * column_of(c), Floats2{x[i / 2][c], x[i / 2][c + 1]});
            }
        }
    }

    DEVICE void run() const {
        auto tiles = [&] {
            const Work w = work();
            return StreamedTiles<true, ROWS, BM>{
                w.place(params, w.key_head * params.group - w.head), w.row};
        };
        const Work w = work();
        const int begin = w.mask(params).query_begin(w.row),
                  end = shuffle(tiles().tiles(params), 0);
        const int last_key = w.row + 16 * (key_strip() + KEY_STRIPS) - 1;
        const int unmasked_from = shuffle(
            last_key < w.keys.length ? (w.mask(params).query_begin(last_key) + (BM - 1u)) / BM
                                     : end,
            0);
        StepIterator iterator(shuffle(begin < w.queries.length ? begin / BM : end, 0), end);
        const u32 heads = GQA_SPLITS ? shuffle(w.heads, 0) : params.group;
        auto after = [&](HeadStep current) -> HeadStep {
            if (current.head + 1 < heads) return {current.step, current.head + 1};
            return {iterator.after(current.step.tile, params, tiles), 0};
        };

        float dk[KEY_STRIPS][DK_COLUMNS / 2] = {}, dv[KEY_STRIPS][DV_COLUMNS / 2] = {};
        HeadStep current = {iterator.after(end, params, tiles), 0};
        Copy<KTile, THREADS>(k_tile(), Source::of(params.k, w.key_slice()), w.row)(0, 1);
        Copy<VTile, THREADS>(v_tile(), Source::of(params.v, w.key_slice()), w.row)(0, 1);
        fill(0, current)(0, 1);
        own.renew();
        finish_copies();

        ROLLED for (u32 stage = 0; current.step.tile >= 0; stage ^= STAGES - 1) {
            const HeadStep next = after(current);
            if (!MASKED) current.step.unmasked = current.step.tile >= unmasked_from;
            // A score function may give anything for queries that do not exist.
            if (SCORED && current.step.tile == end - 1) current.step.unmasked = false;
            auto fill_next = [&] { return spread<SPREAD>(fill(stage ^ 1, next)); };

            ROLLED for (int part = 0; part < PARTS; part++) {
                const int first = (member() * PARTS + part) * PART_STRIPS;
                Packed p, ds;
                if (STAGES > 1 && part == 0) {
                    compute_p_and_ds(p, ds, stage, current, first, fill_next);
                } else {
                    compute_p_and_ds(p, ds, stage, current, first, [] { return NoSideWork(); });
                }
                if (TEAM > 1) p_tile().from(key_strip(), first).store(p);
                if (TEAM > 1 || FUSED) ds_tile().from(key_strip(), first).store(ds);
                if constexpr (TEAM == 1) {
                    multiply<PART_STRIPS>(dv, p, do_tile(stage).down(16 * first));
                    multiply<PART_STRIPS>(dk, ds, q_tile(stage).down(16 * first));
                }
                if (PARTS > 1) own.renew();
            }
            if (TEAM > 1 || FUSED || STAGES == 1) sync_block();

            auto add_up = [&](const auto &side_work) {
                if (TEAM == 1) return side_work(0, 1);
                multiply<STRIPS, STRIPS>(dv, p_tile().from(key_strip(), 0),
                                         do_tile(stage).down<DV_COLUMNS>(0, member()),
                                         [&](int part, int parts) { side_work(part, 2 * parts); });
                multiply<STRIPS, STRIPS>(
                    dk, ds_tile().from(key_strip(), 0), q_tile(stage).down<DK_COLUMNS>(0, member()),
                    [&](int part, int parts) { side_work(parts + part, 2 * parts); });
            };
            if constexpr (FUSED && STAGES > 1) {
                add_up(spread<SPREAD>(find_dq(current)));
            } else {
                add_up(NoSideWork());
                if (TEAM > 1 && STAGES == 1) sync_block();
                if constexpr (FUSED && SPREAD) {
                    find_dq(current, fill(0, next))(0, 1);
                } else {
                    // The branch also keeps the products on its two sides from sharing registers.
                    if (STAGES == 1 && next.step.tile >= 0) fill(0, next)(0, 1);
                    if constexpr (FUSED) find_dq(current)(0, 1);
                }
            }
            own.renew();
            finish_copies();
            current = next;
        }
        store<false>(dk);
        store<true>(dv);
    }
};
