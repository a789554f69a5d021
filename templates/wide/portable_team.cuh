// Backward's products in the mma.sync family. A block is one team of four warps, and keeps 16 rows
// of one side resident while tiles of 32 from the other pass. Two warps compute S and two dP, for
// 16 streamed rows each. Then each takes 16 of every 64 columns of the gradients.

constexpr int TEAM = 4, RESIDENT = 16, STREAMED = 32;

// Rows in shared memory, with zeros to the end of their last box.
template <u32 AT, int COUNT, int WIDTH> struct Rows {
    static constexpr int FIRST_BOX = 0, BOXES = boxes_of(WIDTH), EACH = COUNT / TEAM;
    DEVICE static Tile<COUNT, 64> box(int i) { return Tile<COUNT, 64>{shared_base() + AT}[i]; }

    // find(row) gives an address, or 0 for zeros.
    template <class Find> DEVICE static void load(int warp, Find find) {
        gather_rows<EACH, WIDTH>(Rows(), EACH * warp, find(EACH * warp + lane_id() % EACH));
    }
    DEVICE static void load(int warp, const fg_view &view, Slice slice, int first) {
        load(warp, [&](int row) { return slice.find(view, first + row); });
    }

    // The 16 x 16 elements from (row, 16 * step) of a box on.
    template <bool TURNED> DEVICE static Words4 square(int row, int in_box, int step) {
        const u32 at = box(in_box).matrix_row(row, step);
        return TURNED ? load_matrices_transposed(at) : load_matrices(at);
    }
};

struct Team {
    enum Weight { P, DS };
    const int warp = shuffle(threadIdx.x / 32, 0);

    // The 16 streamed rows whose S or dP this warp computes.
    DEVICE int strip() const { return warp % 2; }

    // Each strip has eight 8 x 8 matrices there: first its dP, a word for each lane, then P and dS.
    DEVICE static u32 matrix(int strip, int i) {
        return shared_base() + EXCHANGE + 128 * (8 * strip + i);
    }

    // See tile/row_products.cuh for CHAINS.
    template <int WIDTH, int CHAINS, class Left, class Right>
    DEVICE void multiply(float (&x)[8]) const {
        ROLLED for (int chain = 0; chain < CHAINS; chain++) {
            float part[8] = {};
            _Pragma("unroll 4") for (int k = chain; 16 * k < WIDTH; k += CHAINS) {
                const Words4 a = Left::template square<false>(0, k / 4, k % 4);
                const Words4 b = Right::template square<false>(16 * strip(), k / 4, k % 4);
                add_square(part, 0, a, {{b.word[0], b.word[2], b.word[1], b.word[3]}});
            }
            UNROLL for (int i = 0; i < 8; i++) x[i] += part[i];
        }
    }

    // Waits for the loads, and leaves P and dS in shared memory. weigh(s, dp, p) packs P into p,
    // and turns dp into dS.
    template <class Own, class OwnValues, class Other, class OtherValues, class Weigh>
    DEVICE void find_weights(Weigh weigh) const {
        copy_commit();
        copy_wait<0>();
        sync_block();
        float s[8] = {}, dp[8] = {};
        const u32 own = 4 * lane_id();
        if (warp < 2) {
            multiply<D_QK, PRODUCT_CHAINS, Own, Other>(s);
        } else {
            multiply<D_V, 1, OwnValues, OtherValues>(dp);
            UNROLL for (int i = 0; i < 8; i++)
                store_shared1(matrix(strip(), i) + own, as_bits(dp[i]));
        }
        sync_block();
        if (warp < 2) {
            UNROLL for (int i = 0; i < 8; i++) dp[i] =
                as_float(load_shared1(matrix(strip(), i) + own));
            u32 packed[2][4] = {};
            weigh(s, dp, packed[P]);
            pack_fragment(packed[DS], dp);
            UNROLL for (int i = 0; i < 8; i++)
                store_shared1(matrix(strip(), i) + own, packed[i / 4][i % 4]);
        }
        sync_block();
    }

    // Its rows are the resident ones, or if TURNED those of the strip.
    template <bool TURNED> DEVICE static Words4 weights(Weight which, int strip) {
        const u32 at = matrix(strip, 4 * which) + 16 * lane_id();
        if (!TURNED) return load_matrices(at);
        const Words4 x = load_matrices_transposed(at);
        return {{x.word[0], x.word[2], x.word[1], x.word[3]}};
    }

    // Adds the weighted streamed rows to this warp's columns of the resident rows' gradient.
    template <class Other> DEVICE void add(float (&sums)[Other::BOXES][8], Weight which) const {
        ROLLED for (int strip = 0; strip < 2; strip++) {
            const Words4 a = weights<false>(which, strip);
            UNROLL for (int box = 0; box < Other::BOXES; box++)
                add_square(sums[box], 0, a, Other::template square<true>(16 * strip, box, warp));
        }
    }

    // Writes this warp's columns of a thread's row r, unless its address is 0.
    template <int WIDTH>
    DEVICE void store(u64 row, const float (&sums)[boxes_of(WIDTH)][8], int r, float factor) const {
        const u64 own = row + 2 * (16 * warp + first_column());
        UNROLL for (int n = 0; n < 2 * boxes_of(WIDTH); n++) {
            const int column = n / 2 * 64 + n % 2 * 8, i = n % 2 * 4 + 2 * r;
            if (row && (n / 2 < WIDTH / 64 || column + 16 * warp < WIDTH))
                store_pair(own, column, sums[n / 2][i] * factor, sums[n / 2][i + 1] * factor);
        }
    }
};
