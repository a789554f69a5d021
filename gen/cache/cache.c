#include "gen/cache/cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "runtime/os/file.h"
#include "runtime/pack/pack.h"

#define SUFFIX ".fgpack"
enum { LARGEST_ENTRY = 64 << 20, KEY_DIGITS = FG_KEY_BYTES - 1 };

// A temporary this old belongs to no live writer.
enum { ABANDONED_SECONDS = 3600 };

// FG_ERROR_NO_KERNEL if there is none.
static fg_status load_entry(const char *path, const char *key, fg_kernel *kernel) {
    size_t size;
    char *bytes = fg_file_read_private(path, LARGEST_ENTRY, &size);
    if (!bytes && (errno == ENOENT || errno == ENOTDIR)) return FG_ERROR_NO_KERNEL;
    if (!bytes) {
        return FG_FAIL(errno == ENOMEM ? FG_ERROR_MEMORY : FG_ERROR_IO, "%s",
                       errno == EPERM ? "another user could have written it" : strerror(errno));
    }
    fg_pack pack;
    fg_status status = fg_pack_open(bytes, size, &pack);
    if (status == FG_OK) status = fg_pack_read(&pack, 0, kernel);
    if (status == FG_OK && strncmp(kernel->key, key, KEY_DIGITS) != 0) {
        fg_kernel_release(kernel);
        status = FG_FAIL(FG_ERROR_CORRUPT, "it holds another kernel");
    }
    fg_pack_close(&pack);
    free(bytes);
    return status;
}

bool fg_cache_load(const fg_engine *engine, const char *key, fg_kernel *kernel) {
    char path[PATH_MAX];
    if (!fg_file_path(engine->cache_dir, key, SUFFIX, path)) return false;
    const fg_status status = load_entry(path, key, kernel);
    if (status == FG_OK) utimensat(AT_FDCWD, path, NULL, AT_SYMLINK_NOFOLLOW); // for eviction
    if (status != FG_OK && status != FG_ERROR_NO_KERNEL)
        fg_log(&engine->log, FG_LOG_WARNING, "passing over %s: %s", path, fg_last_error());
    return status == FG_OK;
}

static int is_entry(const struct dirent *file) {
    return strspn(file->d_name, "0123456789abcdef") == KEY_DIGITS &&
           strcmp(file->d_name + KEY_DIGITS, SUFFIX) == 0;
}

// Named as an entry, or as the temporary of one.
static int has_our_name(const struct dirent *file) {
    const char *rest = file->d_name + strspn(file->d_name, "0123456789abcdef");
    return is_entry(file) ||
           (rest == file->d_name + KEY_DIGITS &&
            strncmp(rest, SUFFIX FG_TEMPORARY, strlen(SUFFIX FG_TEMPORARY)) == 0 &&
            strlen(rest) == strlen(SUFFIX FG_TEMPORARY "XXXXXX"));
}

// Users name packs by their MD5 sums, which look like keys, so the contents decide. An entry holds
// the one kernel of its name, and no choice of shapes. What is no pack at all is a damaged entry.
typedef enum owner { THE_CACHE, THE_USER, UNKNOWN } owner;

// With UNKNOWN, `failure` is FG_OK unless the file could not be looked at for a passing reason.
static owner owner_of(const char *path, const char *key, fg_status *failure) {
    size_t size;
    *failure = FG_OK;
    char *bytes = fg_file_read(path, LARGEST_ENTRY, &size);
    if (!bytes) {
        const int lasting[] = {ENOENT, EFBIG, EISDIR, EINVAL, ELOOP, EACCES};
        for (size_t i = 0; i < FG_COUNT(lasting); i++) {
            if (errno == lasting[i]) return UNKNOWN;
        }
        *failure = fg_file_failure("read", path);
        return UNKNOWN;
    }
    fg_pack pack;
    const fg_status status = fg_pack_open_index(bytes, size, &pack);
    const bool as_stored = status == FG_OK && fg_pack_is_entry(&pack, key);
    fg_pack_close(&pack);
    free(bytes);
    if (status == FG_ERROR_MEMORY) *failure = status;
    return as_stored || status == FG_ERROR_CORRUPT ? THE_CACHE
           : status == FG_OK                       ? THE_USER
                                                   : UNKNOWN;
}

typedef fg_status file_action(void *user, const char *path, const char *name);

static int by_name(const struct dirent **a, const struct dirent **b) {
    return strcmp((*a)->d_name, (*b)->d_name);
}

static fg_status for_each_file(const fg_engine *engine, int (*wanted)(const struct dirent *),
                               file_action *act, void *user) {
    if (!engine->cache_dir) return FG_OK;
    struct dirent **files;
    const int count = scandir(engine->cache_dir, &files, wanted, by_name);
    if (count < 0) return errno == ENOENT ? FG_OK : fg_file_failure("read", engine->cache_dir);
    fg_status status = FG_OK;
    for (int i = 0; i < count; i++) {
        char path[PATH_MAX];
        if (fg_file_path(engine->cache_dir, files[i]->d_name, "", path)) {
            const fg_status outcome = act(user, path, files[i]->d_name);
            if (outcome != FG_OK) status = outcome;
        }
        free(files[i]);
    }
    free(files);
    return status;
}

typedef struct entry {
    char key[FG_KEY_BYTES];
    uint64_t bytes;
    struct timespec used;
} entry;

typedef struct inventory {
    const char *spared; // a key
    entry *entries;     // all others
    size_t count, room;
    uint64_t bytes; // of all
} inventory;

