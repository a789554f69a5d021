// Deterministic mode adds up dQ in the order of the key tiles. Each slot has a semaphore that
// counts the tiles that have added to it, and the first stores its part. Two producer threads do
// this, for alternate steps, since a step is too short for one to wait, add and signal.
//
// A block waits only for lower tickets, and all tickets come from the counter. So whoever it waits
// for is running, even if the GPU has no room for the whole grid.
//% include "ptx/semaphore.cuh"
struct OrderedDq : DqHalves {
    // Stage GROUPS * writer + group passes a warpgroup's boxes of Out to a writer.
    static constexpr u32 WRITERS = 2;
    using Pipe = Pipeline<DQ_BARRIERS, WRITERS * GROUPS>;

    DEVICE static void write(const fg_params &params, u32 writer) {
        Queue queue;
        Pipe pipe;
        for (Work work; (work = queue.take()).steps;) {
            const u32 turn = (u32)work.row / ROWS;
            ROLLED for (Cursor at(params, work); at.more(); at.next(), pipe.next(GROUPS)) {
                if (pipe.stage() != GROUPS * writer) continue;
                const i64 slot = slot_of(params, {work.batch, at.head, work.queries}, at.tile);
                semaphore_wait(dq_semaphore(params, slot), turn);
                ROLLED for (int group = 0; group < GROUPS; group++)
                    write_half(params, {pipe.count + group}, slot, group, turn == 0);
                bulk_wait();
                semaphore_signal(dq_semaphore(params, slot));
            }
        }
    }

    DEVICE static void write_half(const fg_params &params, Pipe pipe, i64 slot, int group,
                                  bool first) {
        pipe.wait_full();
        UNROLL for (int row = 0; row < 64; row += 16) {
            const Consumer warp = {group, row};
            const u64 to = sums(params, slot, warp);
            if (first) bulk_store(to, Out::own_boxes(warp).address, bytes(warp));
            if (!first) bulk_add(to, Out::own_boxes(warp).address, bytes(warp));
        }
        bulk_wait_read();
        pipe.release(true);
    }
};
