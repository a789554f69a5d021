#include "cli/files.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/output.h"

const file_kind PACK = {"a pack", "FGPACK\r\n", ".fgpack", UINT32_MAX,
                        "a pack must be below 4 GiB"};
const file_kind PACK_SOURCE = {.name = "a pack in C", .mark = "/* A flashgen pack."};
const file_kind RECORDS = {"a file of tuning records", "\"schema\"", ".jsonl", 32 << 20,
                           "tuning records may take at most 32 MiB"};
const file_kind PAGE = {.name = "a tuning report", .mark = "<title>flashgen", .suffix = ".html"};
const file_kind MANIFEST = {.limit = 32 << 20,
                            .rule = "a manifest may take 64 MB to read, so at most 32 MiB of text"};
const file_kind VARIANT_FILE = {.limit = 64 << 10,
                                .rule = "a variant may have at most 65536 bytes"};

static int failed_to(const char *verb, const char *path) {
    return complain(EXIT_FAILED, "cannot %s %s: %s", verb, path, strerror(errno));
}

bool is_marked(const char *path, const file_kind *kind) {
    struct stat status;
    FILE *file = stat(path, &status) == 0 && S_ISREG(status.st_mode) ? fopen(path, "rb") : NULL;
    if (!file) return false;
    char head[128];
    const size_t size = fread(head, 1, sizeof head, file);
    fclose(file);
    return memmem(head, size, kind->mark, strlen(kind->mark));
}

static int copy_within(FILE *from, FILE *to, const char *path, const file_kind *kind) {
    char block[1 << 16];
    struct stat status;
    const bool known = fstat(fileno(from), &status) == 0 && S_ISREG(status.st_mode);
    size_t total = known && (size_t)status.st_size > kind->limit ? SIZE_MAX : 0;
    for (size_t count; total <= kind->limit && (count = fread(block, 1, sizeof block, from)) > 0;) {
        if (fwrite(block, count, 1, to) != 1) return failed_to("read", path);
        total += count;
    }
    if (total > kind->limit) return complain(EXIT_USAGE, "%s is too large: %s", path, kind->rule);
    return ferror(from) ? failed_to("read", path) : EXIT_OK;
}

int read_whole(const char *path, const file_kind *kind, char **bytes, size_t *size) {
    *bytes = NULL;
    FILE *from = strcmp(path, "-") == 0 ? stdin : fopen(path, "rb");
    FILE *to = from ? open_memstream(bytes, size) : NULL;
    int status = to ? copy_within(from, to, path, kind) : failed_to("read", path);
    if (to && fclose(to) != 0 && status == EXIT_OK) status = failed_to("read", path);
    if (from && from != stdin) fclose(from);
    if (status == EXIT_OK) return status;
    free(*bytes);
    *bytes = NULL;
    return status;
}

static bool same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

// Where a write goes.
typedef struct destination {
    enum { STANDARD_OUTPUT, DEVICE_OR_PIPE, NEW_FILE, OLD_FILE } kind;
    char path[PATH_MAX]; // of a file: at the end of any links
    int folder_length;   // in that path, with its slash
    struct stat old;
} destination;

// realpath would not do, since the last link may lead to no file yet.
static bool follow_links(destination *d) {
    enum { MOST_LINKS = 40 };
    for (int links = 0; links < MOST_LINKS; links++) {
        char next[PATH_MAX];
        const char *slash = strrchr(d->path, '/');
        d->folder_length = slash ? (int)(slash + 1 - d->path) : 0;
        const ssize_t length = readlink(d->path, next, sizeof next);
        if (length < 0) return errno == EINVAL || errno == ENOENT;
        const int kept = *next == '/' ? 0 : d->folder_length;
        errno = ENAMETOOLONG;
        if (kept + length >= PATH_MAX) return false;
        *(char *)mempcpy(d->path + kept, next, (size_t)length) = '\0';
    }
    errno = ELOOP;
    return false;
}

