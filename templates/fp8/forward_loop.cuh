// The consumers' main loop.

struct ForwardLoop : Forward {
    // Warpgroups take turns at the softmax: at all of it, or at what follows the maximum.
    static constexpr int PINGPONG = $(tiling.pingpong), WHOLE = 1, WEIGHTS = 2;

    // An integer below 2^22 in size, added to the bits of this float, is added to its value. That
    // is faster than a conversion, and the softmax can take scores that count from anywhere.
    static constexpr float ORIGIN = QUANTIZED && !SCORED ? 0x1.8p23f : 0;

    const fg_params &params;
    const Consumer self;
    const PingPongBarrier<GROUPS, PINGPONG != 0> pingpong{self.group};
    const float scale = binary_scale(params);
    const bool with_exact = SINKS || params.lse.address;
    Queue queue;
    QPipe q{(u32)self.group};
    KPipe k;
    VPipe v;

    MaskBounds bounds;
    QueryScales queries;
    TileSoftmax<$(tiling.linear)> softmax;
    float o[D_V / 2];

    TileScales k_scales, v_scales;

    // Of the current key tile. Without blocks, `queries` has K's scale, and the epilogue V's.
    float k_scale = 1, v_scale = 1;
    bool folds; // the scales can wait for the exponentials' FMA

    DEVICE ForwardLoop(const fg_params &all, Consumer own) : params(all), self(own) {}

    DEVICE void run() {
        for (Work work; (work = queue.wait_by_warp()).steps > 0; queue.release_by_warp()) {
            begin_work(work);
            int j = work.steps;
            ROLLED for (; j > bounds.tiles; j--) skip_tile();
            ROLLED for (; j > 0; j--) {
                float s[BN / 2];
                u32 p[BN / 8];
                const Step step = compute_scores(s, j);
                compute_weights(s, p, step);
                add_values(p);
            }
            finish_work();
        }
    }

    DEVICE void begin_work(const Work &work) {
        bounds = MaskBounds(params, work, self);
        // The shuffles tell the compiler that the loop is uniform, which keeps descriptors cheap.
        bounds.tiles = shuffle(bounds.tiles, 0);
        bounds.unmasked_tiles = shuffle(bounds.unmasked_tiles, 0);
        const Slice keys = keys_of(params, bounds.place);
        queries = QueryScales(params, bounds.site(params, {}));
        if (SCALE_BLOCK) {
            k_scales = TileScales(params.k_scale, keys),
            v_scales = TileScales(params.v_scale, keys);
        } else {
            const float of_keys = load_scale(params.k_scale, keys, 0);
            UNROLL for (int r = 0; r < 2; r++) queries.factor[r] *= of_keys;
            folds = can_fold();
        }
        softmax.reset();
        UNROLL for (int i = 0; i < D_V / 2; i++) o[i] = 0;
        q.wait_full();
        if (PACKS_HEADS) fence_async();
    }

    // Only a positive factor keeps the scores in their order, and hidden ones at minus infinity.
    DEVICE bool can_fold() const {
        bool all = true;
        UNROLL for (int r = 0; r < 2; r++) {
            const float slope = queries.factor[r] * k_scale * scale;
            all &= (slope >= 0x1p-60f) & (slope <= 0x1p60f);
        }
        return !SCORED && !vote_any(!all);
    }

    // For a key tile that only other warpgroups see.
    DEVICE void skip_tile() {
        k.skip(self);
        pingpong.wait();
        pingpong.arrive();
        v.skip(self);
    }

    // Takes the next key tile, where j remain.
    DEVICE Step compute_scores(float (&s)[BN / 2], int j) {
        k.wait_full();
        const Step step = bounds.step(k, j - 1);
        if (SCALE_BLOCK) {
            k_scale = k_scales.load(params.k_scale, step.tile);
            v_scale = v_scales.load(params.v_scale, step.tile);
        }
        wgmma_fence();
        $(spec.quantize and "int" or "float") sums[BN / 2];
        wgmma_$(spec.quantize and "s8" or "e4m3")(Depth<DEPTH>(), sums, q_tile(q).along(),
                                                  k_tile(k).along());
        wgmma_commit();
        if (SCALE_BLOCK) folds = can_fold();
        wgmma_wait<0>();
        pin(sums);
        k.release(self.leader);
        if (j == 1) q.release(self.leader, GROUPS);
        // A factor that the compiler cannot see through moves every other addition to the FMA pipe.
        const int one = min(params.group, 1);
        UNROLL for (int i = 0; i < BN / 2; i++) s[i] =
            ORIGIN ? as_float(as_bits(ORIGIN) + (int)sums[i] * (i % 2 ? one : 1)) : sums[i];
        return step;
    }

