// Packs that are held in memory, in the order in which they are asked for a kernel.
#ifndef FG_PACK_LIST_H
#define FG_PACK_LIST_H

#include "runtime/pack/pack.h"

// All zeros is an empty list. Threads may share it.
typedef struct fg_pack_list {
    struct fg_held_pack *first;
} fg_pack_list;

// Takes over `bytes`, even if it fails.
fg_status fg_pack_list_add(fg_pack_list *list, void *bytes, size_t size);
void fg_pack_list_release(fg_pack_list *list);

// The kernel that serves a request, from the first pack of those with the nearest architecture. It
// fails with FG_ERROR_NO_KERNEL, and says what to do, if no pack has one.
fg_status fg_pack_list_select(const fg_pack_list *list, const fg_request *request,
                              const fg_pack **pack, size_t *index);

#endif
