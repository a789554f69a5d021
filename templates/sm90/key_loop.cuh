// The main loop that keeps keys and values resident while Q, dO and the row statistics stream past,
// last tile first. It takes the query heads of a group one after another, so dK and dV stay in
// registers. Products are transposed: a fragment's rows are keys and its columns queries.
//% include "mask/mask_bits.cuh"
struct KeyLoop {
    $(keys.constants)
    static constexpr bool OVER_KEYS = true;
    static constexpr int ROWS = $(tiling.n), BM = SLOT_ROWS, GROUPS = $(keys.threads) / 128 - 1;

    using Queue = WorkQueue<WORK_QUEUE>;
    using KeyPipe = Pipeline<KEY_BARRIERS, $(tiling.kv_stages)>;
    using QueryPipe = Pipeline<QUERY_BARRIERS, $(tiling.stages)>;
    using KTile = Tile<ROWS, D_QK>;
    using VTile = Tile<ROWS, D_V>;
    using QTile = Tile<BM, D_QK>;
    using DoTile = Tile<BM, D_V>;

    DEVICE static KTile k_tile(KeyPipe pipe) {
        return KTile{shared_base() + K_TILES}[pipe.stage()];
    }
    DEVICE static VTile v_tile(KeyPipe pipe) {
        return VTile{shared_base() + V_TILES}[pipe.stage()];
    }
    DEVICE static QTile q_tile(QueryPipe pipe) {
        return QTile{shared_base() + Q_TILES}[pipe.stage()];
    }
    DEVICE static DoTile do_tile(QueryPipe pipe) {
        return DoTile{shared_base() + DO_TILES}[pipe.stage()];
    }

    // A streamed score function has no room for the offsets, which only large rows need then.
    static constexpr u32 STATS_FROM = STREAMS && SCORED ? Stats::DELTA : 0;
    static constexpr u32 STATS_BYTES = Stats::BYTES - STATS_FROM;
    DEVICE static u32 stats(QueryPipe pipe) {
        return shared_base() + STATS - STATS_FROM + pipe.stage() * STATS_BYTES;
    }

    // Dropout takes SignedWeights where it can.
    static constexpr bool SIGNED = DROPOUT && $(not(variant.sloped or tiling.paired));
    static constexpr bool REWEIGHED = SCORED || (DROPOUT && !SIGNED);
    using KeyWeights = Weights<true, BM / 2, DROPOUT && !SIGNED, true>;

    //% if tiling.stream > 0 then
    // Each warp that computes P releases a stage of inputs as soon as it has read its part.
    using InputPipe = Pipeline<INPUT_BARRIERS, $(tiling.input_stages)>;
    using Inputs = InputTiles<BM, ROWS, INPUT_TILES, InputPipe>;

    struct InputReader : InputFragment<true, Inputs> {
        Bits shown;

        DEVICE void open(const fg_params &params, const Site<true> &site, int first, int own,
                         Step step) {
            InputFragment::open(params, pipe, site.place[0], first, own, step.tile * BM,
                                step.unmasked);
            if (BEFORE_12_3) read(params, site);
        }

        DEVICE void read(const fg_params &params, const Site<true> &site) {
            pipe.wait_full();
            if ($(variant.streams.masked)) evaluate(params, site, shown);
            start(params);
            if (!SCORED) release();
        }

        DEVICE void release() {
            sync_warp();
            pipe.release(lane_id() == 0);
        }
    };
    //% else
    struct InputReader {
        MaskBits<BM / 2, PlainOrder> shown;
    };
    //% end

    // Once S and dP have their registers, a wide tile or a mask that reads tensors would spill. So
    // such a mask is evaluated first, into InputReader::shown. A streamed one always gets there.
    static constexpr bool MASK_STREAMED = $(tiling.stream > 0 and variant.streams.masked);
    static constexpr bool MASK_FIRST =
        MASKED && !MASK_STREAMED && $(not tiling.paired) && (BM > 64 || MAPPED);

