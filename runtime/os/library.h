// Shared libraries that are opened at run time, into tables of function pointers.
#ifndef FG_LIBRARY_H
#define FG_LIBRARY_H

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>

#include "runtime/os/status.h"

typedef struct fg_symbol {
    const char *name;
    size_t offset; // of its pointer in the table
} fg_symbol;

// For lists of functions. A name that the header renames, as cuda.h does, is looked up renamed.
#define FG_POINTER_TO(function) __typeof__(function) *(function);
#define FG_SPELL(function) #function

// Fills the table. Returns the first name that the library lacks, or NULL.
const char *fg_bind(void *library, void *table, const fg_symbol *symbols, size_t count);

// The file that holds a loaded function.
const char *fg_file_of(void (*function)(void));

// The path of `name` in the folder that flashgen itself was loaded from.
bool fg_path_beside_us(const char *name, char path[PATH_MAX]);

// The library that $FLASHGEN_EMULATOR puts in the place of the driver and of NVRTC; empty if none.
fg_status fg_find_emulator(char path[PATH_MAX]);

// An environment variable, or NULL if it is unset or empty or the process is set-user-ID.
const char *fg_setting(const char *name);

#endif
