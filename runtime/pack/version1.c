// Format 1 lists each launch with a kind of grid and a role, and left the rest to the library. This
// file keeps what flashgen 0.1.0 made of them. Stored kernels rely on all of it, so it is fixed.
#include "runtime/pack/version1.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_LAUNCHES = 8 };

typedef enum grid { QUERIES, KEYS, STRIPS, ALL, DECODE, PIECES, ROWS, ONE, GRIDS } grid;
typedef enum role { ALWAYS, MAP, SHORT, LONG, GATHER, SAVED, UNSAVED, RESET, ROLES } role;

typedef struct meaning {
    const char *name, *expression;
} meaning;

// How many blocks each kind of grid wants.
static const meaning GRID_MEANINGS[GRIDS] = {
    {"queries", "group * (round_heads ? cdiv(len_q, tile_rows) * these_heads"
                " : tiles(len_q, tile_rows) * heads_kv)"},
    {"keys", "splits * (round_heads ? cdiv(len_k, tile_rows) * these_heads"
             " : tiles(len_k, tile_rows) * heads_kv)"},
    {"strips", "cdiv(slots * heads * (slot_rows / 16), warps)"},
    {"all", "resident"},
    {"decode", "decode_blocks"},
    {"pieces", "cdiv(partials / 2 * partial_rows, warps)"},
    {"rows", "cdiv(tiles(len_q, 1) * heads, warps)"},
    {"one", "1"}};

// Which calls need a launch of each role. A reset's depends on the launches after it.
static const meaning ROLE_MEANINGS[ROLES] = {{"always", "1"},
                                             {"map", "!has_tile_map && any_long"},
                                             {"short", "packed || !any_long"},
                                             {"long", "any_long"},
                                             {"gather", "splits > 1"},
                                             {"saved", "round_heads"},
                                             {"unsaved", "!round_heads"},
                                             {"reset", "0"}};

// GQA splits and the rounds of saved dS are chosen by estimated time, in steps of the main loop.
static const char SCHEDULE[] =
    "let tiles(length, rows) = packed ? length / rows + batch : batch * cdiv(length, rows);\n"
    "let slots = slot_rows ? tiles(len_q, slot_rows) : 0;\n"
    "let any_long = len_q > short_queries;\n"
    "let loop_time(count, most, fixed) = causal\n"
    " ? max(most + fixed, (most / 2 + fixed) * (1.0 * count / processors + 0.25))\n"
    " : (most + fixed) * cdiv(count, processors);\n"

    "let key_tiles = can_split ? tiles(len_k, key_rows) * heads_kv : 0;\n"
    "let most_tiles = 5 * processors;\n"
    "let steps = 1.0 * cdiv(slots, batch);\n"
    "let splits = !can_split ? 1 : argmin(n, 1,\n"
    " key_tiles && batch ? min(group, most_tiles / key_tiles) : 1, 0.97,\n"
    " n > 1 ? 3 + loop_time(n * key_tiles, cdiv(group, n) * steps, 5)\n"
    " : loop_time(key_tiles, group * steps, 2));\n"

    "let resident_decode = processors * decode_per_processor;\n"
    "let team = !decode_rows ? 0\n"
    " : argmin(n, 1, 8, 1, heads_kv % n || resident_decode % n > resident_decode / 24 ? 0 : -n);\n"
    "let decode_blocks = decode_rows ? resident_decode - resident_decode % team : 0;\n"
    "let partial_rows = decode_rows ? min(decode_rows, len_q * group) : 0;\n"
    "let partials = !decode_rows ? 0 : invariant ? batch * heads_kv * 16 : 2 * resident_decode;\n"

    "let map_lines = (map_by_batch ? tiles(len_q, 64) : cdiv(len_q, 64))\n"
    " * (map_by_head ? heads : 1);\n"
    "let map_bytes = mapped ? map_lines * cdiv(len_k, 64) : 0;\n"

    "let align(x) = cdiv(x, 256) * 256;\n"
    "let key_sum_bytes = 4 * (d_qk + d_v);\n"
    "let dq_sums_at = 256 + align(slots * heads * slot_stats_bytes);\n"
    "let key_sums_at = dq_sums_at + align(slots * heads * slot_sum_bytes);\n"
    "let partials_at = key_sums_at\n"
    " + align(min(key_tiles * group, most_tiles) * key_rows * key_sum_bytes);\n"
    "let map_at = partials_at + align(partials * (32 + partial_rows * (4 * d_v + 16)));\n"
    "let end = map_at + (has_tile_map ? 0 : map_bytes);\n"
    "let optional = !slot_rows && end == 256;\n"

    "let all_heads = batch * heads_kv;\n"
    "let may_save = saved_rows && all_heads && batch * heads <= 2147483647;\n"
    "let lines = cdiv(len_q, 64);\n"
    "let whole_line = cdiv(len_k, key_rows) * key_rows / 64;\n"
    "let diagonal = cdiv((top_left ? 0 : max(len_k - len_q, 0)) + key_rows, 64);\n"
    "let triangle = lines * diagonal + lines * (lines - 1) / 2;\n"
    "let growth = may_save && causal && triangle < lines * whole_line;\n"
    "let head_blocks = growth ? triangle : lines * whole_line;\n"
    "let tensor_bytes = key_sum_bytes * (len_q * group + len_k) * all_heads;\n"
    "let room = min(min(max(workspace_bytes - end, 0), tensor_bytes) / 8192, 2147483647);\n"
    "let fit = may_save && head_blocks && room / head_blocks / group;\n"
    "let round_time(count, rows, columns) =\n"
    " loop_time(count * splits * cdiv(len_k, key_rows), 1.0 * cdiv(group, splits) * lines, 2)\n"
    " + loop_time(count * group * cdiv(len_q, rows),\n"
    " columns * rows * len_k / (128.0 * (d_qk + d_v) * key_rows), 1) + 3;\n"
    "let fewest = cdiv(all_heads, fit);\n"
    "let heads_of(n) = cdiv(all_heads, fewest + n - 1);\n"
    "let choice = saved_rows && argmin(n, 0, fit && min(3, 65 - fewest), 1,\n"
    " n ? cdiv(all_heads, heads_of(n)) * round_time(heads_of(n), saved_rows, max(d_qk, 300))\n"
    " : round_time(all_heads, unsaved_rows, 2 * d_qk + d_v));\n"
    "let round_heads = choice && heads_of(choice);\n"
    "let rounds = round_heads ? cdiv(all_heads, round_heads) : 1;\n";

