// The end of a split: the warps that have the same rows reduce their sums through shared memory.
// They use the stage that they have just read, and each then finishes some of the columns. The
// result goes to O if the split is the `whole` work tile, and else to `partial`. Returns whether
// this lane has left a RepairNote.
DEVICE bool epilogue(const fg_params &params, const WorkIterator &work,
                     const float (&o)[8 * GROUPS], const RowSums &rows, int count, bool whole,
                     Partial partial, int stage, Warp warp) {
    auto sums_of = [&](int kv, int r) {
        return shared_base() + $(decode.sums_at) + 16 * (16 * (kv * WARPS_Q + warp.q) + own_row(r));
    };
    auto values_of = [&](int kv, int r, int c) {
        return Stage::of(kv, stage).address + chunk_offset((2 * warp.q + r) * GROUPS + c);
    };
    UNROLL for (int r = 0; r < 2; r++) {
        const float total = row_sum(rows.sum[r]);
        if (own_row(r) >= count) continue;
        if (lane_id() % 4 == 0)
            store_shared4(sums_of(warp.kv, r), {{as_bits(rows.reference[r]), as_bits(total)}});
        UNROLL for (int c = 0; c < GROUPS; c++) {
            Words4 four;
            UNROLL for (int e = 0; e < 4; e++) four.word[e] = as_bits(o[element_of(c, r, e)]);
            store_shared4(values_of(warp.kv, r, c), four);
        }
    }
    if (BY_TMA && WARPS_Q > 1) fence_async(); // another warp's boxes will overwrite those
    sync_block();

    ClosedRows closed = {};
    ROLLED for (int r = 0; r < 2 && own_row(r) < count; r++) {
        Words4 sums[WARPS_KV];
        float weights[WARPS_KV], top = -INF, total = 0;
        UNROLL for (int i = 0; i < WARPS_KV; i++) {
            sums[i] = load_shared4(sums_of(i, r));
            top = fmaxf(top, as_float(sums[i].word[0]));
        }
        UNROLL for (int i = 0; i < WARPS_KV; i++) {
            weights[i] = weight_of(params, as_float(sums[i].word[0]), top);
            total += weights[i] * as_float(sums[i].word[1]);
        }
        const int index = 16 * warp.q + own_row(r);
        const bool leader = warp.kv == 0 && lane_id() % 4 == 0;
        const Row row = work.packed_row(params, index);
        const float factor = whole ? finalize(params, row, top, total, leader) : 1;
        if (!whole && leader) store_global(partial.row(index) + Partial::SUMS, Floats2{top, total});

        float check = 0; // as in add_to_checks
        ROLLED for (int c = warp.kv; c < GROUPS; c += WARPS_KV) {
            float x[4] = {};
            UNROLL for (int i = 0; i < WARPS_KV; i++) {
                const Words4 four = load_shared4(values_of(i, r, c));
                UNROLL for (int e = 0; e < 4; e++) x[e] += weights[i] * as_float(four.word[e]);
            }
            UNROLL for (int half = 0; half < 2; half++) {
                const int column = 16 * c + pair_column<ElementV>(half);
                const Floats2 two = {x[2 * half] * factor, x[2 * half + 1] * factor};
                if (column >= D_V) continue;
                check = fmaf(x[2 * half], x[2 * half + 1], check);
                if (whole) store_pair(row.address(params.o), column, two.x, two.y);
                if (!whole) store_global(partial.row(index) + 4 * column, two);
            }
        }
        closed.set(r, top, factor, whole && !is_finite(check) && is_finite(factor));
    }
    sync_block();
    ROLLED for (int r = 0; __builtin_expect(closed.spoilt[0] | closed.spoilt[1], 0) && r < 2; r++) {
        if (!(r ? closed.spoilt[1] : closed.spoilt[0])) continue;
        const Row row = work.packed_row(params, 16 * warp.q + own_row(r));
        RepairNote::write(params, row, 16 * warp.kv, r ? closed.reference[1] : closed.reference[0],
                          r ? closed.factor[1] : closed.factor[0]);
    }
    return closed.spoilt[0] | closed.spoilt[1];
}
