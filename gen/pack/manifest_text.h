// What Lua would pass over in a manifest's text, or would refuse obscurely.
#ifndef FG_MANIFEST_TEXT_H
#define FG_MANIFEST_TEXT_H

#include "runtime/os/status.h"

// Gives a copy with LF line ends and no byte order marks, which the caller frees. Refuses a text
// that is too large, a pasted character outside strings and comments, and a key that a table has
// twice.
fg_status fg_manifest_clean(const char *text, size_t size, const char *name, char **clean);

#endif
