// Requests as text.
#ifndef FG_SPELLING_H
#define FG_SPELLING_H

#include "runtime/problem/request.h"

// Sets request->spec. A variant is named by a hash of its text, since packs are read without Lua.
fg_status fg_request_name(fg_request *request);

// The reverse, but for the variant. It passes over words that it does not know, so name the result
// again to find any mistake.
fg_problem fg_problem_named(const char *spec);

// Where a name has a variant's hash, or 0.
enum { FG_HASH_DIGITS = 16 };
size_t fg_find_variant_hash(const char *spec);

// The command that packs the kernel for every shape. With `lua`, the keys that name the kernel in a
// manifest, each followed by a comma. The caller frees the text. NULL if memory runs out.
char *fg_request_spell(const fg_request *request, bool lua);

#endif