    DEVICE void compute_weights(float (&s)[BN / 2], u32 (&p)[BN / 8], Step step) {
        if (PINGPONG == WHOLE) pingpong.wait();
        float factor[2] = {queries.factor[0] * k_scale, queries.factor[1] * k_scale};
        float origin = ORIGIN;
        if (SCORED || __builtin_expect(!folds, 0)) {
            UNROLL for (int i = 0; ORIGIN && i < BN / 2; i++) s[i] -= ORIGIN;
            //% if spec.quantize then
            if (__builtin_expect(vote_any(k_scale == 0), 0)) {
                scale_columns(s, key_scales_of(params, k_scales.first + 4 * step.tile));
                factor[0] = queries.factor[0], factor[1] = queries.factor[1];
            }
            //% end
            UNROLL for (int i = 0; i < BN / 2; i++) s[i] =
                fmaf(s[i], factor[row_of(i)], SCORED ? queries.shift[row_of(i)] : 0);
            factor[0] = factor[1] = 1, origin = 0, softmax.by_integers = false;
        }
        if constexpr (SCORED) bounds.site(params, step).rescore(params, s);
        bounds.apply(params, s, step, -INF);
        softmax.begin_tile(s, origin, factor, scale, o);
        if (PINGPONG == WEIGHTS) pingpong.wait();
        if (with_exact) {
            softmax.weigh<true>(s, p);
        } else {
            softmax.weigh<false>(s, p);
        }
        pin(p);
        pingpong.arrive();
    }

    // Adds N columns of PV to O. The last piece ends with the columns of ones.
    template <int COLUMN, int N> DEVICE void add_piece(const u32 (&p)[BN / 8]) {
        constexpr bool LAST = COLUMN + N > V_WIDTH;
        float piece[N / 2];
        wgmma_fence();
        wgmma_e4m3(piece, p, v_tile(v).transposed().along(COLUMN));
        wgmma_commit();
        wgmma_wait<0>();
        pin(piece);
        if (LAST) v.release(self.leader);
        const float factor[2] = {softmax.weight[0] * v_scale, softmax.weight[1] * v_scale};
        UNROLL for (int i = 0; i < N / 2 && COLUMN / 2 + i < D_V / 2; i++) o[COLUMN / 2 + i] =
            fmaf(piece[i], factor[row_of(i)], o[COLUMN / 2 + i]);
        if (LAST) softmax.add(softmax.ROUNDED, piece[N / 2 - 4], piece[N / 2 - 2]);
        pin(o);
    }

    DEVICE void add_values(const u32 (&p)[BN / 8]) {
        v.wait_full();
        //% for _, piece in ipairs(pieces) do
        add_piece<$(piece.column), $(piece.n)>(p);
        //% end
    }

    // The epilogue normalises O, and writes it and LSE. A split leaves its sums as they are.
    DEVICE void finish_work() {
        const Work work = queue.read();
        const int first = work.row + 64 * self.group + self.warp_row;
        const Place place = work.place(params, work.head);
        const Site<false> site = site_of(params, place, first, 0);
        RowSums sums = softmax.close(with_exact, scale);
        if (QUANTIZED && !SCORED) {
            const QueryScales again(params, site); // which spares the loop two registers
            UNROLL for (int r = 0; r < 2; r++) sums.reference[r] += again.shift[r];
        }
        const int own_rows = rows_of(params, work.queries);
        //% if spec.cached then
        if (vote_any(work.pitch)) {
            return store_partial_rows(params, work.partial, work.pitch, first - work.row,
                                      own_rows - work.row, o, sums);
        }
        //% end
        if (!vote_any((u32)first < (u32)own_rows)) return;

        float lse[2];
        ClosedRows rows = close_rows(params, site.place[0].head, site.place[1].head, sums, o, lse);
        const float of_values =
            SCALE_BLOCK ? 1 : load_scale(params.v_scale, keys_of(params, place), 0);
        const float factor[2] = {rows.factor[0] * of_values, rows.factor[1] * of_values};
        //% if packs_heads then
        Out().store_packed(params, site, Row(params, work.batch, work.queries, work.head, first), o,
                           factor, self);
        //% else
        Out().store(params.o, params.map_out[0], {work.batch, work.head, work.queries}, first, o,
                    factor, self);
        //% end
        const int r = lane_id() % 4;
        const u64 own_lse = r ? find_row(params.lse, site, 1) : find_row(params.lse, site, 0);
        if (params.lse.address && r < 2 && own_lse) store_global(own_lse, r ? lse[1] : lse[0]);
        if (rows.any_spoilt()) {
            if (lane_id() == 0) bulk_wait();
            UNROLL for (int i = 0; CACHED && i < 2; i++) rows.factor[i] = factor[i];
            repair_fp8(params, o, 0, site, rows);
        }
    }
};

DEVICE void Forward::consume(const fg_params &params, Consumer self) {
    ForwardLoop(params, self).run();
}
