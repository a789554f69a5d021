#include "cli/files.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

char *read_whole(const char *path, size_t *size) {
    FILE *from = strcmp(path, "-") == 0 ? stdin : fopen(path, "rb");
    char *bytes = NULL, block[1 << 16];
    FILE *to = from ? open_memstream(&bytes, size) : NULL;
    bool ok = to;
    for (size_t count; ok && (count = fread(block, 1, sizeof block, from)) > 0;)
        ok = fwrite(block, count, 1, to) == 1;
    ok = ok && !ferror(from);
    if (!ok) fprintf(stderr, "flashgen: cannot read %s: %s\n", path, strerror(errno));
    if (to) fclose(to);
    if (from && from != stdin) fclose(from);
    if (ok) return bytes;
    free(bytes);
    return NULL;
}

static bool write_to(const char *path, const void *bytes, size_t size) {
    FILE *file = fopen(path, "wb");
    const bool written = file && fwrite(bytes, 1, size, file) == size;
    return file && fclose(file) == 0 && written;
}

bool write_whole(const char *path, const void *bytes, size_t size) {
    if (strcmp(path, "-") == 0) return fwrite(bytes, 1, size, stdout) == size;
    char temporary[PATH_MAX + 32];
    snprintf(temporary, sizeof temporary, "%s.%d.tmp", path, (int)getpid());
    struct stat status;
    const bool special =
        lstat(path, &status) == 0 && !S_ISREG(status.st_mode); // a device or a link
    if (special ? write_to(path, bytes, size)
                : write_to(temporary, bytes, size) && rename(temporary, path) == 0)
        return true;
    fprintf(stderr, "flashgen: cannot write %s: %s\n", path, strerror(errno));
    unlink(temporary);
    return false;
}