    DEVICE static void init_pipelines() {
        if constexpr (STREAMS) InputPipe::init(1, ROWS / 16);
        KeyPipe::init(1, GROUPS);
        QueryPipe::init(1, GROUPS);
    }

    // With few key tiles, several blocks split a group's query heads. Work::head then numbers these
    // GQA splits.
    DEVICE static u32 gqa_splits(const fg_params &params) {
        return $(tiling.share) ? params.gqa_splits : 1;
    }
    DEVICE static int key_head(const fg_params &params, const Work &work) {
        return work.head / gqa_splits(params);
    }
    DEVICE static int first_head(const fg_params &params, u32 split) {
        //% if splits_queries then
        if (params.query_splits > 1) return split / params.query_splits;
        //% end
        const u32 each = params.group / gqa_splits(params),
                  spare = params.group % gqa_splits(params), i = split % gqa_splits(params);
        return split / gqa_splits(params) * params.group + i * each + min(i, spare);
    }

    // Writes a warp's rows of dK or dV.
    template <bool VALUES, int N>
    DEVICE static void store(const fg_params &params, const Work &work, int row, float (&x)[N],
                             Out &out, Consumer self) {
        const Slice keys = {work.batch, work.head, work.keys};
        const float factor = VALUES ? 1 : params.scale;
        check_gradient(params, x);
        if (gqa_splits(params) == 1) {
            return out.store(VALUES ? params.dv : params.dk, params.map_out[VALUES], keys, row, x,
                             {factor, factor}, self);
        }
        const int head = ADDS_SPLITS ? key_head(params, work) : work.head;
        store_key_sums<VALUES>(params, {work.batch, head, work.keys}, row, x);
    }

    DEVICE static int last_tile(const Work &work) { return (work.queries.length - 1u) / BM; }
    //% if splits_queries then

    // The query tiles of a split that has only a part of its head's.
    DEVICE static Span own_tiles(const fg_params &params, const Work &work) {
        const u32 all = (work.queries.length + BM - 1u) / BM, parts = params.query_splits;
        const u32 each = (all + parts - 1) / parts, first = min(work.head % parts * each, all);
        return {(int)first, (int)min(each, all - first)};
    }
    //% end

    DEVICE static StreamedTiles<true, ROWS, BM> streamed_tiles(const fg_params &params,
                                                               const Work &work) {
        return {work.place(params, key_head(params, work) * params.group), work.row};
    }

    // Lists of blocks differ among the heads of a group, so each head then has steps of its own.
    // Work::steps counts them all, and a word beside each buffer names its head.
    static constexpr bool BY_HEAD = BLOCK_SPARSE && $(tiling.share);
    DEVICE static u32 head_note(QueryPipe pipe) { return pipe.full() + 20; }
    DEVICE static StreamedTiles<true, ROWS, BM, false> tiles_of_head(const fg_params &params,
                                                                     const Work &work, int head) {
        return {work.place(params, head), work.row};
    }

    DEVICE static void count_by_head(const fg_params &params, Work &work) {
        ROLLED for (int head = first_head(params, work.head), end;
                    head < first_head(params, work.head + 1); head++) {
            work.steps += tiles_of_head(params, work, head).count(params, end);
            work.end = max(work.end, end);
        }
    }

    DEVICE static void place(const fg_params &params, Position at, Work &work) {
        work.row = at.rank * ROWS;
        if constexpr (BY_HEAD) return count_by_head(params, work);
        const int begin = Mask(params, work.queries.length, work.keys.length).query_begin(work.row);
        work.steps = begin < work.queries.length ? last_tile(work) - begin / BM + 1 : 0;
        //% if splits_queries then
        const Span own = own_tiles(params, work);
        const int later = last_tile(work) + 1 - own.start - own.length;
        work.steps = work.steps ? min(max(work.steps - later, 0), own.length) : 0;
        if (MASKED) work.steps = streamed_tiles(params, work).count(params, own, work.end);
        //% else
        if constexpr (MASKED) work.steps = streamed_tiles(params, work).count(params, work.end);
        //% end
    }

