// A warp's products of rows that it reads straight from global memory. They are slow, but need no
// shared memory and no other warp. A row is given by its address, and 0 stands for a row of zeros.
//% include "ptx/mma.cuh"
//% include "tile/fragment.cuh"
//% include "tile/stored.cuh"

// Step k of a product joins chain k % PRODUCT_CHAINS, and the chains are then added up in order. A
// large score must be rounded as in forward, and wide/portable.cu has a chain in each of four
// warps.
//% local chained = spec.family == "sm80" and require("wide/serves")(spec)
constexpr int PRODUCT_CHAINS = $(chained and 4 or 1);

// Columns 32c to 32c + 31 of a row, eight to each lane of a quad.
template <int WIDTH> DEVICE Words4 load_steps(u64 row, int c) {
    const int column = 32 * c + lane_id() % 4 * 8;
    return row && column < WIDTH ? load_global<Words4>(row + 2 * column) : Words4{};
}

// Deals those to the quad as two steps of a product, which then has the main loops' bits.
DEVICE void deal_steps(Words4 &x) {
    const bool second = lane_id() & 2;
    UNROLL for (int i = 0; i < 2; i++) {
        const u32 got = shuffle_xor(second ? x.word[i] : x.word[2 + i], 2);
        x.word[i] = second ? got : x.word[i];
        x.word[2 + i] = second ? x.word[2 + i] : got;
    }
}

DEVICE void multiply_step(float (&sums)[4], const Words4 (&left)[2], const Words4 &right, int k) {
    const int w = 2 * k;
    mma_sync(sums, {left[0].word[w], left[1].word[w], left[0].word[w + 1], left[1].word[w + 1]},
             {right.word[w], right.word[w + 1]});
}

DEVICE void multiply_steps(float (&sums)[4], const Words4 (&left)[2], const Words4 &right) {
    UNROLL for (int k = 0; k < 2; k++) multiply_step(sums, left, right, k);
}

// Four elements of a row, from `column` on.
template <int WIDTH, class T = Element> DEVICE u64 load_four(u64 row, int column) {
    if (!row || column >= WIDTH) return 0;
    if constexpr (SAME<T, Element>) {
        return load_global<u64>(row + 2 * column);
    } else {
        const u32 bytes = load_global<u32>(row + column);
        return (u64)convert_pair<F16, Element>(widen_fp8<T, 0, 1>(bytes >> 16)) << 32 |
               convert_pair<F16, Element>(widen_fp8<T, 0, 1>(bytes));
    }
}

template <int WIDTH, class T>
DEVICE void multiply_chain(float (&sums)[4], const u64 (&own)[2], u64 other, float factor,
                           int chain) {
    ROLLED for (int step = 16 * chain; step < WIDTH; step += 16 * PRODUCT_CHAINS) {
        const int column = step + lane_id() % 4 * 4;
        const u64 a[2] = {load_four<WIDTH>(own[0], column), load_four<WIDTH>(own[1], column)};
        const u64 b = load_four<WIDTH, T>(other, column);
        u32 left[4] = {(u32)a[0], (u32)a[1], (u32)(a[0] >> 32), (u32)(a[1] >> 32)};
        UNROLL for (int i = 0; factor != 1 && i < 4; i++) left[i] =
            multiply_pairs(left[i], pack_pair(factor, factor));
        mma_sync(sums, left, {(u32)b, (u32)(b >> 32)});
    }
}

// Adds the products of 16 rows with 8 others, in few registers. A lane gives its own two, and the
// own_row(0)-th other. In forward, the 16 are first multiplied by a power of two.
template <int WIDTH, class T = Element>
DEVICE void multiply_rows(float (&sums)[4], const u64 (&own)[2], u64 other, float factor = 1) {
    multiply_chain<WIDTH, T>(sums, own, other, factor, 0);
    ROLLED for (int chain = 1; chain < PRODUCT_CHAINS; chain++) {
        float part[4] = {};
        multiply_chain<WIDTH, T>(part, own, other, factor, chain);
        UNROLL for (int i = 0; i < 4; i++) sums[i] += part[i];
    }
}

// The same for 16 rows that meet many others, and so stay in registers.
template <int WIDTH> struct HeldRows {
    static constexpr int GROUPS = (WIDTH + 31) / 32;
    Words4 steps[GROUPS][2];

    DEVICE explicit HeldRows(const u64 (&own)[2]) {
        UNROLL for (int i = 0; i < 2 * GROUPS; i++) steps[i / 2][i % 2] =
            load_steps<WIDTH>(own[i % 2], i / 2);
        UNROLL for (int i = 0; i < 2 * GROUPS; i++) deal_steps(steps[i / 2][i % 2]);
    }

    DEVICE void multiply(float (&sums)[4], u64 other) const {
        Words4 right[GROUPS];
        UNROLL for (int c = 0; c < GROUPS; c++) right[c] = load_steps<WIDTH>(other, c);
        float chains[PRODUCT_CHAINS][4] = {{sums[0], sums[1], sums[2], sums[3]}};
        UNROLL for (int c = 0; c < GROUPS; c++) {
            deal_steps(right[c]);
            UNROLL for (int k = 0; k < 2; k++)
                multiply_step(chains[(2 * c + k) % PRODUCT_CHAINS], steps[c], right[c], k);
        }
        UNROLL for (int i = 0; i < 4 * PRODUCT_CHAINS; i++) sums[i % 4] =
            i < 4 ? chains[0][i] : sums[i % 4] + chains[i / 4][i % 4];
    }
};

// Adds the first `columns` elements of 8 rows to a fragment, by a fragment of weights. A lane gives
// the own_row(0)-th row. Unlike a tensor core, this leaves a row out where its weight is zero.
// Rows of blocks begin with `skipped` other columns.
template <class T, int N>
DEVICE void add_weighted_rows(float (&sums)[N], const float (&weights)[4], u64 row, int columns,
                              int skipped = 0) {
    ROLLED for (int j = 0; j < 8; j++) {
        float weight[2];
        UNROLL for (int r = 0; r < 2; r++) {
            const float own = j % 2 ? weights[2 * r + 1] : weights[2 * r];
            weight[r] = as_float(shuffle(as_bits(own), lane_id() / 4 * 4 + j / 2));
        }
        const u64 from = shuffle_wide(row, 4 * j) + bytes_of<T>(first_column());
        if (weight[0] == 0 && weight[1] == 0) continue;
        UNROLL for (int i = 0; i < N; i += 4) {
            const int column = min(column_of(i), columns - 8);
            const Floats2 two =
                load_floats<T>(from, column + (T::BLOCK ? skipped + first_column() : 0));
            UNROLL for (int e = 0; e < 4; e++) {
                if (weight[e / 2] != 0)
                    sums[i + e] = fmaf(weight[e / 2], e % 2 ? two.y : two.x, sums[i + e]);
            }
        }
    }
}

// Adds a product of 16 x 16 squares to the columns from 16 * square on.
template <int N> DEVICE void add_square(float (&d)[N], int square, Words4 left, Words4 right) {
    UNROLL for (int half = 0; half < 2 && 8 * square + 4 * half < N; half++) {
        float *x = d + 8 * square + 4 * half;
        float sum[4] = {x[0], x[1], x[2], x[3]};
        mma_sync(sum, left.word, {right.word[2 * half], right.word[2 * half + 1]});
        x[0] = sum[0], x[1] = sum[1], x[2] = sum[2], x[3] = sum[3];
    }
}
