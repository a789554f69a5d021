#include "runtime/os/library.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const char *fg_bind(void *library, void *table, const fg_symbol *symbols, size_t count) {
    for (size_t i = 0; i < count; i++) {
        void *address = dlsym(library, symbols[i].name);
        if (!address) return symbols[i].name;
        memcpy((char *)table + symbols[i].offset, &address, sizeof address);
    }
    return NULL;
}

const char *fg_file_of(void (*function)(void)) {
    void *address;
    memcpy(&address, &function, sizeof address);
    Dl_info info;
    return dladdr(address, &info) && info.dli_fname ? info.dli_fname : "";
}

static char our_file[PATH_MAX];

// At once, because the loader's name for it may be relative to a folder that the host then leaves.
__attribute__((constructor)) static void find_our_file(void) {
    if (!realpath(fg_file_of(find_our_file), our_file)) *our_file = '\0';
}

bool fg_path_beside_us(const char *name, char path[PATH_MAX]) {
    const char *slash = strrchr(our_file, '/');
    return slash &&
           snprintf(path, PATH_MAX, "%.*s/%s", (int)(slash - our_file), our_file, name) < PATH_MAX;
}

#define EMULATOR "libflashgen-emulator.so"

// The installed worker is a folder below the libraries.
fg_status fg_find_emulator(char path[PATH_MAX]) {
    const char *chosen = fg_setting("FLASHGEN_EMULATOR");
    *path = '\0';
    if (!chosen || strcmp(chosen, "0") == 0) return FG_OK;
    // A copy that the program has linked holds its memory, and two copies cannot work together.
    if (dlopen(EMULATOR, RTLD_LAZY | RTLD_NOLOAD)) {
        snprintf(path, PATH_MAX, EMULATOR);
        return FG_OK;
    }
    if (strcmp(chosen, "1") != 0) {
        if (realpath(chosen, path)) return FG_OK;
        return FG_FAIL(FG_ERROR_INVALID,
                       "FLASHGEN_EMULATOR is '%.200s', which is no file; allowed: 0, 1, or the "
                       "path of " EMULATOR,
                       chosen);
    }
    if (fg_path_beside_us(EMULATOR, path) && access(path, F_OK) == 0) return FG_OK;
    if (fg_path_beside_us("../" EMULATOR, path) && access(path, F_OK) == 0) return FG_OK;
    return FG_FAIL(
        FG_ERROR_INVALID,
        "FLASHGEN_EMULATOR is 1, but there is no " EMULATOR
        " beside %s; build it with `./dev emulator`, and set FLASHGEN_EMULATOR to its path",
        our_file);
}

const char *fg_setting(const char *name) {
    const char *value = secure_getenv(name);
    return value && *value ? value : NULL;
}
