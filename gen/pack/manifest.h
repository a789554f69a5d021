// Lists of problems.
#ifndef FG_MANIFEST_H
#define FG_MANIFEST_H

#include "flashgen/tools.h"
#include "runtime/problem/request.h"

typedef struct fg_manifest_item {
    fg_request request;
    fg_problem *problem; // owned; the request points into it
} fg_manifest_item;

struct fg_manifest {
    fg_manifest_item *items;
    size_t count, room;
};

#endif
