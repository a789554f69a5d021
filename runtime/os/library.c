#include "runtime/os/library.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

const char *fg_setting(const char *name) {
    const char *value = secure_getenv(name);
    return value && *value ? value : NULL;
}
