// A pack as C source.
#ifndef CLI_PACK_SOURCE_H
#define CLI_PACK_SOURCE_H

#include <stdint.h>

// Both return an exit status.
int check_symbol(const char *name);
int write_as_c(const char *path, const char *name, const unsigned char *bytes, uint64_t size);

#endif
