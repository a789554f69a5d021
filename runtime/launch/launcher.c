#include "runtime/launch/launcher.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

// The caller's workspace needs the first, and a program sees it from a multiple of the second.
enum { GIVEN_ALIGNMENT = 16, WORKSPACE_ALIGNMENT = 256 };

fg_memo *fg_memo_create(const fg_program *program) {
    const size_t bytes = (size_t)program->code.value_count * sizeof(fg_number);
    const size_t maps = (size_t)program->map_count * sizeof(fg_encoded_map);
    const size_t unit = _Alignof(fg_memo);
    fg_memo *memo = aligned_alloc(unit, sizeof *memo + maps + (bytes + unit - 1) / unit * unit);
    if (!memo) return NULL;
    atomic_init(&memo->busy, false);
    fg_maps_forget(program, memo->maps);
    memo->values = memcpy(memo->maps + program->map_count, program->code.initial, bytes);
    return memo;
}

// Values that are up to date with the shape, until put_back: the memo's, or else `own`.
static fg_number *evaluate_shape(const fg_launcher *launcher, fg_variables *v,
                                 uint64_t workspace_bytes, fg_number own[FG_MOST_VALUES]) {
    const fg_code *code = &launcher->program->code;
    v->group = v->call.group;
    v->has_tile_map = v->call.args.tile_map != NULL,
    v->has_schedule = v->call.args.schedule != NULL;
    v->processors = launcher->device->processors, v->l2_bytes = launcher->device->l2_bytes;
    v->workspace_bytes =
        (workspace_bytes < FG_AMPLE_BYTES ? (int64_t)workspace_bytes : FG_AMPLE_BYTES) -
        WORKSPACE_ALIGNMENT;
    fg_number *values = launcher->memo->values;
    if (atomic_exchange_explicit(&launcher->memo->busy, true, memory_order_acquire))
        values = memcpy(own, code->initial, (size_t)code->value_count * sizeof *own);
    fg_code_run(code, FG_BY_SHAPE, v, values);
    return values;
}

static void put_back(const fg_launcher *launcher, const fg_number *values) {
    if (values == launcher->memo->values)
        atomic_store_explicit(&launcher->memo->busy, false, memory_order_release);
}

static bool is_size(fg_number x) { return (uint64_t)x.whole < FG_AMPLE_BYTES; }

// With room to align.
static fg_status least_workspace(const fg_program *program, const fg_number *values,
                                 uint64_t *bytes) {
    const fg_number least = values[program->workspace_bytes];
    *bytes = least.whole ? (uint64_t)least.whole + WORKSPACE_ALIGNMENT : 0;
    return is_size(least) ? FG_OK : fg_too_large();
}

// Likewise. A program that needs no schedule at this shape does not see the caller's.
static fg_number *evaluate_call(const fg_launcher *launcher, fg_variables *v,
                                uint64_t workspace_bytes, fg_number own[FG_MOST_VALUES]) {
    fg_number *values = evaluate_shape(launcher, v, workspace_bytes, own);
    if (!v->has_schedule || values[launcher->program->schedule_bytes].whole) return values;
    put_back(launcher, values);
    v->call.args.schedule = NULL;
    return evaluate_shape(launcher, v, workspace_bytes, own);
}

fg_status fg_size_workspace(const fg_launcher *launcher, fg_variables *variables, uint64_t *bytes) {
    fg_number own[FG_MOST_VALUES];
    uint64_t least;
    variables->building = variables->scheduling = false;
    const fg_number *values = evaluate_call(launcher, variables, FG_AMPLE_BYTES, own);
    const fg_status status = least_workspace(launcher->program, values, &least);
    const fg_number spare = values[launcher->program->spare_bytes];
    put_back(launcher, values);
    if (status != FG_OK || !is_size(spare)) return fg_too_large();
    *bytes = least ? least + (uint64_t)spare.whole : 0;
    return FG_OK;
}