// The one argument of every kernel.
static const char ARGUMENT[] =
    "argument bytes=2560;\n"
    "copy o at=768, bytes=32; copy lse at=800, bytes=32; copy d_o at=832, bytes=32;\n"
    "copy d_lse at=864, bytes=32; copy dq at=896, bytes=32; copy dk at=928, bytes=32;\n"
    "copy dv at=960, bytes=32; copy queries at=992, bytes=16; copy keys at=1008, bytes=16;\n"
    "copy scales at=1040, bytes=12;\n"
    "copy q at=1160, bytes=32; copy k at=1192, bytes=32; copy v at=1224, bytes=32;\n"
    "copy q_rotated at=1256, bytes=32; copy o_a at=1288, bytes=32; copy o_b at=1320, bytes=32;\n"
    "copy lse_a at=1352, bytes=32; copy lse_b at=1384, bytes=32;\n"
    "copy cache at=1416, bytes=168; copy rotary at=1584, bytes=40;\n"
    "copy sinks at=1664, bytes=8; copy d_sinks at=1672, bytes=8;\n"
    "copy dropout at=1680, bytes=24; copy inputs at=1704, bytes=736;\n"
    "let in_workspace(at) = workspace && workspace + at;\n"
    "let key_sums_row = workspace && key_sum_bytes * heads_kv * splits;\n"
    "set at=1024, bytes=4, value=batch; set at=1028, bytes=4, value=group;\n"
    "set at=1032, bytes=4, value=top_left;\n"
    "set at=1056, bytes=8, value=workspace; set at=1064, bytes=8, value=in_workspace(256);\n"
    "set at=1072, bytes=8, value=in_workspace(dq_sums_at);\n"
    "set at=1080, bytes=8, value=workspace && slots;\n"
    "set at=1088, bytes=4, value=building ? 1 : splits;\n"
    "set at=1096, bytes=8, value=in_workspace(key_sums_at);\n"
    "set at=1104, bytes=8, value=key_sums_row * len_k; set at=1112, bytes=8, value=key_sums_row;\n"
    "set at=1120, bytes=8, value=workspace && key_sum_bytes;\n"
    "set at=1128, bytes=8, value=in_workspace(align(end));\n"
    "set at=1144, bytes=4, value=fit && head_blocks;\n"
    "set at=1148, bytes=4, value=may_save && (growth ? diagonal : whole_line);\n"
    "set at=1152, bytes=4, value=growth;\n"
    "set at=1624, bytes=8, value=in_workspace(partials_at);\n"
    "set at=1632, bytes=4, value=decode_rows && workspace && partial_rows;\n"
    "set at=1636, bytes=4, value=decode_rows && workspace && decode_blocks;\n"
    "set at=1640, bytes=4, value=decode_rows && workspace && team;\n"
    "set at=1644, bytes=4, value=decode_rows && workspace && heads_kv / team;\n"
    "set at=1648, bytes=4, value=cdiv(len_k, 64);\n"
    "set at=1656, bytes=8, value=tile_map || in_workspace(map_at);\n";

