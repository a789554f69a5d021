// Whole files.
#ifndef FG_FILE_H
#define FG_FILE_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

#include "runtime/status.h"

// Reads a regular file of at most `limit` bytes. The caller frees the result, which is followed by
// a zero byte. NULL on any failure, with errno set.
char *fg_file_read(const char *path, size_t limit, size_t *size);

// The same for code that will be run. It fails with EPERM if another user, apart from root, could
// have written the file.
char *fg_file_read_private(const char *path, size_t limit, size_t *size);

// The status and message for a failure that left its reason in errno.
fg_status fg_file_failure(const char *verb, const char *path);

// Replaces a file in one step, through a temporary whose name is `path` and a suffix, making the
// missing folders on the way. Only the user can read either.
bool fg_file_publish(const char *path, const void *bytes, size_t size);

// Adds a line in one write, so that several processes can share the file. If a killed writer left
// half a line, the new one still starts afresh.
bool fg_file_append(const char *path, const char *line);

// Waits for an exclusive lock on a file, and returns the descriptor to unlock. Where the file
// system has no locks, that is -1, and the caller goes on without.
int fg_file_lock(const char *path);

// The same, but FG_LOCK_BUSY if another still holds it after `seconds`.
enum { FG_LOCK_BUSY = -2 };
int fg_file_lock_within(const char *path, double seconds);

// Closing alone would leave the lock with any child that was forked meanwhile.
void fg_file_unlock(int lock);

// `folder`/`name``suffix`, unless there is no folder or that is too long.
bool fg_file_path(const char *folder, const char *name, const char *suffix, char path[PATH_MAX]);

#endif
