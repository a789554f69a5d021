//% include "tile/prelude.cuh"
//% include "ptx/barrier.cuh"
//% include "ptx/copy.cuh"
//% include "ptx/launch.cuh"
//% include "ptx/mma.cuh"
//% include "aux/forward_repair.cuh"
//% include "kv/cache.cuh"

// Attention for a few queries against a KV cache, which memory bounds on every GPU.
//
// A crew of warps, one for every 16 rows, takes KEYS keys of each tile through a ring of its own,
// so crews meet only where a piece of a strand ends. The copies run on into the next strand
// meanwhile.
namespace decode {

constexpr int ROWS = $(decode.m), KEYS = $(decode.n), STAGES = $(decode.stages);
constexpr int CREW_WARPS = ROWS / 16, CREWS = $(decode.warps) / CREW_WARPS, TILE = CREWS * KEYS;

//% include "decode/stream_k.cuh"
//% include "decode/stage.cuh"
//% include "decode/combine.cuh"

struct Warp {
    int crew, member;

    DEVICE static Stage stage(int crew, int i) {
        return {shared_base() + (i * CREWS + crew) * Stage::BYTES};
    }
    DEVICE void sync_crew() const {
        if (CREW_WARPS == 1) sync_warp();
        if (CREW_WARPS > 1) named_sync(1 + crew, 32 * CREW_WARPS);
    }
};

// Walks ahead of the products, and looks each step's pages up a step before it copies them.
struct Feeder {
    Walk walk;
    MaskBits mask_bits;
    Slot slot; // its row is negative for a key that nobody sees, which arrives as zeros
    bool live;

    DEVICE void look_up(const fg_params &params, Warp self) {
        live = walk.more && mask_bits.judge(params, walk, walk.key(self.crew)).some;
        if (!live) return;
        const int key = walk.key(self.crew) + Stage::OWN * self.member + lane_id();
        const bool seen = lane_id() < Stage::OWN && key < walk.request.keys &&
                          (!MASKED || mask_bits.judge(params, walk, key, 1).some);
        slot = slot_of(params.cache, walk.request.number, key, seen);
        if (!seen) slot.row = -1;
    }

    DEVICE void start(const fg_params &params, const Walk &from, Warp self) {
        walk = from, mask_bits = MaskBits(params, from);
        look_up(params, self);
    }

    // The look-up goes first, or its answer would queue behind the copies.
    DEVICE void feed(const fg_params &params, int stage, Warp self) {
        const Slot due = slot;
        const int head = walk.head;
        const bool wanted = live, stray = live && due.row >= 0 && !due.exists(params.cache);
        if (walk.more) {
            walk.next(params);
            if (walk.more && walk.tile == 0) mask_bits = MaskBits(params, walk);
            look_up(params, self);
        }
        if (wanted) Warp::stage(self.crew, stage).fill(params.cache, due, stray, head, self.member);
        copy_commit();
    }
};

// A warp's 16 rows of a strand.
struct Queries {
    static constexpr bool HELD =
        $(decode.held); // in registers; else all crews keep one copy in `stash`
    static constexpr bool CONVERTED = !SAME<Element, Product>;
    static constexpr bool FACTORED = CONVERTED || ElementKV::SCALED;
    u32 stash;
    u32 fragment[STEPS][4];
    float factor[2]; // if FACTORED, what the scores are still to be multiplied by
    Site<false> site;
    int count; // of the rows that exist

    DEVICE void load(const fg_params &params, const Walk &walk, Warp self) {
        const Request &request = walk.request;
        const u32 first = walk.row + 16 * self.member, last = request.rows(params) - 1;
        count = last + 1 - first;
        UNROLL for (int r = 0; r < 2; r++) {
            const Row row(params, request.number, request.queries, walk.head,
                          min(first + own_row(r), last));
            site.place[r] = request.place(params, row.slice.head), site.row[r] = row.query;
            const u64 address = row.slice.address(params.q, row.query);
            UNROLL for (int i = 0; i < 2 * STEPS; i++) {
                const bool exists = WIDENED || 8 * i < D_QK;
                fragment[i / 2][i % 2 * 2 + r] =
                    exists ? load_global<u32>(address + 32 * (i / 2) + 2 * pair_column(i % 2)) : 0;
            }
            factor[r] = cache_scale(params.cache.k_scale, request.number, walk.head);
        }
    }