enum { L2_ROWS_AT = 1036, COUNTER_INDEX_AT = 1052, ROUND_AT = 1136, BOX_ROWS_AT = 1576 };

typedef struct launch {
    const char *name;
    grid grid;
    role role;
    int threads, shared_bytes;
    int per_processor; // the most blocks for each; 0: no limit
    int tile_rows;
    int q_box, k_box; // rows in a box of the maps of Q and dO, and of K and V; 0: no maps
    int dynamic, early;
} launch;

typedef struct descriptor {
    const char *spec;
    int d_qk, d_v;
    int slot_rows, slot_stats_bytes, slot_sum_bytes, short_queries, map_by_batch, map_by_head;
    launch launches[MOST_LAUNCHES];
    const launch *end, *first_on[GRIDS], *first_as[ROLES]; // each NULL if there is none
} descriptor;

static bool within(int value, int least, int most) { return value >= least && value <= most; }

static int number_of(const char *name, const meaning *meanings, int count) {
    int i = 0;
    while (i < count && strcmp(name, meanings[i].name) != 0) i++;
    return i;
}

static bool read_launch(json_t *json, launch *l) {
    const char *grid_name, *role_name = "always";
    l->per_processor = -1;
    if (json_unpack(json, "{s:s s:s s?s s:i s?i s?i s?i s?i s?i s?b s?b}", "name", &l->name, "grid",
                    &grid_name, "role", &role_name, "threads", &l->threads, "shared_bytes",
                    &l->shared_bytes, "per_processor", &l->per_processor, "tile_rows",
                    &l->tile_rows, "q_box", &l->q_box, "k_box", &l->k_box, "dynamic", &l->dynamic,
                    "early", &l->early) != 0) {
        return false;
    }
    l->grid = (grid)number_of(grid_name, GRID_MEANINGS, GRIDS);
    l->role = (role)number_of(role_name, ROLE_MEANINGS, ROLES);
    if (l->per_processor < 0) l->per_processor = l->grid != STRIPS;
    const bool fills = l->grid == ALL || l->grid == DECODE;
    const bool tiled = l->grid <= KEYS || l->grid == DECODE;
    return l->grid < GRIDS && l->role < ROLES && !strpbrk(l->name, " \n;") &&
           within(l->threads, 32, 1024) && within(l->per_processor, fills, 64) &&
           within(l->tile_rows, tiled, 256) && within(l->q_box, 0, 256) &&
           within(l->k_box, l->q_box > 0, 256);
}

// A kernel that saves dS has a loop over whole blocks of keys, and both loops over queries.
static bool has_whole_rounds(const descriptor *d) {
    const launch *saved = d->first_as[SAVED], *unsaved = d->first_as[UNSAVED],
                 *keys = d->first_on[KEYS];
    return !saved || (keys && keys->tile_rows % 64 == 0 && keys->role == ALWAYS && keys < saved &&
                      saved->grid == QUERIES && unsaved && unsaved->grid == QUERIES);
}

// The spec reads "forward-bf16-d192v128-causal", or "d128" where the two are alike.
static bool read_head_dims(descriptor *d) {
    const char *dims = strstr(d->spec, "16-d");
    char *rest;
    if (!dims) return false;
    d->d_qk = (int)strtol(dims + strlen("16-d"), &rest, 10);
    d->d_v = *rest == 'v' ? (int)strtol(rest + 1, NULL, 10) : d->d_qk;
    return within(d->d_qk, 1, 256) && within(d->d_v, 1, 256);
}

static bool read_descriptor(json_t *json, descriptor *d) {
    json_t *launches;
    if (json_unpack(json, "{s:o s?{s:i s:i s:i} s?i s?b s?b}", "launches", &launches, "slots",
                    "rows", &d->slot_rows, "stats_bytes", &d->slot_stats_bytes, "sum_bytes",
                    &d->slot_sum_bytes, "short_queries", &d->short_queries, "map_by_batch",
                    &d->map_by_batch, "map_by_head", &d->map_by_head) != 0 ||
        json_array_size(launches) > MOST_LAUNCHES) {
        return false;
    }
    d->end = d->launches + json_array_size(launches);
    for (size_t i = json_array_size(launches); i-- > 0;) {
        launch *l = &d->launches[i];
        if (!read_launch(json_array_get(launches, i), l)) return false;
        d->first_on[l->grid] = d->first_as[l->role] = l;
    }
    return within(d->slot_rows, 0, 256) && within(d->slot_stats_bytes, 0, 1 << 20) &&
           within(d->slot_sum_bytes, 0, 1 << 20) && read_head_dims(d) && has_whole_rounds(d);
}

