//% include "tile/prelude.cuh"
//% include "variant/variant.cuh"

// Each thread calls a variant's functions on one box of scores. It reads a `box` of
// test_functions.c from Q, and writes its `findings` to O.
extern "C" __global__ void probe(const __grid_constant__ fg_params params) {
    if (blockIdx.x > 0) return;
    int box[10];
    UNROLL for (int i = 0; i < 10; i++) {
        box[i] = load_global<int>(params.q.address + 4 * (10 * threadIdx.x + i));
    }
    const Range heads = {box[3], box[4]}, queries = {box[5], box[6]}, keys = {box[7], box[8]};
    Place place = place_of(params, box[0], -1, {0, box[1]}, {0, box[2]});
    const Verdict verdict = variant_bounds(params, place, heads, queries, keys);
    u32 shown = 0;
    ROLLED for (place.head = heads.low; place.head <= heads.high; place.head++) {
        ROLLED for (int q = queries.low; q <= queries.high; q++) {
            ROLLED for (int k = keys.low; k <= keys.high; k++) {
                shown += variant_mask(params, place, q, k);
            }
        }
    }
    place.head = heads.low;
    float slope;
    const float score = variant_score(params, place, queries.low - 8, keys.low - 41, 8, 41,
                                      as_float(box[9]), slope);
    const u32 findings[] = {verdict.some, verdict.all, shown, as_bits(score), as_bits(slope)};
    UNROLL for (int i = 0; i < 5; i++) {
        store_global(params.o.address + 4 * (5 * threadIdx.x + i), findings[i]);
    }
}
