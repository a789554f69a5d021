// Which kernels a manifest's pack holds: those that plans would choose.
#ifndef FG_PACK_CHOICE_H
#define FG_PACK_CHOICE_H

#include "gen/pack/manifest.h"
#include "runtime/engine/engine.h"
#include "runtime/pack/pack.h"

typedef struct fg_pack_choice {
    fg_request *requests;   // with their tilings in full; they point into the manifest
    fg_pack_entry *entries; // beside them, without kernels or fallbacks
    size_t count;
} fg_pack_choice;

// Warns of each tuning record that is for one of the kernels and is not used. The caller frees both
// arrays, whatever the status.
fg_status fg_pack_choose(const fg_engine *engine, const fg_manifest *manifest, const char *gpu,
                         fg_pack_choice *choice);

#endif
