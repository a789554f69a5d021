// The built-in features, and the fields of fg_args that hold their values.
#ifndef FG_ARGUMENTS_H
#define FG_ARGUMENTS_H

#include <stdbool.h>
#include <string.h>

#include "runtime/os/status.h"

typedef struct fg_feature {
    const char *constant; // in flashgen.h
    const char *name;     // in --features, kernels' names and the templates' spec.features
    uint32_t bit;

    // The features that it cannot do without, and those that it cannot be combined with.
    uint32_t needs, excludes;
    bool uncached;   // it cannot be combined with a KV cache
    const char *why; // the message for any of these
} fg_feature;

typedef enum fg_argument_kind {
    FG_ARGUMENT_REAL,    // double
    FG_ARGUMENT_LENGTH,  // int64_t, in keys. Kernels get at most the longest length plus one.
    FG_ARGUMENT_BOUND,   // likewise, and a negative one is no bound
    FG_ARGUMENT_TENSOR,  // const fg_tensor *, by the first of [batch, head, query, key]
    FG_ARGUMENT_ADDRESS, // on the device
} fg_argument_kind;

// A built-in variant reads an argument by declaring an input of its name.
typedef struct fg_argument {
    const char *name; // of its field
    size_t offset;
    fg_argument_kind kind;
    uint32_t feature;
    int rank; // of a tensor

    double least, most;
    const char *rule; // says that range in a message; NULL: any number will do
    double typical;   // for trials. A length counts in thirds of the longest sequence, or in 1024s.
    const char *help; // of its flag for trials; NULL: there is none
} fg_argument;

// A NULL name ends each. The features are in the order of kernels' names.
extern const fg_feature FG_FEATURES[];
extern const fg_argument FG_ARGUMENTS[];

// Or NULL.
const fg_feature *fg_feature_of(uint32_t bit);
const fg_argument *fg_argument_named(const char *name);

// Fails unless the features are known, and can be combined.
fg_status fg_features_check_known(uint32_t features);
fg_status fg_features_check_combined(uint32_t features, bool cached);

// Fails if an argument is set without its feature, or is out of range with it.
fg_status fg_arguments_check(uint32_t features, const fg_args *args);

static inline bool fg_argument_is_number(const fg_argument *a) {
    return a->kind <= FG_ARGUMENT_BOUND;
}

static inline double fg_argument_number(const fg_argument *a, const fg_args *args) {
    const void *field = (const char *)args + a->offset;
    return a->kind == FG_ARGUMENT_REAL ? *(const double *)field : (double)*(const int64_t *)field;
}

static inline const void *fg_argument_pointer(const fg_argument *a, const fg_args *args) {
    const void *pointer;
    memcpy(&pointer, (const char *)args + a->offset, sizeof pointer);
    return pointer;
}

// Whether it has a value that only its feature would give a meaning.
static inline bool fg_argument_is_set(const fg_argument *a, const fg_args *args) {
    if (a->kind == FG_ARGUMENT_REAL) return fg_argument_number(a, args) != 0;
    if (!fg_argument_is_number(a)) return fg_argument_pointer(a, args);
    const int64_t length = *(const int64_t *)((const char *)args + a->offset);
    return a->kind == FG_ARGUMENT_BOUND ? length > 0 : length != 0;
}

// Sets it to the number or to the tensor, whichever it takes.
void fg_argument_put(const fg_argument *a, fg_args *args, double number, const fg_tensor *tensor);

#endif
