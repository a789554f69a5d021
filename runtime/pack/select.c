#include "runtime/pack/select.h"

#include <string.h>

#include "runtime/problem/tiling.h"

// Why a kernel suits a shape, the best reason first.
enum { TUNED_IN_RANGE, LISTED, SERVES_THE_REST, LISTED_IN_RANGE, FALLBACK, NO_REASON };

// The lowest rank is the best.
static int rank_for_shape(const fg_pack *pack, size_t i, const fg_request *r) {
    fg_pack_entry entry;
    fg_pack_describe(pack, i, &entry);
    const int tuned = fg_bucket_nearest(entry.tuned_for, r->range, r->bucket),
              listed = fg_bucket_nearest(entry.claims, r->range, r->bucket),
              nearest = tuned >= 0 ? tuned : listed;
    const bool lists_none = !memchr(entry.claims, true, sizeof entry.claims);
    const int reason = tuned >= 0                                 ? TUNED_IN_RANGE
                       : entry.claims[fg_bucket_index(r->bucket)] ? LISTED
                       : entry.fallback && lists_none             ? SERVES_THE_REST
                       : listed >= 0                              ? LISTED_IN_RANGE
                       : entry.fallback                           ? FALLBACK
                                                                  : NO_REASON;
    return reason * FG_FARTHEST + (nearest >= 0 ? fg_bucket_distance(nearest, r->bucket) : 0);
}

// A kernel that cannot be read passes, so that whoever takes it reports why.
static bool fits(const fg_pack *pack, size_t i, int capability, fg_pack_miss *miss) {
    fg_kernel kernel;
    if (fg_pack_read(pack, i, &kernel) != FG_OK) return true;
    const int bytes = fg_kernel_describe(&kernel).shared_bytes;
    fg_kernel_release(&kernel);
    if (bytes <= fg_target_of(capability).shared_kib << 10) return true;
    miss->large_arch = pack->items[i].arch, miss->shared_bytes = bytes;
    return false;
}

long fg_pack_select(const fg_pack *pack, const fg_request *request, fg_pack_miss *miss) {
    const int capability = fg_request_capability(request);
    long best = -1;
    int best_gap = 0, best_rank = 0;
    for (size_t i = 0; i < pack->count; i++) {
        const fg_pack_item *item = &pack->items[i];
        if (strcmp(item->spec, request->spec) != 0 ||
            !fg_tiling_agrees(item->tiling, request->tiling)) {
            continue;
        }
        const int gap = fg_arch_gap(item->arch, capability);
        if (gap < 0) {
            miss->other_arch = item->arch;
            continue;
        }
        const int rank = rank_for_shape(pack, i, request);
        const bool better = best < 0 || (gap == best_gap ? rank < best_rank : gap < best_gap);
        if (better && (gap == 0 || fits(pack, i, capability, miss)))
            best = (long)i, best_gap = gap, best_rank = rank;
    }
    return best;
}