static bool has(const descriptor *d, const char *word) { return strstr(d->spec, word); }
static int tile_rows(const launch *l) { return l ? l->tile_rows : 0; }

static void write_constants(FILE *to, const descriptor *d) {
    const launch *decode = d->first_on[DECODE];
    const struct {
        const char *name;
        int value;
    } constants[] = {{"d_qk", d->d_qk},
                     {"d_v", d->d_v},
                     {"causal", has(d, "-causal")},
                     {"packed", has(d, "-packed")},
                     {"invariant", has(d, "-invariant")},
                     {"slot_rows", d->slot_rows},
                     {"slot_stats_bytes", d->slot_stats_bytes},
                     {"slot_sum_bytes", d->slot_sum_bytes},
                     {"short_queries", d->short_queries},
                     {"mapped", d->first_as[MAP] != NULL},
                     {"map_by_batch", d->map_by_batch},
                     {"map_by_head", d->map_by_head},
                     {"key_rows", tile_rows(d->first_on[KEYS])},
                     {"can_split", d->first_on[KEYS] && d->slot_rows && d->first_as[GATHER]},
                     {"saved_rows", tile_rows(d->first_as[SAVED])},
                     {"unsaved_rows", tile_rows(d->first_as[UNSAVED])},
                     {"decode_rows", tile_rows(decode)},
                     {"decode_per_processor", decode ? decode->per_processor : 0}};
    for (size_t i = 0; i < FG_COUNT(constants); i++)
        fprintf(to, "let %s = %d;\n", constants[i].name, constants[i].value);
}

// The map in one of the argument's six places, of `tensor` where `present` holds. A packed one
// slides its box along an axis of 2^30 rows, and its last stride takes those off again.
static void write_map(FILE *to, const descriptor *d, int place, const char *tensor,
                      const char *present, const char *box_rows) {
    // Its name tells a tensor's axes: q, dq, o, d_o, k, dk, k_cache, v, dv or v_cache.
    const bool cache = strstr(tensor, "_cache"), of_keys = strpbrk(tensor, "kv");
    const char *rows = of_keys ? "len_k" : "len_q", *heads = of_keys ? "heads_kv" : "heads";
    fprintf(to, "map at=%d, element_bytes=2, swizzle_bytes=128, address=%s && %s.address,\n",
            128 * place, present, tensor);
    fprintf(to, " box=[64, %s, 1, 1, 1], strides=[%s.row, %s.head, ", box_rows, tensor, tensor);
    if (has(d, "-packed") && !cache) {
        fprintf(to, "%s.row, (17179869184 - %s.row %% 17179869184) %% 17179869184],\n", tensor,
                tensor);
    } else {
        fprintf(to, "%s.batch, 0],\n", tensor);
    }
    fprintf(to, " extents=[%s, ", strpbrk(tensor, "vo") ? "d_v" : "d_qk");
    if (cache) {
        fputs("block_table ? page_size : len_k, heads_kv, block_table ? pages : batch, 1];\n", to);
    } else if (has(d, "-packed")) {
        fprintf(to, "1073741824, %s, %s + 1, 1073741825];\n", heads, rows);
    } else {
        fprintf(to, "%s, %s, batch, 1];\n", rows, heads);
    }
}

static void write_maps(FILE *to, const descriptor *d, const launch *l) {
    const bool cached = has(d, "-cache"), backward = has(d, "backward"), keys = l->grid != QUERIES;
    fprintf(to, "let q_box = %d; let k_box = %d;\n", l->q_box, l->k_box);
    write_map(to, d, 0, "q", "1", "q_box");
    write_map(to, d, 1, cached ? "k_cache" : "k", cached ? "page_box" : "1",
              cached ? "page_box" : "k_box");
    write_map(to, d, 2, cached ? "v_cache" : "v", cached ? "page_box" : "1",
              cached ? "page_box" : "k_box");
    if (backward) write_map(to, d, 3, "d_o", "1", "q_box");
    write_map(to, d, 4, keys ? "dk" : backward ? "dq" : "o", keys ? "splits == 1" : "1", "16");
    if (backward) write_map(to, d, 5, "dv", keys ? "splits == 1" : "0", "16");
}

