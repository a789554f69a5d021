// How a call's work is cut up: into tiles, and in backward into shares and rounds.
#ifndef FG_DIVISION_H
#define FG_DIVISION_H

#include "runtime/engine/plan.h"
#include "runtime/problem/call.h"

// Some processors take several times as long to divide in 64 bits.
static inline uint64_t fg_divide_up(uint64_t x, uint64_t y) {
    const uint64_t most = x + y - 1;
    return (most | y) >> 32 ? most / y : (uint32_t)most / (uint32_t)y;
}

static inline uint64_t fg_least(uint64_t x, uint64_t y) { return x < y ? x : y; }

// Tiles of `rows` rows in one head of all sequences; for packed ones, an upper bound.
uint64_t fg_count_tiles(const fg_plan *plan, const fg_call *call, const fg_side *side, int rows);

// Query tiles of one head in backward's workspace.
uint64_t fg_count_slots(const fg_plan *plan, const fg_call *call);

// The most keys, over all heads, whose dK and dV are shared out at this shape or a smaller one.
uint64_t fg_most_shared_keys(const fg_plan *plan, const fg_call *call);

// Among how many blocks backward shares out the query heads of a group.
int fg_choose_shares(const fg_plan *plan, const fg_call *call);

// The first of the rounds in which backward saves dS in up to `room` bytes, less its address. It
// has no heads if computing dS again is faster, or is all that fits. call->gqa_splits must be set.
fg_head_round fg_choose_round(const fg_plan *plan, const fg_call *call, uint64_t room);

uint64_t fg_round_bytes(const fg_call *call, const fg_head_round *round);

// Moves on to the next round, if there is one.
bool fg_round_next(const fg_call *call, fg_head_round *round);

#endif
