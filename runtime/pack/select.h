// Which of a pack's kernels serves a request.
#ifndef FG_PACK_SELECT_H
#define FG_PACK_SELECT_H

#include "runtime/pack/pack.h"

// Why a pack that has the kernel cannot serve the request. The strings belong to the pack.
typedef struct fg_pack_miss {
    const char *other_arch; // whose code the GPU cannot run
    const char *large_arch; // whose code it can, but for the shared memory
    int shared_bytes;       // that this needs
} fg_pack_miss;

// Of the kernels that the request's GPU can run, those of the nearest architecture; and of those,
// the best for its shape. If there is none, this gives -1 and may set parts of `miss`.
long fg_pack_select(const fg_pack *pack, const fg_request *request, fg_pack_miss *miss);

#endif