// Defines `wanted`, the launch's blocks before any limit, and `resident`, those that fit the GPU.
static void write_grid(FILE *to, const launch *l, const char *these_heads) {
    fprintf(to, "let tile_rows = %d; let warps = %d; let resident = processors * %d;\n",
            l->tile_rows, l->threads / 32, l->per_processor);
    fprintf(to, "let these_heads = %s; let wanted = %s;\n", these_heads,
            GRID_MEANINGS[l->grid].expression);
}

static void write_launch(FILE *to, const descriptor *d, const launch *l) {
    const launch *saved = d->first_as[SAVED];
    const bool in_rounds = saved && l >= d->first_on[KEYS] && l <= saved;
    fprintf(to, "let first_head = %s;\n",
            in_rounds            ? "iteration * round_heads"
            : saved && l > saved ? "rounds * round_heads"
                                 : "0");
    write_grid(to, l, "round_heads && max(min(round_heads, all_heads - first_head), 0)");
    fprintf(to, "launch %s threads=%d, shared_bytes=%d, programmatic=%d, repeat=%s,\n", l->name,
            l->threads, l->shared_bytes, l->early, in_rounds ? "rounds" : "1");
    fprintf(to, " blocks=max(%s, 1), when=building ? %d : %s",
            l->per_processor  ? "min(wanted, resident)"
            : l->grid <= KEYS ? "wanted"
                              : "min(wanted, 2147483647)",
            l == d->first_as[MAP], ROLE_MEANINGS[l->role].expression);
    for (const launch *later = l + 1; l->role == RESET && later < d->end; later++) {
        if (later->dynamic)
            fprintf(to, " || workspace && (%s)", ROLE_MEANINGS[later->role].expression);
    }

    const int sums = l->grid == KEYS && d->slot_rows ? d->slot_sum_bytes / d->slot_rows : 0;
    fprintf(to, ";\nset at=%d, bytes=4, value=l2_bytes / 2 / %d;\n", L2_ROWS_AT,
            2 * (d->d_qk + d->d_v) + sums);
    fprintf(to, "set at=%d, bytes=4, value=%d && workspace ? %d : -1;\n", COUNTER_INDEX_AT,
            l->dynamic, (int)(l - d->launches));
    if (saved) {
        fprintf(to, "set at=%d, bytes=4, value=min(first_head, all_heads);\n", ROUND_AT);
        fprintf(to, "set at=%d, bytes=4, value=these_heads;\n", ROUND_AT + 4);
    }
    if (l->q_box) write_maps(to, d, l);
}

static void write_program(FILE *to, const descriptor *d) {
    write_constants(to, d);
    fputs(SCHEDULE, to);
    fputs(ARGUMENT, to);
    // Counters deal nothing unless there are more tiles than blocks.
    fputs("let counted = 0;\n", to);
    for (const launch *l = d->launches; l < d->end; l++) {
        if (l->dynamic && !d->slot_rows) {
            write_grid(to, l, "0");
            fputs("let counted = counted || wanted >= resident;\n", to);
        }
        if (!l->q_box || !has(d, "-cache")) continue;
        fprintf(to, "let common = block_table ? gcd(%d, page_size) : %d;\n", l->k_box, l->k_box);
        fputs("let page_box = common % 8 || common < 16 ? 0 : common;\n", to);
        fprintf(to, "set at=%d, bytes=4, value=!building && (%s) && page_box;\n", BOX_ROWS_AT,
                ROLE_MEANINGS[l->role].expression);
    }
    fputs("workspace bytes=counted || !optional ? end : 0, optional=optional,\n"
          " spare_bytes=round_heads && round_heads * group * head_blocks * 8192;\n"
          "tile_map bytes=map_bytes;\n",
          to);
    for (const launch *l = d->launches; l < d->end; l++) write_launch(to, d, l);
}

fg_status fg_translate_version1(json_t *entry, fg_kernel *kernel) {
    descriptor d = {.spec = kernel->spec};
    errno = 0;
    if (!read_descriptor(entry, &d)) {
        if (errno == ENOMEM) return FG_OUT_OF_MEMORY();
        return FG_FAIL(FG_ERROR_CORRUPT, "the descriptor of %s is out of range", kernel->spec);
    }
    char *text = NULL;
    size_t size;
    FILE *to = open_memstream(&text, &size);
    if (!to) return FG_OUT_OF_MEMORY();
    write_program(to, &d);
    const bool failed = ferror(to);
    const fg_status status = fclose(to) != 0 || failed || !text
                                 ? FG_OUT_OF_MEMORY()
                                 : fg_kernel_program(kernel, text, FG_ERROR_CORRUPT);
    free(text);
    return status;
}
