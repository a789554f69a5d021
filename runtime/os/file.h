// Whole files.
#ifndef FG_FILE_H
#define FG_FILE_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

#include "runtime/os/status.h"

// Reads a regular file of at most `limit` bytes. The caller frees the result, which is followed by
// a zero byte. NULL on any failure, with errno set.
char *fg_file_read(const char *path, size_t limit, size_t *size);

// The same for code that will be run. It fails with EPERM if another user, apart from root, could
// have written the file.
char *fg_file_read_private(const char *path, size_t limit, size_t *size);

// The status and message for a failure that left its reason in errno.
fg_status fg_file_failure(const char *verb, const char *path);

// A temporary's name is its file's, then this, then six characters.
#define FG_TEMPORARY ".being-written-"

// Puts a file in the place of whatever has that name, in one step, making the missing folders on
// the way. Only the user can read either.
bool fg_file_publish(const char *path, const void *bytes, size_t size);

// The same for what cannot be made again. Links are followed, the old file's owner and mode stay,
// and a crash leaves one of the two whole.
bool fg_file_replace(const char *path, const void *bytes, size_t size);

// Adds a line to a text file in one write, so that several processes can share the file. If a
// killed writer left half a line, the new one still starts afresh. Other files give EILSEQ.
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
