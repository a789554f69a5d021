#include "runtime/file.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static bool transfer(int file, char *bytes, size_t size, bool writing) {
    while (size > 0) {
        const ssize_t moved = writing ? write(file, bytes, size) : read(file, bytes, size);
        if (moved < 0 && errno == EINTR) continue;
        if (moved <= 0) return false;
        bytes += moved;
        size -= (size_t)moved;
    }
    return true;
}

char *fg_file_read(const char *path, size_t limit, size_t *size) {
    const int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); // a FIFO must not block
    if (file < 0) return NULL;
    struct stat status;
    char *bytes = NULL;
    errno = EINVAL; // unless something more telling follows
    if (fstat(file, &status) == 0 && S_ISREG(status.st_mode) && (size_t)status.st_size <= limit) {
        *size = (size_t)status.st_size;
        bytes = calloc(*size + 1, 1);
    }
    if (bytes && !transfer(file, bytes, *size, false)) {
        free(bytes);
        bytes = NULL;
    }
    close(file);
    return bytes;
}

static void make_folders_above(char *path) {
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, S_IRWXU);
        *slash = '/';
    }
}

bool fg_file_publish(const char *path, const void *bytes, size_t size) {
    char temporary[PATH_MAX];
    if (snprintf(temporary, sizeof temporary, "%s.XXXXXX", path) >= PATH_MAX) return false;
    make_folders_above(temporary);
    const int file = mkostemp(temporary, O_CLOEXEC);
    if (file < 0) return false;
    const bool written = transfer(file, (char *)bytes, size, true);
    if (close(file) == 0 && written && rename(temporary, path) == 0) return true;
    unlink(temporary);
    return false;
}

static int open_creating(const char *path, int flags) {
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    make_folders_above(copy);
    return open(path, flags | O_CREAT | O_CLOEXEC | O_NONBLOCK, S_IRUSR | S_IWUSR);
}

bool fg_file_append(const char *path, const char *line) {
    const int file = open_creating(path, O_RDWR | O_APPEND);
    if (file < 0) return false;
    const off_t size = lseek(file, 0, SEEK_END);
    char last = '\n', *text;
    const bool whole = size <= 0 || pread(file, &last, 1, size - 1) != 1 || last == '\n';
    const int length = asprintf(&text, "%s%s\n", whole ? "" : "\n", line);
    const bool written = length >= 0 && transfer(file, text, (size_t)length, true);
    if (length >= 0) free(text);
    return close(file) == 0 && written;
}

int fg_file_lock(const char *path) {
    const int file = open_creating(path, O_RDWR);
    while (file >= 0 && flock(file, LOCK_EX) != 0 && errno == EINTR) continue;
    return file;
}

bool fg_file_path(const char *folder, const char *name, const char *suffix, char path[PATH_MAX]) {
    return folder && snprintf(path, PATH_MAX, "%s/%s%s", folder, name, suffix) < PATH_MAX;
}
