// JSON text, through jansson.
#ifndef FG_JSON_H
#define FG_JSON_H

#include <jansson.h>

#include "runtime/os/status.h"

// Fails with `malformed`, and a message about `what`, unless the text is one object, in which
// no key is repeated.
fg_status fg_json_parse(const char *text, size_t size, fg_status malformed, const char *what,
                        json_t **json);

// Text for free(), whichever allocator the host has given jansson. NULL if memory runs out.
char *fg_json_format(const json_t *json, size_t flags);

#endif