static bool find_destination(const char *path, destination *d) {
    struct stat output;
    *d = (destination){.kind = STANDARD_OUTPUT};
    if (strcmp(path, "-") == 0) return true;
    const bool exists = stat(path, &d->old) == 0;
    if (!exists && (errno != ENOENT || !*path)) return false;
    if (exists && fstat(STDOUT_FILENO, &output) == 0 && same_file(&d->old, &output)) return true;
    errno = EISDIR;
    if (exists && S_ISDIR(d->old.st_mode)) return false;
    d->kind = !exists ? NEW_FILE : S_ISREG(d->old.st_mode) ? OLD_FILE : DEVICE_OR_PIPE;
    snprintf(d->path, sizeof d->path, "%s", path);
    return d->kind == DEVICE_OR_PIPE || follow_links(d);
}

static bool is_input(const options *o, const struct stat *file) {
    for (int i = 0; i <= o->word_count; i++) {
        const char *path = i < o->word_count ? o->words[i] : o->texts[VARIANT];
        struct stat input;
        if (path && stat(path, &input) == 0 && same_file(&input, file)) return true;
    }
    return false;
}

int check_output(const options *o, const char *path, const file_kind *kind) {
    destination d;
    if (!find_destination(path, &d)) return failed_to("write", path);
    if (d.kind != NEW_FILE && d.kind != OLD_FILE) return EXIT_OK;
    const char *suffix = strrchr(d.path, '.');
    const bool named = kind->suffix && suffix && strcasecmp(suffix, kind->suffix) == 0;
    if (d.kind == OLD_FILE && d.old.st_size > 0 && !is_marked(d.path, kind) &&
        (!named || is_input(o, &d.old))) {
        return complain(EXIT_USAGE,
                        "will not overwrite %s, which is not %s; name another output, or remove "
                        "that file first",
                        path, kind->name);
    }
    if (d.kind == OLD_FILE && access(d.path, W_OK) != 0) return failed_to("write", path);
    d.path[d.folder_length] = '\0';
    return access(*d.path ? d.path : ".", W_OK | X_OK) == 0 ? EXIT_OK : failed_to("write", path);
}

// Closes the file.
static bool write_to(FILE *file, const void *bytes, size_t size, bool durable) {
    if (!file) return false;
    const bool written = fwrite(bytes, 1, size, file) == size && fflush(file) == 0 &&
                         (!durable || fsync(fileno(file)) == 0);
    return fclose(file) == 0 && written;
}

static bool replace(const destination *d, const void *bytes, size_t size) {
    char temporary[PATH_MAX + 32];
    snprintf(temporary, sizeof temporary, "%.*s.flashgen-XXXXXX", d->folder_length, d->path);
    const int file = mkstemp(temporary);
    if (file < 0) return false;
    const mode_t mask = umask(0);
    umask(mask);
    // Only root may give a file away, and some file systems have no owners or modes.
    if (d->kind == OLD_FILE && fchown(file, d->old.st_uid, d->old.st_gid) != 0)
        (void)!fchown(file, (uid_t)-1, d->old.st_gid);
    fchmod(file, d->kind == OLD_FILE ? d->old.st_mode & ACCESSPERMS : DEFFILEMODE & ~mask);
    if (write_to(fdopen(file, "wb"), bytes, size, true) && rename(temporary, d->path) == 0)
        return true;
    const int error = errno;
    unlink(temporary);
    errno = error;
    return false;
}

int write_whole(const char *path, const void *bytes, size_t size) {
    destination d;
    if (!find_destination(path, &d)) return failed_to("write", path);
    if (d.kind == STANDARD_OUTPUT) // main reports its errors
        return fwrite(bytes, 1, size, stdout) == size && fflush(stdout) == 0 ? EXIT_OK
                                                                             : EXIT_FAILED;
    if (d.kind == DEVICE_OR_PIPE)
        return write_to(fopen(path, "wb"), bytes, size, false) ? EXIT_OK : failed_to("write", path);
    sigset_t all, before; // Ctrl-C waits, so that no temporary is left
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &before);
    const int status = replace(&d, bytes, size) ? EXIT_OK : failed_to("write", path);
    sigprocmask(SIG_SETMASK, &before, NULL);
    return status;
}
