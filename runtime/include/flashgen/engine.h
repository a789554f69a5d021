/* Errors, engines and packs. flashgen.h includes this. */
#ifndef FLASHGEN_ENGINE_H
#define FLASHGEN_ENGINE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FG_API __attribute__((visibility("default")))

/* The library's version, as "major.minor.patch". */
FG_API const char *fg_version(void);

/* ---- Errors ---- */

typedef int32_t fg_status;
enum {
    FG_OK = 0,
    FG_ERROR_INVALID = 1,     /* an argument is wrong */
    FG_ERROR_UNSUPPORTED = 2, /* the request makes sense, but flashgen cannot serve it */
    FG_ERROR_NO_KERNEL = 3,   /* no stored kernel fits, and none can be compiled here */
    FG_ERROR_COMPILE = 4,     /* a template or NVRTC failed */
    FG_ERROR_CORRUPT = 5,     /* a stored file is damaged */
    FG_ERROR_DRIVER = 6,      /* there is no CUDA driver or GPU, or a driver call failed */
    FG_ERROR_MEMORY = 7,
    FG_ERROR_IO = 8,
    FG_NOT_READY = 9 /* background work goes on; ask again */
};

FG_API const char *fg_status_name(fg_status status);

/* Why the last call that failed on this thread did. Valid until the thread's next call. */
FG_API const char *fg_last_error(void);

/* ---- Engines ---- */

/* Holds loaded kernels and the cache settings. Wherever an engine is asked for, NULL means the
 * process's default one, which lasts as long as the process. */
typedef struct fg_engine fg_engine;

typedef struct fg_engine_options {
    uint32_t size;
    int32_t no_disk_cache;
    int32_t packs_only; /* never compile; $FLASHGEN_PACKS_ONLY=1 does the same */
    int32_t reserved;

    /* For compiled kernels and tuning records.
     * NULL: $FLASHGEN_CACHE_DIR, else flashgen in the XDG cache folder. */
    const char *cache_dir;

    /* A manifest for `flashgen tune` and `flashgen pack`, to which each kernel that is planned and
     * each kind of shape that it runs are added.
     * NULL: $FLASHGEN_USAGE_LOG, else none. */
    const char *usage_log;

    /* The most that compiled kernels may take in the folder. Those used longest ago go first.
     * 0: $FLASHGEN_CACHE_LIMIT, such as 200M, else 1 GiB. */
    uint64_t cache_limit_bytes;
} fg_engine_options;

/* `options` may be NULL. The packs in $FLASHGEN_PACKS, paths split by colons, are added at once. */
FG_API fg_status fg_engine_create(const fg_engine_options *options, fg_engine **engine);

/* Kernels are unloaded once the engine and all its plans are destroyed. No launch or CUDA graph
 * may use them after that. */
FG_API void fg_engine_destroy(fg_engine *engine);

/* The limit that the options or the environment gave. */
FG_API fg_status fg_cache_limit(fg_engine *engine, uint64_t *bytes);

/* Verifies a pack and keeps a copy of it. Plans try an engine's packs in the order of their adding,
 * before they compile, and prefer the architecture nearest to their GPU's. A pack is executable
 * code: add only those that you trust. */
FG_API fg_status fg_engine_add_pack(fg_engine *engine, const void *bytes, uint64_t size);
FG_API fg_status fg_engine_add_pack_file(fg_engine *engine, const char *path);

/* ---- The log ---- */

enum {
    FG_LOG_NONE = 0,
    FG_LOG_WARNING = 1, /* trouble that was worked around, such as a damaged cache entry */
    FG_LOG_INFO = 2,    /* compilations and evictions */
    FG_LOG_DEBUG = 3    /* where each kernel came from */
};

/* Gets one line, without its end. Several threads may call it at once, flashgen's own among them.
 * It must return, and must not call flashgen. fg_execute never logs. */
typedef void fg_logger(void *user, int32_t level, const char *message);

/* Sends messages up to `level` to `logger`, or to stderr if that is NULL. Until then the level is
 * $FLASHGEN_LOG, else none. Calls and warm-ups that are under way may still use the old logger. */
FG_API fg_status fg_engine_set_log(fg_engine *engine, int32_t level, fg_logger *logger, void *user);

#ifdef __cplusplus
}
#endif

#endif