static fg_status take_stock(void *user, const char *path, const char *name) {
    inventory *stock = user;
    struct stat status;
    if (lstat(path, &status) != 0 || S_ISDIR(status.st_mode)) return FG_OK;
    if (strcmp(name + KEY_DIGITS, SUFFIX) != 0) {
        if (time(NULL) - status.st_mtime > ABANDONED_SECONDS) unlink(path);
        return FG_OK;
    }
    // Whatever is larger is no entry, and must not push out those that are.
    if (status.st_size > LARGEST_ENTRY) return FG_OK;
    stock->bytes += (uint64_t)status.st_size;
    if (strncmp(name, stock->spared, KEY_DIGITS) == 0) return FG_OK;
    if (stock->count == stock->room) {
        entry *entries = reallocarray(stock->entries, 2 * stock->room + 64, sizeof *entries);
        if (!entries) return FG_OUT_OF_MEMORY();
        stock->entries = entries, stock->room = 2 * stock->room + 64;
    }
    entry *e = &stock->entries[stock->count++];
    *e = (entry){.bytes = (uint64_t)status.st_size, .used = status.st_mtim};
    memcpy(e->key, name, KEY_DIGITS);
    return FG_OK;
}

static int by_use(const void *first, const void *second) {
    const struct timespec *a = &((const entry *)first)->used, *b = &((const entry *)second)->used;
    if (a->tv_sec != b->tv_sec) return a->tv_sec < b->tv_sec ? -1 : 1;
    return (a->tv_nsec > b->tv_nsec) - (a->tv_nsec < b->tv_nsec);
}

// No lock is needed: processes that evict at once choose the same entries.
static void evict(const fg_engine *engine, const char *spared) {
    inventory stock = {.spared = spared};
    size_t evicted = 0;
    if (for_each_file(engine, has_our_name, take_stock, &stock) == FG_OK && stock.count) {
        qsort(stock.entries, stock.count, sizeof *stock.entries, by_use);
        for (size_t i = 0; i < stock.count && stock.bytes > engine->cache_limit; i++) {
            char path[PATH_MAX];
            fg_file_path(engine->cache_dir, stock.entries[i].key, SUFFIX, path);
            fg_status failure;
            if (owner_of(path, stock.entries[i].key, &failure) != THE_CACHE)
                stock.bytes -= stock.entries[i].bytes;
            else if (unlink(path) == 0 || errno == ENOENT)
                stock.bytes -= stock.entries[i].bytes, evicted++;
        }
    }
    free(stock.entries);
    if (!evicted) return;
    fg_log(&engine->log, FG_LOG_INFO,
           "evicted %zu of the kernels in %s, whose limit is %" PRIu64 " bytes", evicted,
           engine->cache_dir, engine->cache_limit);
}

static fg_status store(const fg_engine *engine, const fg_kernel *kernel, const char *path) {
    void *bytes;
    size_t size;
    FG_TRY(fg_pack_write(&(fg_pack_entry){.kernel = kernel}, 1, &bytes, &size));
    fg_status status = FG_OK;
    if (size > engine->cache_limit) {
        status = FG_FAIL(FG_ERROR_IO, "its %zu bytes are more than the cache's limit", size);
    } else if (!fg_file_publish(path, bytes, size) &&
               (errno != EISDIR || rmdir(path) != 0 || !fg_file_publish(path, bytes, size))) {
        status = fg_file_failure("write", path);
    }
    free(bytes);
    return status;
}

void fg_cache_store(const fg_engine *engine, const fg_kernel *kernel) {
    char path[PATH_MAX];
    if (!fg_file_path(engine->cache_dir, kernel->key, SUFFIX, path)) return;
    if (store(engine, kernel, path) != FG_OK) {
        fg_log(&engine->log, FG_LOG_WARNING, "%s stays in memory only: %s", kernel->spec,
               fg_last_error());
    }
    evict(engine, kernel->key);
}

typedef struct listing {
    fg_cache_visitor *visit;
    void *user;
} listing;

static fg_status list_file(void *user, const char *path, const char *name) {
    const listing *l = user;
    struct stat status;
    if (stat(path, &status) != 0) return FG_OK; // someone has just removed it
    fg_status failure;
    if (owner_of(path, name, &failure) == THE_USER) return FG_OK;
    fg_kernel kernel;
    fg_kernel_report report;
    const fg_status outcome = load_entry(path, name, &kernel);
    if (outcome == FG_ERROR_MEMORY) return outcome;
    const bool good = outcome == FG_OK;
    if (good) {
        report = fg_kernel_describe(&kernel);
        report.cached = 1;
        fg_kernel_release(&kernel);
    }
    l->visit(l->user, path, (uint64_t)status.st_size, good ? &report : NULL);
    return FG_OK;
}

fg_status fg_cache_list(fg_engine *engine, fg_cache_visitor *visit, void *user) {
    FG_REQUIRE(visit);
    FG_TRY(fg_engine_resolve(&engine));
    return for_each_file(engine, is_entry, list_file, &(listing){visit, user});
}

static fg_status remove_file(void *user, const char *path, const char *name) {
    fg_status failure;
    const bool temporary = strcmp(name + KEY_DIGITS, SUFFIX) != 0;
    if (!temporary && owner_of(path, name, &failure) != THE_CACHE) return failure;
    if (unlink(path) == 0) {
        ++*(uint64_t *)user;
    } else if (errno != ENOENT) {
        return fg_file_failure("remove", path);
    }
    return FG_OK;
}

fg_status fg_cache_clear(fg_engine *engine, uint64_t *removed) {
    uint64_t count = 0;
    fg_status status = fg_engine_resolve(&engine);
    if (status == FG_OK) status = for_each_file(engine, has_our_name, remove_file, &count);
    if (removed) *removed = count;
    return status;
}