    DEVICE static void clear(const fg_params &params, Slice slice, int first, int count) {
        if (ADDS_SPLITS && gqa_splits(params) > 1) return; // their sums start as zeros
        if (gqa_splits(params) > 1)
            return clear_rows<2 * (D_QK + D_V)>(params.key_sums, slice, first, count);
        clear_rows<D_QK>(params.dk, slice, first, count);
        clear_rows<D_V>(params.dv, slice, first, count);
    }

    DEVICE static void clear_all_padding(const fg_params &params) {
        const fg_side keys = {params.keys.offsets, params.keys.rows,
                              params.keys.heads * (int)gqa_splits(params)};
        clear_padding(keys, params.batch, [&](Slice slice, int first, int count) {
            clear(params, slice, first, count);
        });
        clear_dq_padding(params);
    }

    // Counts through the query tiles of a work tile, head by head. Where a mask skips some,
    // `tile` is a mere count. An ordered dQ has each tile's heads in turn instead, or a key tile
    // with fewer steps would wait for the one before it after each head.
    struct Cursor {
        int head, heads_left, tile, first, last;

        DEVICE Cursor(const fg_params &params, const Work &work)
            : head(first_head(params, work.head)),
              heads_left(gqa_splits(params) == 1 ? params.group
                                                 : first_head(params, work.head + 1) - head),
              tile(last_tile(work)), first(tile - work.steps + 1), last(tile) {
            if (BY_HEAD) heads_left = 1;
            //% if splits_queries then
            const Span own = own_tiles(params, work);
            tile = last = own.start + own.length - 1, first = last - work.steps + 1;
            heads_left = max(heads_left, 1);
            //% end
        }

        //% if ordered then
        int heads_done = 0;

        DEVICE bool more() const { return tile >= first; }
        DEVICE void next() {
            head++, heads_done++;
            if (--heads_left) return;
            tile--, head -= heads_done, heads_left = heads_done, heads_done = 0;
        }
        //% else
        DEVICE bool more() const { return heads_left > 0; }
        DEVICE void next() {
            if (tile-- == first) tile = last, head++, heads_left--;
        }
        //% end
        DEVICE bool at_end() const { return heads_left == 1 && tile == first; }
    };

    DEVICE static void load(const fg_params &params, int) {
        Queue queue;
        KeyPipe resident;
        QueryPipe pipe;
        //% if tiling.stream > 0 then
        InputPipe inputs;
        //% end
        for (Work work; (work = queue.take()).steps;) {
            const Slice keys = {work.batch, key_head(params, work), work.keys};
            KTile::prefetch(params.map_k, keys, work.row);
            VTile::prefetch(params.map_v, keys, work.row);
            bool keys_due = true;
            VisibleTileIterator iterator{};
            ROLLED for (Cursor at(params, work); at.more(); at.next()) {
                if (at.at_end()) Queue::ask_for_more();
                Step step = {at.tile, false};
                if (MASKED && at.tile == at.last) iterator = VisibleTileIterator{work.end};
                if constexpr (BY_HEAD) {
                    ROLLED while (!iterator.next(params, tiles_of_head(params, work, at.head),
                                                 step.tile, step.unmasked)) {
                        at.head++, iterator = VisibleTileIterator{work.end};
                    }
                    pipe.wait_empty();
                    if (leads_loader()) store_shared1(head_note(pipe), at.head);
                } else if constexpr (MASKED) {
                    iterator.next(params, streamed_tiles(params, work), step.tile, step.unmasked);
                }
                const Slice queries = {work.batch, at.head, work.queries};
                pipe.acquire_for_tma(QTile::BYTES + DoTile::BYTES + STATS_BYTES, step);
                q_tile(pipe).load(params.map_q, pipe.full(), queries, step.tile * BM);
                do_tile(pipe).load(params.map_d_o, pipe.full(), queries, step.tile * BM);
                const u64 block =
                    params.row_stats + slot_of(params, queries, step.tile) * Stats::BYTES;
                if (leads_loader())
                    bulk_load(stats(pipe) + STATS_FROM, block + STATS_FROM, STATS_BYTES,
                              pipe.full());
                pipe.next();
                //% if tiling.stream > 0 then
                inputs.acquire({});
                Inputs::load(params, inputs, work.place(params, at.head), step.tile * BM, work.row,
                             step.unmasked, {BM, 0});
                inputs.next();
                //% end
                if (!keys_due) continue;
                keys_due = false;
                resident.acquire_for_tma(KTile::BYTES + VTile::BYTES);
                k_tile(resident).load(params.map_k, resident.full(), keys, work.row);
                v_tile(resident).load(params.map_v, resident.full(), keys, work.row);
                resident.next();
            }
        }
    }

