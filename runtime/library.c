#include "runtime/library.h"

#include <dlfcn.h>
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

const char *fg_setting(const char *name) {
    const char *value = secure_getenv(name);
    return value && *value ? value : NULL;
}
