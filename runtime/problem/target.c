#include "runtime/problem/target.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "runtime/os/status.h"

static const fg_target TARGETS[] = {
    {80, 163, "", "sm80"},  // A100
    {87, 163, "", "sm80"},  // Jetson Orin
    {90, 227, "a", "sm90"}, // H100
    {100, 227, "", "sm80"}, // B200
    {103, 227, "", "sm80"}, // B300
    {110, 227, "", "sm80"}, // Jetson Thor
};

// A GPU without a row gets plain code, which later GPUs of its major version run too, and the
// shared memory that all have.
fg_target fg_target_of(int capability) {
    for (size_t i = 0; i < FG_COUNT(TARGETS); i++) {
        if (TARGETS[i].capability == capability) return TARGETS[i];
    }
    return (fg_target){capability, 99, "", TARGETS[0].family};
}

// CUDA does not promise that these and other GPUs can run each other's code.
static bool is_jetson(long capability) { return capability == 87 || capability == 101; }

int fg_arch_gap(const char *arch, int capability) {
    if (strncmp(arch, "sm_", 3) != 0) return -1;
    char *suffix;
    const long own = strtol(arch + 3, &suffix, 10);
    if (own == capability) return strcmp(suffix, fg_target_of(capability).suffix) == 0 ? 0 : -1;
    if (*suffix || is_jetson(own) || is_jetson(capability)) return -1;
    if (own > capability || own / 10 != capability / 10) return -1;
    return capability - (int)own;
}

const fg_target *fg_family_named(const char *name) {
    for (size_t i = 0; i < FG_COUNT(TARGETS); i++) {
        if (strcasecmp(name, TARGETS[i].family) == 0) return &TARGETS[i];
    }
    return NULL;
}

fg_phrase fg_family_list(const char *separator) {
    fg_phrase list = {""};
    for (const fg_target *t = TARGETS; t < TARGETS + FG_COUNT(TARGETS); t++) {
        if (fg_family_named(t->family) == t) fg_phrase_add(&list, separator, t->family);
    }
    return list;
}
