// Typical shapes, and the classes of them that share a tiling.
#ifndef FG_BUCKET_H
#define FG_BUCKET_H

#include <stdbool.h>

#include "runtime/os/status.h"

typedef struct fg_shape {
    int64_t batch, heads, heads_kv, len_q, len_k;
} fg_shape;

// Each field is the bound of its class.
typedef struct fg_bucket {
    int len_q; // with a KV cache, the rows of a key head: len_q times the group
    int len_k;
    int rows;  // queries of all heads and sequences: do they fill a GPU?
    int group; // query heads per key head
} fg_bucket;

// Those of kernels without a cache come first.
enum { FG_PLAIN_BUCKETS = 6 * 6 * 2 * 2, FG_BUCKETS = 8 * 6 * 2 * 2 };
fg_bucket fg_bucket_number(int i);
int fg_bucket_index(fg_bucket bucket); // the reverse; -1 if there is no such bucket
bool fg_bucket_same(fg_bucket a, fg_bucket b);

// Fails unless each field is the bound of a class.
fg_status fg_bucket_check(fg_bucket bucket);

// The problem's typical shape, with what it leaves out filled in.
fg_status fg_shape_from(const fg_problem *problem, fg_shape *shape);
fg_bucket fg_bucket_of(const fg_shape *shape, bool cached);

// The buckets that agree with the sizes that a problem gives. If it gives all, there is only one.
typedef struct fg_bucket_range {
    fg_bucket least, most;
} fg_bucket_range;

// `shape` is the problem's, from fg_shape_from.
fg_bucket_range fg_bucket_range_of(const fg_problem *problem, const fg_shape *shape, bool cached);

// How far the bucket with this index is from `wanted`. No two are equally far.
enum { FG_FARTHEST = 32 * FG_BUCKETS };
int fg_bucket_distance(int i, fg_bucket wanted);

// Of the marked buckets in the range, the index of the one nearest to `wanted`; or -1.
int fg_bucket_nearest(const bool marked[FG_BUCKETS], fg_bucket_range range, fg_bucket wanted);

#endif