    // Where the mask cuts the query tiles, for the 64 keys from `first` on.
    struct MaskBounds {
        int begin[2];      // this thread's keys are seen by the queries from these on
        int unmasked_from; // query tiles from this one on need no mask
        int row;           // the warp's first

        DEVICE MaskBounds(const fg_params &params, const Work &work, int first, Consumer self) {
            const Mask mask(params, work.queries.length, work.keys.length);
            auto begin_of = [&](int key) {
                return key < mask.keys ? mask.query_begin(key) : 0x7fffffff;
            };
            UNROLL for (int r = 0; r < 2; r++) begin[r] =
                begin_of(first + self.warp_row + own_row(r));
            unmasked_from = (begin_of(first + 63) + (BM - 1u)) / BM;
            row = first + self.warp_row;
        }

        // A score function may give anything for queries that do not exist, so they are masked too.
        DEVICE Step step(QueryPipe pipe, Cursor &at) const {
            if (BY_HEAD) at.head = shuffle(load_shared1(head_note(pipe)), 0);
            return pipe.step(at.tile, at.tile >= unmasked_from && !(SCORED && at.tile == at.last));
        }

        DEVICE Site<true> site(const fg_params &params, const Work &work, const Cursor &at,
                               Step step) const {
            return Site<true>::at(work.place(params, at.head), row, step.tile * BM);
        }
    };

    // Feeds a fragment's columns their statistics, a strip at a time: the offsets from strip 0 on,
    // (or the LSEs, for Weights) and the deltas from STRIPS on. Shared memory answers slowly while
    // wgmma reads it, so the loads run ahead of their use.
    template <int END> struct Columns {
        // Variants need the registers.
        static constexpr int AHEAD = !REWEIGHED ? 4 - MASKED - DROPOUT - (DROPOUT && PACKED) : 2;
        u32 stats;
        Words4 ahead[AHEAD];

        DEVICE Words4 read(int strip) const {
            const u32 array = REWEIGHED && strip < STRIPS ? Stats::LSE : 0;
            return load_shared4(stats + array + 64 * strip + lane_id() % 4 * 16);
        }

        DEVICE void start(int first) {
            UNROLL for (int strip = first; strip < min(first + AHEAD, END); strip++) {
                ahead[strip % AHEAD] = read(strip);
            }
        }

        // Element i's value. Ask for each in turn.
        DEVICE float next(int first, int i) {
            const int strip = first + i / 8;
            const float value = Stats::of_element(ahead[strip % AHEAD], i % 8);
            if (i % 8 == 7 && strip + AHEAD < END) ahead[strip % AHEAD] = read(strip + AHEAD);
            return value;
        }

        // Calls visit(i, value) for each element of the fragment.
        template <class Visit> DEVICE void take(int first, Visit visit) {
            UNROLL for (int strip = first; strip < first + STRIPS; strip++) {
                const Words4 values = ahead[strip % AHEAD];
                if (strip + AHEAD < END) ahead[strip % AHEAD] = read(strip + AHEAD);
                UNROLL for (int i = 0; i < 8; i++)
                    visit(8 * (strip - first) + i, Stats::of_element(values, i));
            }
        }
    };

