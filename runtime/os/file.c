#include "runtime/os/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static bool transfer(int file, char *bytes, size_t size, bool writing) {
    while (size > 0) {
        const ssize_t moved = writing ? write(file, bytes, size) : read(file, bytes, size);
        if (moved < 0 && errno == EINTR) continue;
        if (moved == 0) errno = EIO;
        if (moved <= 0) return false;
        bytes += moved;
        size -= (size_t)moved;
    }
    return true;
}

// Writing past the process's limit on file sizes would kill it with SIGXFSZ.
static bool write_at(int file, off_t offset, const void *bytes, size_t size) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && (rlim_t)offset + size > limit.rlim_cur) {
        errno = EFBIG;
        return false;
    }
    return transfer(file, (char *)bytes, size, true);
}

// Why the file is not to be read, as an errno, or 0.
static int objection(const struct stat *status, size_t limit, bool private) {
    if (!S_ISREG(status->st_mode)) return S_ISDIR(status->st_mode) ? EISDIR : EINVAL;
    if ((size_t)status->st_size > limit) return EFBIG;
    const bool foreign = status->st_uid != geteuid() && status->st_uid != 0;
    return private && (foreign || (status->st_mode & (S_IWGRP | S_IWOTH))) ? EPERM : 0;
}

static char *read_whole(const char *path, size_t limit, bool private, size_t *size) {
    const int file = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK); // for FIFOs
    if (file < 0) return NULL;
    struct stat status;
    char *bytes = NULL;
    int error = fstat(file, &status) == 0 ? objection(&status, limit, private) : errno;
    if (!error) {
        *size = (size_t)status.st_size;
        bytes = calloc(*size + 1, 1);
        error = !bytes ? ENOMEM : transfer(file, bytes, *size, false) ? 0 : errno;
    }
    close(file);
    if (!error) return bytes;
    free(bytes);
    errno = error;
    return NULL;
}

char *fg_file_read(const char *path, size_t limit, size_t *size) {
    return read_whole(path, limit, false, size);
}

char *fg_file_read_private(const char *path, size_t limit, size_t *size) {
    return read_whole(path, limit, true, size);
}

fg_status fg_file_failure(const char *verb, const char *path) {
    const int error = errno;
    return FG_FAIL(error == ENOMEM ? FG_ERROR_MEMORY : FG_ERROR_IO, "cannot %s %s: %s", verb, path,
                   error == EILSEQ ? "it is not a UTF-8 text file" : strerror(error));
}

static void make_folders_above(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, S_IRWXU);
        *slash = '/';
    }
}

// With `old`, the new file takes its owner and mode, and is on the disk before the old one goes.
static bool swap_in(const char *path, const void *bytes, size_t size, const struct stat *old) {
    char temporary[PATH_MAX];
    errno = ENAMETOOLONG;
    if (snprintf(temporary, sizeof temporary, "%s" FG_TEMPORARY "XXXXXX", path) >= PATH_MAX)
        return false;
    make_folders_above(temporary);
    const int file = mkostemp(temporary, O_CLOEXEC);
    if (file < 0) return false;
    // Only root may give a file away, and some file systems have no owners or modes.
    if (old && fchown(file, old->st_uid, old->st_gid) != 0)
        (void)!fchown(file, (uid_t)-1, old->st_gid);
    if (old) fchmod(file, old->st_mode & ACCESSPERMS);
    int error = write_at(file, 0, bytes, size) && (!old || fsync(file) == 0) ? 0 : errno;
    if (close(file) != 0 && !error) error = errno;
    if (!error && rename(temporary, path) == 0) return true;
    if (!error) error = errno;
    unlink(temporary);
    errno = error;
    return false;
}

bool fg_file_publish(const char *path, const void *bytes, size_t size) {
    return swap_in(path, bytes, size, NULL);
}

static int open_creating(const char *path, int flags) {
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    make_folders_above(copy);
    return open(path, flags | O_CREAT | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, S_IRUSR | S_IWUSR);
}

bool fg_file_replace(const char *path, const void *bytes, size_t size) {
    char target[PATH_MAX];
    struct stat old;
    const int file = open_creating(path, O_RDONLY); // so that a link leads somewhere
    return file >= 0 && close(file) == 0 && realpath(path, target) && stat(target, &old) == 0 &&
           swap_in(target, bytes, size, &old);
}

// Packs, programs and UTF-16 have zeros early on. A block that a crash left empty begins with one.
static bool is_binary(int file) {
    char head[16];
    const ssize_t size = pread(file, head, sizeof head, 0);
    return size > 0 && *head && memchr(head, 0, (size_t)size);
}

// Half a line would make a manifest unreadable, so it is taken back unless another has followed.
static bool append_whole(int file, off_t size, const char *text, size_t length) {
    if (write_at(file, size > 0 ? size : 0, text, length)) return true;
    const int error = errno;
    const off_t ours = lseek(file, 0, SEEK_CUR);
    if (size >= 0 && ours > size && ours < size + (off_t)length && ours == lseek(file, 0, SEEK_END))
        (void)!ftruncate(file, size);
    errno = error;
    return false;
}

bool fg_file_append(const char *path, const char *line) {
    const int file = open_creating(path, O_RDWR | O_APPEND);
    if (file < 0) return false;
    const off_t size = lseek(file, 0, SEEK_END);
    if (size > 0 && is_binary(file)) {
        close(file);
        errno = EILSEQ;
        return false;
    }
    char last = '\n', *text;
    const bool whole = size <= 0 || pread(file, &last, 1, size - 1) != 1 || last == '\n';
    const int length = asprintf(&text, "%s%s\n", whole ? "" : "\n", line);
    const bool written = length >= 0 && append_whole(file, size, text, (size_t)length);
    if (length >= 0) free(text);
    return close(file) == 0 && written;
}

int fg_file_lock_within(const char *path, double seconds) {
    const double deadline = fg_seconds() + seconds;
    const int file = open_creating(path, O_RDWR | O_NOFOLLOW);
    while (file >= 0 && flock(file, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        if (fg_seconds() >= deadline) {
            close(file);
            return FG_LOCK_BUSY;
        }
        nanosleep(&(struct timespec){.tv_nsec = 5000000}, NULL);
    }
    return file;
}

int fg_file_lock(const char *path) { return fg_file_lock_within(path, INFINITY); }

void fg_file_unlock(int lock) {
    if (lock < 0) return;
    flock(lock, LOCK_UN);
    close(lock);
}

bool fg_file_path(const char *folder, const char *name, const char *suffix, char path[PATH_MAX]) {
    return folder && snprintf(path, PATH_MAX, "%s/%s%s", folder, name, suffix) < PATH_MAX;
}
