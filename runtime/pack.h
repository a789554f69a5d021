// Packs: files of compiled kernels. A cache entry is a pack of one. See docs/formats.md.
#ifndef FG_PACK_H
#define FG_PACK_H

#include "runtime/kernel.h"

typedef struct fg_pack {
    json_t *index;
    size_t count;
    const unsigned char *cubins; // in the caller's bytes, which must outlive the pack
    size_t cubins_bytes;
} fg_pack;

// Verifies the header and the index.
fg_status fg_pack_open(const void *bytes, size_t size, fg_pack *pack);
void fg_pack_close(fg_pack *pack);

// Verifies and unpacks one kernel.
fg_status fg_pack_read(const fg_pack *pack, size_t i, fg_kernel *kernel);

// The caller frees `bytes`.
fg_status fg_pack_write(const fg_kernel *kernels, size_t count, void **bytes, size_t *size);

#endif
