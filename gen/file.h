// Whole files.
#ifndef FG_FILE_H
#define FG_FILE_H

#include <stdbool.h>
#include <stddef.h>

// Reads a regular file of at most `limit` bytes. The caller frees the result, which is followed by
// a zero byte. NULL on any failure.
char *fg_file_read(const char *path, size_t limit, size_t *size);

// Replaces a file in one step, through a temporary whose name is `path` and a suffix, making the
// missing folders on the way. Only the user can read either.
bool fg_file_publish(const char *path, const void *bytes, size_t size);

#endif