    // Waits for what was loaded.
    DEVICE void prepare(const fg_params &params) {
        UNROLL for (int r = 0; r < 2; r++) factor[r] *= params.q_factor;
        if (CONVERTED) {
            UNROLL for (int r = 0; r < 2; r++) narrow(r);
        } else if (!FACTORED && params.q_factor != 1) {
            const u32 factors = pack_pair(params.q_factor, params.q_factor);
            UNROLL for (int i = 0; i < 4 * STEPS; i++) fragment[i / 4][i % 4] =
                multiply_pairs(fragment[i / 4][i % 4], factors);
        }
    }

    DEVICE void put_away(Warp self) {
        stash = shared_base() + $(decode.stash_at) + chunk_offset(self.member * STEPS);
        UNROLL for (int i = 0; !HELD && i < STEPS; i++)
            store_shared4(stash + i * CHUNK_BYTES, held(i));
    }

    DEVICE Words4 held(int i) const {
        return {{fragment[i][0], fragment[i][1], fragment[i][2], fragment[i][3]}};
    }
    DEVICE Words4 operator()(int i) const {
        return HELD ? held(i) : load_shared4(stash + i * CHUNK_BYTES);
    }

    // Turns a bf16 row into fp16, times the power of two that brings its largest element to 2^14.
    DEVICE void narrow(int r) {
        float largest = 0;
        UNROLL for (int i = r; i < 4 * STEPS; i += 2) {
            const u32 pair = fragment[i / 4][i % 4];
            largest = fmaxf(largest, fmaxf(fabsf(widen(pair)), fabsf(widen(pair >> 16))));
        }
        const u32 field = max(as_bits(row_max(largest)) >> 23, 15u);
        const float up = as_float((268 - field) << 23);
        factor[r] *= as_float((field - 14) << 23);
        UNROLL for (int i = r; i < 4 * STEPS; i += 2) {
            u32 &pair = fragment[i / 4][i % 4];
            pair = pack_pair<Product>(widen(pair) * up, widen(pair >> 16) * up);
        }
    }
};

// The crews pool their sums in the stage that they have just read. Each then finishes some columns,
// into O if the piece is `whole`. Returns whether this lane has left a RepairNote.
DEVICE bool pool(const fg_params &params, const Walk &walk, const float (&o)[8 * GROUPS],
                 const RowSums &rows, int count, bool whole, Piece piece, int stage, Warp self) {
    auto sums_of = [&](int crew, int r) {
        return shared_base() + $(decode.sums_at) +
               16 * (16 * (crew * CREW_WARPS + self.member) + own_row(r));
    };
    auto values_of = [&](int crew, int r, int c) {
        return Warp::stage(crew, stage).address + chunk_offset((2 * self.member + r) * GROUPS + c);
    };
    UNROLL for (int r = 0; r < 2; r++) {
        const float total = row_sum(rows.sum[r]);
        if (own_row(r) >= count) continue;
        if (lane_id() % 4 == 0)
            store_shared4(sums_of(self.crew, r), {{as_bits(rows.reference[r]), as_bits(total)}});
        UNROLL for (int c = 0; c < GROUPS; c++) {
            Words4 four;
            UNROLL for (int e = 0; e < 4; e++) four.word[e] = as_bits(o[element_of(c, r, e)]);
            store_shared4(values_of(self.crew, r, c), four);
        }
    }
    sync_block();

    ClosedRows closed = {};
    ROLLED for (int r = 0; r < 2 && own_row(r) < count; r++) {
        Words4 sums[CREWS];
        float weights[CREWS], top = -INF, total = 0;
        UNROLL for (int i = 0; i < CREWS; i++) {
            sums[i] = load_shared4(sums_of(i, r));
            top = fmaxf(top, as_float(sums[i].word[0]));
        }
        UNROLL for (int i = 0; i < CREWS; i++) {
            weights[i] = weight_of(params, as_float(sums[i].word[0]), top);
            total += weights[i] * as_float(sums[i].word[1]);
        }
        const int index = 16 * self.member + own_row(r);
        const bool speaks = self.crew == 0 && lane_id() % 4 == 0;
        const Row row(params, walk.request.number, walk.request.queries, walk.head,
                      walk.row + index);
        const float factor = whole ? row.close(params, walk.head, top, total, speaks) : 1;
        if (!whole && speaks) store_global(piece.row(index) + Piece::SUMS, Floats2{top, total});

        float check = 0;
        ROLLED for (int c = self.crew; c < GROUPS; c += CREWS) {
            float x[4] = {};
            UNROLL for (int i = 0; i < CREWS; i++) {
                const Words4 four = load_shared4(values_of(i, r, c));
                UNROLL for (int e = 0; e < 4; e++) x[e] += weights[i] * as_float(four.word[e]);
            }
            UNROLL for (int half = 0; half < 2; half++) {
                const int column = 16 * c + pair_column(half);
                const Floats2 two = {x[2 * half] * factor, x[2 * half + 1] * factor};
                if (column >= D_V) continue;
                check = fmaf(x[2 * half], x[2 * half + 1], check);
                if (whole)
                    store_global(row.slice.address(params.o, row.query) + 2 * column,
                                 pack_pair(two.x, two.y));
                if (!whole) store_global(piece.row(index) + 4 * column, two);
            }
        }
        closed.set(r, top, factor, whole && !is_finite(check) && is_finite(factor));
    }
    sync_block();
    ROLLED for (int r = 0; __builtin_expect(closed.spoilt[0] | closed.spoilt[1], 0) && r < 2; r++) {
        if (!(r ? closed.spoilt[1] : closed.spoilt[0])) continue;
        const Row row(params, walk.request.number, walk.request.queries, walk.head,
                      walk.row + 16 * self.member + own_row(r));
        RepairNote::write(params, row, 16 * self.crew,
                          r ? closed.reference[1] : closed.reference[0],
                          r ? closed.factor[1] : closed.factor[0]);
    }
    return closed.spoilt[0] | closed.spoilt[1];
}

// Where a piece that begins at this tile goes.
DEVICE Piece piece_of(const fg_params &params, const Walk &walk, int tile) {
    if (!INVARIANT) return Piece(params, 2 * blockIdx.x + (tile == 0));
    return Piece(params, Piece::fixed_number(params, walk.request, walk.head, walk.row / ROWS) +
                             tile / walk.request.cut());
}

// Planning takes over a microsecond, in which memory would idle. For a small batch it is done while
// the kernel ahead may still run, and again only if that turns out to have changed a length.
DEVICE u64 begin(const fg_params &params, Walk &walk, Feeder &feeder, Queries &queries, Warp self) {
    bool settled = !$(decode.ahead) || INVARIANT || MASKED || params.batch > 32;
    if (settled) wait_for_earlier_kernels();
    ROLLED for (Sizes sizes = Sizes::of<true>(params, lane_id());; settled = true) {
        const u64 quota = walk.start(params, sizes);
        const Sizes planned = sizes;
        if (!settled) {
            wait_for_earlier_kernels();
            sizes = Sizes::of<true>(params, lane_id());
        }
        if (walk.more) {
            feeder.start(params, walk, self);
            if (Queries::HELD) queries.load(params, walk, self);
        }
        if (!vote_any(sizes.differ(planned))) return quota;
    }
}

DEVICE void sweep(const fg_params &params) {
    const int warp = shuffle(threadIdx.x / 32, 0);
    const Warp self = {warp / CREW_WARPS, warp % CREW_WARPS};
    const float scale = binary_scale(params);
    Walk walk;
    Feeder feeder;
    Queries queries;
    const u32 quota = min(begin(params, walk, feeder, queries, self), (u64)1 << 31); // or any more
    ROLLED for (int stage = 0; walk.more && stage < STAGES; stage++)
        feeder.feed(params, stage, self);
    if (!INVARIANT && threadIdx.x == 0) Cut{}.write(Piece(params, 2 * blockIdx.x + 1));
    if (warp == 0) clear_result_padding(params);

    bool spoilt = false;
    for (int stage = 0; walk.more;) {
        if (!Queries::HELD) queries.load(params, walk, self);
        queries.prepare(params);
        queries.put_away(self);
        const MaskBits mask_bits(params, walk);
        const int first_tile = walk.tile;
        Softmax<> softmax;
        softmax.rows.reset();
        float o[8 * GROUPS] = {};

        for (bool last = false; !last; stage = stage + 1 == STAGES ? 0 : stage + 1) {
            const int key = walk.key(self.crew);
            const Verdict verdict = mask_bits.judge(params, walk, key);
            copy_wait<STAGES - 1>();
            self.sync_crew();
            if (verdict.some && queries.count > 0) {
                float s[KEYS / 2];
                u32 p[KEYS / 4];
                Warp::stage(self.crew, stage).multiply_keys(s, queries);
                if (Queries::FACTORED) scale_rows(s, queries.factor);
                queries.site.column = key + first_column();
                queries.site.rescore(params, s);
                if (!verdict.all) queries.site.hide(params, s, -INF);
                softmax.update_max<0, KEYS / 2, false>(s, scale);
                softmax.exponentiate<0, KEYS / 2>(s, scale);
                if (softmax.moved) scale_rows(o, softmax.correction);
                pack_fragment<Product>(p, s);
                Warp::stage(self.crew, stage).add_values(o, p);
            }
            self.sync_crew();

            last = walk.ends_piece();
            if (last) {
                const Walk done = walk;
                const int count = queries.count;
                walk.next(params);
                // Where registers have room, the next queries arrive while the crews pool.
                if (Queries::HELD && walk.more) queries.load(params, walk, self);
                const int rest = done.request.tiles - 1 - done.tile;
                const Piece piece = piece_of(params, done, first_tile);
                if (!INVARIANT && first_tile == 0 && rest > 0 && threadIdx.x == 0) {
                    const int pieces = 2 + (rest - 1u) / quota;
                    Cut{pieces, done.request.number, done.head, done.row, done.request.queries}
                        .write(piece);
                }
                spoilt |= pool(params, done, o, softmax.rows, count, first_tile == 0 && rest == 0,
                               piece, stage, self);
            } else {
                walk.left--, walk.tile++;
            }
            feeder.feed(params, stage, self);
        }
    }
    if (__builtin_expect(vote_any(spoilt), 0))
        repair_stretch(params, 16 * self.member, 16 * self.crew, 16 * CREWS);
}

} // namespace decode

// Older compilers would spill under the cap on registers that a larger bound sets.
constexpr int DECODE_BOUND = BEFORE_12_3 ? 32 * $(decode.warps) : $(decode.bound);

extern "C" __global__ void __launch_bounds__(DECODE_BOUND, $(decode.blocks))
    fg_decode(const __grid_constant__ fg_params params) {
    let_later_kernels_start();
    decode::sweep(params);
}

extern "C" __global__ void __launch_bounds__($(decode.combine_threads), 1)
    fg_decode_combine(const __grid_constant__ fg_params params) {
    let_later_kernels_start();
    wait_for_earlier_kernels();
    decode::join_all(params);
    decode::spoil_overruns(params);
}
