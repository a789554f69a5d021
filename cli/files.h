// The files that commands read and write. Each function says what went wrong, if anything does, and
// returns an exit status.
#ifndef CLI_FILES_H
#define CLI_FILES_H

#include <stdio.h>

#include "cli/options.h"

typedef struct file_kind {
    const char *name;   // as in "it is not a pack"
    const char *mark;   // bytes that stand near the start of each, or NULL
    const char *suffix; // that no other kind of file has, or NULL
    size_t limit;       // of those that are read
    const char *rule;   // that limit in words
} file_kind;

extern const file_kind PACK, PACK_SOURCE, RECORDS, PAGE, MANIFEST, VARIANT_FILE;

// Whether it is a regular file with the kind's mark.
bool is_marked(const char *path, const file_kind *kind);

// "-" is standard input. The caller frees `bytes`, which are followed by a zero.
int read_whole(const char *path, const file_kind *kind, char **bytes, size_t *size);

// To be asked before the work: whether the file can be written, without loss. A file of another
// kind, such as a manifest whose name has slipped behind -o, is never replaced.
int check_output(const options *o, const char *path, const file_kind *kind);

// "-" is standard output. An existing file is replaced in one step, or not at all. Links are
// followed, and the file keeps its owner and mode.
int write_whole(const char *path, const void *bytes, size_t size);

#endif
