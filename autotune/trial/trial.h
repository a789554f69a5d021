// A problem with its own tensors, on the host and on a GPU, to be checked or timed.
#ifndef FG_TRIAL_H
#define FG_TRIAL_H

#include "autotune/trial/inputs.h"
#include "runtime/engine/plan.h"
#include "runtime/problem/call.h"

// How a tensor lies in device memory.
typedef enum fg_arrangement {
    FG_STANDARD,   // what NULL strides mean
    FG_HEAD_MAJOR, // [batch, head, row]
    FG_ROW_MAJOR,  // [row, batch, head]
    FG_SPACED,     // the middle third of [batch, row, 3, head], as in packed QKV
    FG_ARRANGEMENTS
} fg_arrangement;

typedef struct fg_case {
    fg_problem problem; // its shape is the trial's; if packed, the lengths count a tensor's rows
    const int32_t *offsets_q, *offsets_k; // packed: cu_seqlens, on the host
    const int32_t *used_k;                // a KV cache: seqused_k, on the host, or NULL
    int64_t page_size;                    // 0: that cache is contiguous
    int32_t rotary, rotary_dim;           // append
    bool has_scale;
    double scale;
    uint64_t seed;
    fg_arrangement arrangements[FG_TENSORS];
    fg_case_inputs inputs;
    bool with_d_lse;
    bool without_workspace; // in forward
    bool timing_only;       // the host keeps no values, and inputs repeat a block of random ones
} fg_case;

typedef struct fg_trial_tensor {
    int64_t batch, rows, heads, width;
    float *values; // [batch, row, head, width]; NULL if the case has no such tensor
    int64_t strides[3];
    size_t lead, elements; // of the device buffer: before the tensor's first, and in all
    CUdeviceptr buffer;
} fg_trial_tensor;

// A KV cache on the GPU. The trial's tensors hold what it means: for attention, FG_K and FG_V as if
// they were dense; for append, FG_K_CACHE and FG_V_CACHE with just the new rows.
typedef struct fg_trial_cache {
    fg_trial_tensor stores[2]; // of K and V, by page
    int copies;                // of them, so that timed calls do not find them in L2
    int32_t *table;
    float *scales[2], *angles; // e4m3's scales; rotary embedding's cosines, and then its sines
    CUdeviceptr others[5];     // the device's copies of those four, and of the lengths
} fg_trial_cache;

typedef struct fg_trial {
    fg_case setup;
    fg_plan *plans[2]; // the case's; or for backward, forward's and then its own
    const fg_driver *driver;
    bool pushed; // the plans' device is current on the creating thread while the trial lives
    CUstream stream;
    fg_trial_tensor tensors[FG_TENSORS];
    CUdeviceptr offsets[2], workspace;
    fg_trial_cache cache;
    struct fg_trial_inputs *inputs;
    fg_args args;
} fg_trial;

// Plans, allocates, and draws the inputs' values from N(0, 1). Rows in no sequence are NaN.
// Destroy the trial even if this fails.
fg_status fg_trial_create(fg_engine *engine, int32_t device, const fg_case *setup, fg_trial *trial);
void fg_trial_destroy(fg_trial *trial);

// Whether the trial's passes write this tensor.
bool fg_trial_writes(const fg_trial *trial, fg_tensor_id id);

// The rows of sequence i.
void fg_trial_span(const fg_trial *trial, bool keys, int64_t i, int64_t *start, int64_t *length);

// The request of the case's own pass.
const fg_request *fg_trial_request(const fg_trial *trial);

// Sets a tensor's strides and size from its extents.
void fg_trial_arrange(fg_trial_tensor *tensor, fg_arrangement arrangement, bool statistic);

size_t fg_trial_count(const fg_trial_tensor *tensor);

// Sends the inputs' values, rounding them in place. Outputs, gaps and workspace are poisoned.
fg_status fg_trial_upload(fg_trial *trial);

// Changes the tiling of the case's pass. The text must outlive the trial's next use.
fg_status fg_trial_retile(fg_engine *engine, int32_t device, const char *tiling, fg_trial *trial);

// Enqueues one pass on the trial's stream. The second takes the turn-th copy of a KV cache.
fg_status fg_trial_launch(const fg_trial *trial, int32_t pass);
fg_status fg_trial_launch_turn(const fg_trial *trial, int32_t pass, int turn);

// Waits, and fetches the outputs' values. Fails if anything between their rows was written.
fg_status fg_trial_download(fg_trial *trial);

// Upload, each pass, download; and the same again with the inputs where they are.
fg_status fg_trial_run(fg_trial *trial);
fg_status fg_trial_rerun(fg_trial *trial);

// The case for a problem's typical shape. `offsets` gets memory to free after the trial.
fg_status fg_case_from(const fg_problem *problem, const fg_trial_options *options, bool ragged,
                       fg_case *setup, int32_t **offsets);

#endif