    // Between them, the lanes read the flags of all strips.
    DEVICE static u32 large_flag(u32 stats) {
        return load_shared1(stats + Stats::LARGE + lane_id() % STRIPS * 4);
    }

    // Products to probabilities, as in Weights. `columns` has started at 0, and is left at STRIPS.
    // With a score function, then(i) may multiply s[i] by anything as soon as it is there.
    template <int END, class Then>
    DEVICE static void compute_p(const fg_params &params, float (&s)[BM / 2], u32 (&p)[BM / 4],
                                 KeyWeights &weights, Columns<END> &columns, u32 large,
                                 const MaskBounds &bounds, Step step, InputReader &inputs,
                                 Then then) {
        // Within a branch on `large`, further votes are true. They end basic blocks that would
        // spill beside a streamed mask, or under an older compiler.
        constexpr bool CROWDED = (MASK_STREAMED || BEFORE_12_8) && BM > 64;
        auto read = [&](u32 array, int strip) {
            const u32 at = array + 64 * strip + lane_id() % 4 * 16;
            if (array >= STATS_FROM) return load_shared4(columns.stats + at);
            const Place &own = weights.site.place[0];
            const i64 slot =
                slot_of(params, {own.batch, own.head, {own.first_q, own.len_q}}, step.tile);
            return load_global<Words4>(params.row_stats + slot * Stats::BYTES + at);
        };
        auto mark = [&] { // in each branch, where it fills the gaps between the exponentials
            if (SIGNED) SignedWeights<BM / 2>{params}.mark(weights.dropout, weights.site, s);
        };
        if constexpr (REWEIGHED) {
            //% if tiling.stream > 0 and variant.scored then
            // A NaN for a hidden key is left to the slow path, as it would be for dQ in any case.
            columns.take(0, [&](int i, float lse) {
                float slope;
                const float score = inputs.score<true>(params, weights.site, i, s[i], slope);
                weights.weigh(s, p, i, score, slope, lse);
                then(i);
            });
            inputs.release();
            //% else
            columns.take(0, [&](int i, float lse) { weights.take(s, p, i, lse), then(i); });
            //% end
            if (BM <= 64) mark(); // a wider tile has no registers for this yet
            if (__builtin_expect(vote_any(large), 0)) {
                UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                    weights.correct(s, p, strip, read(Stats::OFFSET, strip));
                    if (CROWDED && !vote_any(large)) break;
                }
            }
            if (BM > 64) mark();
        } else if (__builtin_expect(vote_any(large && s[0] != INF), 0)) {
            // Mentioning a score keeps the vote, which waits for the flags, from among the
            // products.
            UNROLL for (int strip = 0; strip < STRIPS; strip++) {
                const Words4 lse = read(Stats::LSE, strip);
                UNROLL for (int i = 8 * strip; i < 8 * strip + 8; i++) s[i] =
                    fast_exp2(large_exponent(params, s[i], Stats::of_element(lse, i)));
                weights.correct(s, p, strip, read(Stats::OFFSET, strip));
                if (CROWDED && !vote_any(large)) break;
            }
            if (SIGNED && vote_any(large)) mark();
            columns.start(STRIPS);
        } else {
            columns.take(
                0, [&](int i, float offset) { s[i] = fast_exp2(exponent(params, s[i], offset)); });
            mark();
        }
        if (__builtin_expect(step.unmasked, !MASK_STREAMED)) return;
        if constexpr (MASK_STREAMED || MASK_FIRST) {
            inputs.shown.look([&](int i, bool seen) { weights.hide_unless(seen, s, p, i); });
        } else if constexpr (REWEIGHED || MASKED) {
            weights.hide(s, p);
        } else {
            hide_before(s, bounds.begin[0] - step.tile * BM, bounds.begin[1] - step.tile * BM, 0);
        }
    }
};
