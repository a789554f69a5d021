// The fields of a problem. Validation, kernels' names, the command's flags, manifests, records and
// the templates' `spec` all follow this table. arguments.h has the features.
#ifndef FG_SCHEMA_H
#define FG_SCHEMA_H

#include <stdbool.h>

#include "runtime/os/status.h"
#include "runtime/problem/phrase.h"

enum { FG_PASSES = 5 };
extern const char *const FG_PASS_NAMES[FG_PASSES];

typedef enum fg_field_kind {
    FG_FIELD_SWITCH,
    FG_FIELD_SIZE,
    FG_FIELD_PASS, // these three are numbers that users write as words
    FG_FIELD_DTYPE,
    FG_FIELD_FEATURES,
    FG_FIELD_TEXT, // from here on, they are strings. This one is plain ASCII.
    FG_FIELD_FAMILY,
    FG_FIELD_VARIANT,
    FG_FIELD_LABEL // any text
} fg_field_kind;

typedef struct fg_field {
    const char *key; // in manifests; and with - for _, the flag
    fg_field_kind kind;
    bool single;        // its value may have commas, so the flag takes no list
    const char *member; // of fg_problem
    size_t offset, bytes;
    const char *help;    // of the flag; NULL: there is none
    const char *shown;   // what stands for its value there, unless that is one of some words
    const char *initial; // where the user gives none; NULL: zero

    // A field that is compiled in has these. It is dropped for the other passes, so that one
    // problem serves several.
    const char *tag;      // in a kernel's name, before any value; NULL: it has no place of its own
    const char *spec_key; // in the templates' `spec`; NULL: its key
    unsigned passes;      // whose kernels it can change, a bit for each

    unsigned uses;         // of a dtype
    int32_t on;            // what a switch sets. Of two on one member, the larger wins.
    int32_t last;          // the member's largest value; 0: it is checked elsewhere
    const char *constants; // its values, for a message
} fg_field;

// In the order of kernels' names. Lists expand in it too, the last fastest. A NULL key ends it.
extern const fg_field FG_FIELDS[];

// Or NULL.
const fg_field *fg_field_named(const char *key);

// A problem with every field's initial value.
fg_problem fg_problem_initial(void);

static inline bool fg_field_is_text(const fg_field *field) { return field->kind >= FG_FIELD_TEXT; }

const char **fg_field_text(const fg_field *field, fg_problem *problem);
int64_t fg_field_get(const fg_field *field, const fg_problem *problem);

// A switch is only ever turned on.
void fg_field_put(const fg_field *field, fg_problem *problem, int64_t value);

// The number that a user means by this text, or -1.
int64_t fg_field_parse(const fg_field *field, const char *text);

// The words that it takes, which may be none; and all that it allows, for a message.
fg_phrase fg_field_words(const fg_field *field, const char *separator);
fg_phrase fg_field_allowed(const fg_field *field);

#endif
