// The tuning records: the user's, in the cache folder, and those that ship in the library.
#ifndef FG_RECORDS_H
#define FG_RECORDS_H

#include <limits.h>

#include "gen/records/record.h"
#include "runtime/engine/engine.h"

// The file `name` in the engine's cache folder.
fg_status fg_records_path(const fg_engine *engine, const char *name, char *path);

// The user's file.
typedef struct fg_store {
    char path[PATH_MAX];
    char *text; // which the caller frees
    size_t size;
} fg_store;

// A missing file is empty.
fg_status fg_store_read(const fg_engine *engine, fg_store *store);

// The same for those who can do without. A store that cannot be read is empty, with a warning.
fg_status fg_store_consult(const fg_engine *engine, fg_store *store);

fg_status fg_store_check_size(const char *name, uint64_t size);

// The record that a plan takes: the user's for the nearest bucket in the request's range, or else a
// shipped one, whose `line` is 0. Those that are passed over go to the log of `engine`, unless that
// is NULL.
bool fg_store_choose(const fg_store *store, const fg_engine *engine, const fg_request *request,
                     fg_record *record);

// The user's record for this request's GPU and bucket, if there is one that holds.
bool fg_records_find(const fg_engine *engine, const fg_request *request, fg_record *record);

// Gives the request the tiling and the bucket of the record that a plan takes, unless it has a
// tiling or is batch-invariant.
void fg_records_apply(const fg_engine *engine, fg_request *request);

// Puts the request's record in the place of the one with its key, as fg_records_import does.
fg_status fg_records_store(fg_engine *engine, const fg_request *request, const fg_record *record);

#endif
