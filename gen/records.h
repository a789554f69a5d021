// The tuning records: the user's, in the cache folder, and those that ship in the library.
#ifndef FG_RECORDS_H
#define FG_RECORDS_H

#include "gen/record.h"
#include "runtime/engine.h"

// The user's record for this request's GPU, if there is one that holds.
bool fg_records_find(const fg_engine *engine, const fg_request *request, fg_record *record);

// Gives the request the tiling of that record or else of a shipped one, unless it has a tiling or
// is batch-invariant.
void fg_records_apply(const fg_engine *engine, fg_request *request);

// Puts a record in the place of the one with its key, as fg_records_import does.
fg_status fg_records_store(fg_engine *engine, const fg_record *record);

// The file `name` in the engine's cache folder.
fg_status fg_records_path(const fg_engine *engine, const char *name, char *path);

#endif