static fg_status evaluate_size(const fg_launcher *launcher, fg_variables *variables,
                               fg_register which, uint64_t *bytes) {
    fg_number own[FG_MOST_VALUES];
    variables->building = variables->scheduling = false;
    const fg_number *values = evaluate_shape(launcher, variables, FG_AMPLE_BYTES, own);
    const fg_number size = values[which];
    put_back(launcher, values);
    if (!is_size(size)) return fg_too_large();
    *bytes = (uint64_t)size.whole;
    return FG_OK;
}

fg_status fg_size_tile_map(const fg_launcher *launcher, fg_variables *variables, uint64_t *bytes) {
    return evaluate_size(launcher, variables, launcher->program->tile_map_bytes, bytes);
}

fg_status fg_size_schedule(const fg_launcher *launcher, fg_variables *variables, uint64_t *bytes) {
    return evaluate_size(launcher, variables, launcher->program->schedule_bytes, bytes);
}

static fg_status check_aligned(const char *field, const void *address) {
    if ((uintptr_t)address % GIVEN_ALIGNMENT == 0) return FG_OK;
    return FG_FAIL(FG_ERROR_INVALID, "%s is %p; it must be aligned to %d bytes", field, address,
                   GIVEN_ALIGNMENT);
}

static fg_status bind_workspace(const fg_program *program, const fg_number *values,
                                fg_variables *v) {
    const fg_args *a = &v->call.args;
    const uintptr_t address = (uintptr_t)a->workspace;
    uint64_t least;
    v->workspace = 0;
    if (v->building || v->scheduling) return FG_OK;
    FG_TRY(least_workspace(program, values, &least));
    const int64_t optional = values[program->workspace_optional].whole;
    if (!least || (!address && optional && optional != FG_NO_VALUE)) return FG_OK;
    if (!address || a->workspace_bytes < least) {
        return FG_FAIL(FG_ERROR_INVALID,
                       "%s, and this call needs %" PRIu64 " bytes; ask fg_workspace_size",
                       address ? "workspace_bytes is too small" : "workspace is NULL", least);
    }
    FG_TRY(check_aligned("workspace", a->workspace));
    v->workspace = (int64_t)((address + WORKSPACE_ALIGNMENT - 1) & -(uintptr_t)WORKSPACE_ALIGNMENT);
    return FG_OK;
}

typedef struct run {
    _Alignas(FG_MAP_BYTES) unsigned char argument[FG_LARGEST_ARGUMENT];
    fg_encoded_map own_maps[FG_MOST_MAPS], *maps; // those, or the memo's
    uint32_t encoded;                             // a bit for each
    const fg_launcher *launcher;
    fg_variables *variables;
    fg_number *values;
    CUstream stream;
} run;

static fg_status check_writes(run *r, int first, int end) {
    const fg_write *writes = r->launcher->program->writes;
    for (const fg_write *w = writes + first; w < writes + end; w++) {
        if (w->kind == FG_WRITE_VALUE) {
            const int64_t x = r->values[w->source].whole;
            if (w->bytes == 4 ? x < INT32_MIN || x > UINT32_MAX : x == FG_NO_VALUE)
                return fg_too_large();
        } else if (w->kind == FG_WRITE_MAP && !(r->encoded >> w->source & 1)) {
            r->encoded |= 1U << w->source;
            FG_TRY(fg_map_encode(r->launcher->driver, r->launcher->program, r->values, r->maps,
                                 w->source));
        }
    }
    return FG_OK;
}

static void make_writes(run *r, int first, int end) {
    const fg_write *writes = r->launcher->program->writes;
    for (const fg_write *w = writes + first; w < writes + end; w++) {
        unsigned char *to = r->argument + w->at;
        if (w->kind == FG_WRITE_COPY) {
            memcpy(to, (const char *)r->variables + w->source, w->bytes);
        } else if (w->kind == FG_WRITE_MAP) {
            memcpy(to, &r->maps[w->source].map, FG_MAP_BYTES);
        } else if (w->bytes == 4) {
            memcpy(to, &(uint32_t){(uint32_t)r->values[w->source].whole}, 4);
        } else {
            memcpy(to, &r->values[w->source], 8);
        }
    }
}

