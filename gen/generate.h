// Runs the templates.
#ifndef FG_GENERATE_H
#define FG_GENERATE_H

#include "runtime/request.h"

typedef struct fg_generated {
    char *source;     // CUDA
    char *descriptor; // JSON, as fg_kernel_from_json reads it
} fg_generated;

fg_status fg_generate(const fg_request *request, fg_generated *generated);
void fg_generated_release(fg_generated *generated);

#endif
