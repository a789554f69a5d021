// The files that commands read and write. Each says what went wrong, if anything does.
#ifndef CLI_FILES_H
#define CLI_FILES_H

#include <stdbool.h>
#include <stdio.h>

// "-" is standard input. The caller frees the result.
char *read_whole(const char *path, size_t *size);

// "-" is standard output. An existing file is replaced in one step, or not at all.
bool write_whole(const char *path, const void *bytes, size_t size);

#endif