static fg_status check_launch(run *r, const fg_launch *launch) {
    const int64_t blocks = r->values[launch->blocks].whole;
    if (r->values[launch->when].whole == FG_NO_VALUE || blocks < 0) return fg_too_large();
    if (blocks > INT32_MAX) {
        return FG_FAIL(FG_ERROR_UNSUPPORTED,
                       "batch, heads and the lengths make more than 2^31 - 1 tiles");
    }
    if (launch->cluster > 1 && blocks % launch->cluster) {
        return FG_FAIL(FG_ERROR_UNSUPPORTED, "%s has %" PRId64 " blocks, in clusters of %u",
                       launch->name, blocks, launch->cluster);
    }
    return check_writes(r, launch->first_write, launch->end_write);
}

static fg_status enqueue(run *r, const fg_launch *launch) {
    const fg_launcher *launcher = r->launcher;
    CUlaunchAttribute attributes[2];
    CUlaunchConfig config = {.gridDimX = (unsigned)r->values[launch->blocks].whole,
                             .gridDimY = 1,
                             .gridDimZ = 1,
                             .blockDimX = launch->threads,
                             .blockDimY = 1,
                             .blockDimZ = 1,
                             .sharedMemBytes = launch->shared_bytes,
                             .hStream = r->stream,
                             .attrs = attributes};
    if (launch->programmatic) {
        attributes[config.numAttrs++] =
            (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                .value.programmaticStreamSerializationAllowed = 1};
    }
    if (launch->cluster > 1) {
        attributes[config.numAttrs++] =
            (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                .value.clusterDim = {launch->cluster, 1, 1}};
    }
    make_writes(r, launch->first_write, launch->end_write);
    void *arguments[] = {r->argument};
    return FG_CU(launcher->driver, cuLaunchKernelEx, &config,
                 (CUfunction)launcher->functions[launch - launcher->program->launches], arguments,
                 NULL);
}

// Visits the launches in the order in which they go out.
static inline __attribute__((always_inline)) fg_status
for_each_launch(run *r, fg_status (*visit)(run *, const fg_launch *)) {
    const fg_program *program = r->launcher->program;
    const fg_launch *const end = program->launches + program->launch_count;
    const bool iterated =
        program->code.stages[FG_BY_ITERATION].first < program->code.stages[FG_BY_ITERATION].end;
    for (const fg_launch *first = program->launches, *after = first; first < end; first = after) {
        while (after < end && after->repeat == first->repeat) after++;
        const int64_t count = r->values[first->repeat].whole;
        if (count < 0 || count > FG_MOST_ITERATIONS) return fg_too_large();
        for (int64_t i = 0; i < count; i++) {
            if (iterated && r->variables->iteration != i) {
                r->variables->iteration = i;
                fg_code_run(&program->code, FG_BY_ITERATION, r->variables, r->values);
            }
            for (const fg_launch *l = first; l < after; l++) {
                if (r->values[l->when].whole && r->values[l->blocks].whole) FG_TRY(visit(r, l));
            }
        }
    }
    return FG_OK;
}

static fg_status check_and_launch(run *r) {
    const fg_program *program = r->launcher->program;
    r->encoded = 0, r->variables->iteration = -1;
    fg_code_run(&program->code, FG_BY_CALL, r->variables, r->values);
    FG_TRY(check_writes(r, 0, program->common_writes));
    FG_TRY(for_each_launch(r, check_launch));
    memset(r->argument, 0, program->argument_bytes);
    make_writes(r, 0, program->common_writes);
    return for_each_launch(r, enqueue);
}

fg_status fg_launch_all(const fg_launcher *launcher, fg_variables *variables, CUstream stream) {
    fg_number own[FG_MOST_VALUES];
    run r; // too large to clear
    r.launcher = launcher, r.variables = variables, r.stream = stream;
    r.values = evaluate_call(launcher, variables, variables->call.args.workspace_bytes, own);
    r.maps = r.values == own ? r.own_maps : launcher->memo->maps;
    if (r.values == own) fg_maps_forget(launcher->program, r.maps);
    fg_status status = bind_workspace(launcher->program, r.values, variables);
    if (status == FG_OK) status = check_aligned("schedule", variables->call.args.schedule);
    if (status == FG_OK) status = check_and_launch(&r);
    put_back(launcher, r.values);
    return status;
}
