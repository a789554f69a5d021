#include "runtime/launch/division.h"

// Times are counted in steps of the key sweep, each of one query tile and one head.
static const double SETTING_UP = 2, THROUGH_MEMORY = 3, LAUNCHING = 3;

// Reading a saved score back takes as long as a product over this many columns.
static const double READING_BACK = 300;

enum { SHARED_WAVES = 5, MOST_ROUNDS = 64, ROUND_COUNTS_TRIED = 3 };

static double larger(double x, double y) { return x > y ? x : y; }

uint64_t fg_count_tiles(const fg_plan *plan, const fg_call *call, const fg_side *side, int rows) {
    const uint64_t batch = (uint64_t)call->args.batch, length = (uint64_t)side->rows;
    return plan->request.packed ? length / (uint64_t)rows + batch
                                : batch * fg_divide_up(length, (uint64_t)rows);
}

uint64_t fg_count_slots(const fg_plan *plan, const fg_call *call) {
    const int rows = plan->module->kernel.slot_rows;
    return rows ? fg_count_tiles(plan, call, &call->queries, rows) : 0;
}

// Of tiles that each take `fixed` and up to `most` more; causal ones half of that on average.
static double sweep_time(const fg_plan *plan, uint64_t tiles, double most, double fixed) {
    const uint64_t processors = (uint64_t)plan->device.processors;
    if (!plan->request.causal) return (most + fixed) * (double)fg_divide_up(tiles, processors);
    return larger(most + fixed, (most / 2 + fixed) * ((double)tiles / (double)processors + 0.25));
}

// The key tiles of a call, if its kernel can share heads out.
static uint64_t tiles_to_share(const fg_plan *plan, const fg_call *call, int *rows) {
    const fg_kernel *kernel = &plan->module->kernel;
    const fg_launch *keys = fg_launch_on(kernel, FG_GRID_KEYS);
    if (!keys || !kernel->slot_rows || !fg_launch_as(kernel, FG_ROLE_GATHER)) return 0;
    *rows = keys->tile_rows;
    return fg_count_tiles(plan, call, &call->keys, *rows) * (uint64_t)call->keys.heads;
}

static uint64_t most_shared_tiles(const fg_plan *plan) {
    return SHARED_WAVES * (uint64_t)plan->device.processors;
}

uint64_t fg_most_shared_keys(const fg_plan *plan, const fg_call *call) {
    int rows = 0;
    const uint64_t tiles = tiles_to_share(plan, call, &rows) * (uint64_t)call->group;
    return fg_least(tiles, most_shared_tiles(plan)) * (uint64_t)rows;
}

// Few key tiles leave processors idle, and more of them cost a trip through memory each.
int fg_choose_shares(const fg_plan *plan, const fg_call *call) {
    int rows;
    const uint64_t tiles = tiles_to_share(plan, call, &rows), group = (uint64_t)call->group;
    if (!tiles || !call->args.batch || 2 * tiles > most_shared_tiles(plan)) return 1;
    const uint64_t steps = fg_divide_up(fg_count_slots(plan, call), (uint64_t)call->args.batch);
    uint64_t best = 1;
    double best_time = sweep_time(plan, tiles, (double)group * (double)steps, SETTING_UP);
    for (uint64_t each = group; each > 1;) { // only the fewest shares for each size of share
        const uint64_t shares = fg_divide_up(group, each - 1);
        if (shares * tiles > most_shared_tiles(plan)) break;
        each = fg_divide_up(group, shares);
        const double time =
            THROUGH_MEMORY + sweep_time(plan, shares * tiles, (double)each * (double)steps,
                                        SETTING_UP + THROUGH_MEMORY);
        if (time < 0.97 * best_time) best = shares, best_time = time;
    }
    return (int)best;
}

static uint64_t all_key_heads(const fg_call *call) {
    return (uint64_t)call->args.batch * (uint64_t)call->keys.heads;
}

