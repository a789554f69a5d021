#include "gen/cache.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/engine.h"
#include "runtime/file.h"
#include "runtime/pack.h"

#define SUFFIX ".fgpack"
enum { LARGEST_ENTRY = 64 << 20, KEY_DIGITS = FG_KEY_BYTES - 1 };

static bool load_entry(const char *path, const char *key, fg_kernel *kernel) {
    size_t size;
    char *bytes = fg_file_read(path, LARGEST_ENTRY, &size);
    fg_pack pack = {0};
    bool good = bytes && fg_pack_open(bytes, size, &pack) == FG_OK &&
                fg_pack_read(&pack, 0, kernel) == FG_OK;
    if (good && strncmp(kernel->key, key, KEY_DIGITS) != 0) {
        fg_kernel_release(kernel);
        good = false;
    }
    fg_pack_close(&pack);
    free(bytes);
    return good;
}

bool fg_cache_load(const char *dir, const char *key, fg_kernel *kernel) {
    char path[PATH_MAX];
    return fg_file_path(dir, key, SUFFIX, path) && load_entry(path, key, kernel);
}

void fg_cache_store(const char *dir, const fg_kernel *kernel) {
    char path[PATH_MAX];
    void *bytes;
    size_t size;
    if (!fg_file_path(dir, kernel->key, SUFFIX, path) ||
        fg_pack_write(&(fg_pack_entry){.kernel = kernel}, 1, &bytes, &size) != FG_OK) {
        return;
    }
    fg_file_publish(path, bytes, size);
    free(bytes);
}

static int is_entry(const struct dirent *file) {
    return strspn(file->d_name, "0123456789abcdef") == KEY_DIGITS &&
           strcmp(file->d_name + KEY_DIGITS, SUFFIX) == 0;
}

// An entry, or the temporary of one whose writer was killed.
static int is_ours(const struct dirent *file) {
    return is_entry(file) || (strspn(file->d_name, "0123456789abcdef") == KEY_DIGITS &&
                              strncmp(file->d_name + KEY_DIGITS, SUFFIX ".", sizeof SUFFIX) == 0 &&
                              strlen(file->d_name + KEY_DIGITS) == strlen(SUFFIX ".XXXXXX"));
}

typedef fg_status file_action(void *user, const char *path, const char *name);

static fg_status for_each_file(fg_engine *engine, int (*wanted)(const struct dirent *),
                               file_action *act, void *user) {
    FG_TRY(fg_engine_resolve(&engine));
    if (!engine->cache_dir) return FG_OK;
    struct dirent **files;
    const int count = scandir(engine->cache_dir, &files, wanted, alphasort);
    if (count < 0) {
        if (errno == ENOENT) return FG_OK;
        return FG_FAIL(FG_ERROR_IO, "cannot read %s: %s", engine->cache_dir, strerror(errno));
    }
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

typedef struct listing {
    fg_cache_visitor *visit;
    void *user;
} listing;

static fg_status list_file(void *user, const char *path, const char *name) {
    const listing *l = user;
    struct stat status;
    if (stat(path, &status) != 0) return FG_OK; // someone has just removed it
    fg_kernel kernel;
    fg_kernel_report report;
    const bool good = load_entry(path, name, &kernel);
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
    return for_each_file(engine, is_entry, list_file, &(listing){visit, user});
}

static fg_status remove_file(void *user, const char *path, const char *name) {
    (void)name;
    if (unlink(path) == 0) {
        ++*(uint64_t *)user;
    } else if (errno != ENOENT) {
        return FG_FAIL(FG_ERROR_IO, "cannot remove %s: %s", path, strerror(errno));
    }
    return FG_OK;
}

fg_status fg_cache_clear(fg_engine *engine, uint64_t *removed) {
    uint64_t count = 0;
    const fg_status status = for_each_file(engine, is_ours, remove_file, &count);
    if (removed) *removed = count;
    return status;
}