// Of the key sweep over so many key heads, and then a query sweep whose products for one score
// run over `columns` columns in all.
static double round_time(const fg_plan *plan, const fg_call *call, uint64_t heads,
                         const fg_launch *queries, double columns) {
    const fg_kernel *kernel = &plan->module->kernel;
    const uint64_t len_q = (uint64_t)call->queries.rows, len_k = (uint64_t)call->keys.rows,
                   group = (uint64_t)call->group, shares = (uint64_t)call->gqa_splits,
                   keys = (uint64_t)fg_launch_on(kernel, FG_GRID_KEYS)->tile_rows;
    const uint64_t steps = fg_divide_up(group, shares) * fg_divide_up(len_q, FG_SAVED_BLOCK);
    const double step =
        2.0 * (plan->request.d_qk + plan->request.d_v) * FG_SAVED_BLOCK * (double)keys;
    return sweep_time(plan, heads * shares * fg_divide_up(len_k, keys), (double)steps, SETTING_UP) +
           sweep_time(plan, heads * group * fg_divide_up(len_q, (uint64_t)queries->tile_rows),
                      columns * queries->tile_rows * (double)len_k / step, 1) +
           LAUNCHING;
}

// A rectangle, or the causal triangle if that is smaller. Key tiles are saved whole.
static uint64_t lay_out_blocks(const fg_plan *plan, const fg_call *call, fg_head_round *round) {
    const uint64_t keys = (uint64_t)fg_launch_on(&plan->module->kernel, FG_GRID_KEYS)->tile_rows;
    const int64_t shift =
        plan->request.top_left ? 0 : (int64_t)call->keys.rows - call->queries.rows;
    const uint64_t lines = fg_divide_up((uint64_t)call->queries.rows, FG_SAVED_BLOCK),
                   whole = fg_divide_up((uint64_t)call->keys.rows, keys) * keys / FG_SAVED_BLOCK,
                   first = fg_divide_up((uint64_t)(shift > 0 ? shift : 0) + keys, FG_SAVED_BLOCK);
    const uint64_t triangle = lines * first + lines * (lines - 1) / 2;
    round->growth = plan->request.causal && triangle < lines * whole;
    round->first_line = (unsigned)(round->growth ? first : whole);
    return round->growth ? triangle : lines * whole;
}

// dS takes no more memory than the call's own tensors, so that the total stays linear in the
// length.
static uint64_t tensor_bytes(const fg_plan *plan, const fg_call *call) {
    const uint64_t rows =
        (uint64_t)call->queries.rows * (uint64_t)call->group + (uint64_t)call->keys.rows;
    return 4 * (uint64_t)(plan->request.d_qk + plan->request.d_v) * rows * all_key_heads(call);
}

fg_head_round fg_choose_round(const fg_plan *plan, const fg_call *call, uint64_t room) {
    const fg_kernel *kernel = &plan->module->kernel;
    const fg_launch *saved = fg_launch_as(kernel, FG_ROLE_SAVED);
    const uint64_t all = all_key_heads(call), group = (uint64_t)call->group;
    fg_head_round round = {0};
    if (!saved || !all || all * group > INT32_MAX) return round;
    const uint64_t head_blocks = lay_out_blocks(plan, call, &round),
                   blocks = fg_least(
                       fg_least(room, tensor_bytes(plan, call)) / FG_SAVED_BLOCK_BYTES, INT32_MAX);
    const uint64_t fit = head_blocks ? blocks / head_blocks / group : 0;
    if (!fit) return round;
    round.head_blocks = (unsigned)head_blocks;

    const double d_qk = plan->request.d_qk;
    double best_time = round_time(plan, call, all, fg_launch_as(kernel, FG_ROLE_UNSAVED),
                                  2 * d_qk + plan->request.d_v);
    const uint64_t fewest = fg_divide_up(all, fit);
    for (uint64_t count = fewest; count < fewest + ROUND_COUNTS_TRIED && count <= MOST_ROUNDS;
         count++) {
        const uint64_t heads = fg_divide_up(all, count);
        const double time = (double)fg_divide_up(all, heads) *
                            round_time(plan, call, heads, saved, larger(d_qk, READING_BACK));
        if (time < best_time) round.heads = (int)heads, best_time = time;
    }
    return round;
}

uint64_t fg_round_bytes(const fg_call *call, const fg_head_round *round) {
    return (uint64_t)round->heads * (uint64_t)call->group * round->head_blocks *
           FG_SAVED_BLOCK_BYTES;
}

bool fg_round_next(const fg_call *call, fg_head_round *round) {
    round->first_head += round->heads;
    round->heads =
        (int)fg_least((uint64_t)round->heads, all_key_heads(call) - (uint64_t)round->first_head);
    return round->heads > 0;
}
