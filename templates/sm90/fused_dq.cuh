// dQ inside the dK and dV kernel. The warpgroups pool their dS in shared memory, and each
// multiplies it by K for half of the tile's dQ. They do so one step late, so that they need not
// keep in step.

// A half is 64 of 128 queries, or 64 columns of 64 queries.
struct DqHalves : KeyLoop {
    static constexpr bool BY_ROWS = BM == 128;
    static constexpr int WIDTH = BY_ROWS ? D_QK : 64;

    DEVICE static int column(Consumer warp) { return BY_ROWS ? 0 : 64 * warp.group; }

    // Where a warp's strip of its half is added up, and its size.
    DEVICE static u64 sums(const fg_params &params, i64 slot, Consumer warp) {
        const int strip = warp.warp_row / 16 + (BY_ROWS ? 4 * warp.group : 0);
        return params.dq_sums + (slot * STRIPS + strip) * STRIP_SUM_BYTES +
               column(warp) / 8 * CHUNK_BYTES;
    }
    DEVICE static u32 bytes(Consumer warp) {
        return min(WIDTH, D_QK - column(warp)) / 8 * CHUNK_BYTES;
    }
};

//% if ordered then include "sm90/ordered_dq.cuh" end

struct FusedDq : DqHalves {
    static constexpr bool LATE = $(tiling.late_fence); // send while the next step's S runs
    using DsPipe = Pipeline<DS_BARRIERS, 2>;
    using DsTile = Tile<ROWS, BM>;

    Consumer self;
    DsPipe filling, reading;
    i64 slot = 0;       // of the dS that is read next
    u64 staged_for = 0; // where the staged strip is to be added, if there is one
    //% if ordered then
    OrderedDq::Pipe staged = {(u32)self.group};
    //% end

    DEVICE static void init() {
        DsPipe::init(4 * GROUPS, GROUPS);
        //% if ordered then
        OrderedDq::Pipe::init(4, 1);
        //% end
    }

    DEVICE static DsTile ds_tile(DsPipe pipe) {
        return DsTile{shared_base() + DS_TILES}[pipe.stage()];
    }

    // Where a variant needs the registers, the slot of a buffer's dS waits beside its barriers.
    // That would cost plain attention 2%.
    static constexpr bool NOTED = !$(ordered) && !STREAMS && (MASKED || SCORED || DROPOUT);
    DEVICE static u32 slot_note(DsPipe pipe) {
        return pipe.full() + (DsPipe::PITCH == 32 ? 16 : 32);
    }

    DEVICE void write_ds(const fg_params &params, const u32 (&ds)[BM / 4], Queue queue, int head,
                         int tile) const {
        filling.wait_empty();
        if (NOTED && self.leader) {
            const Work work = queue.read();
            const u64 own = slot_of(params, {work.batch, head, work.queries}, tile);
            store_shared4(slot_note(filling), {{(u32)own, (u32)(own >> 32)}});
        }
        UNROLL for (int k = 0; k < BM / 16; k++) {
            store_matrices(ds_tile(filling).matrix_row(64 * self.group + self.warp_row, k),
                           {{ds[4 * k], ds[4 * k + 1], ds[4 * k + 2], ds[4 * k + 3]}});
        }
    }

    DEVICE void issue(float (&dq)[WIDTH / 2], KTile k) {
        reading.wait_full();
        if (NOTED) {
            const Words4 note = load_shared4(slot_note(reading));
            slot = (u64)note.word[1] << 32 | note.word[0];
        }
        wgmma_fence();
        wgmma(Depth<ROWS>(), dq, ds_tile(reading).down(BY_ROWS ? self.group : 0),
              k.down(BY_ROWS ? 0 : self.group));
        wgmma_commit();
    }

    // Once the product is complete, puts the warp's strip of it where TMA can read it.
    DEVICE void stage(const fg_params &params, float (&dq)[WIDTH / 2]) {
        staged_for = $(ordered and "1" or "sums(params, slot, self)");
        pin(dq);
        reading.release(self.leader);
        Out::drain();
        wait_until_sent();
        UNROLL for (int c = 0; c < WIDTH / 8; c++) {
            store_shared4(Out::own_boxes(self).address + chunk_offset(c), chunk_of(dq, c));
        }
    }

    // One fence serves both what write_ds and what stage wrote.
    DEVICE void send(bool ds) {
        fence_async();
        sync_warp();
        if (lane_id() == 0 && ds) mbarrier_arrive(filling.full());
        //% if ordered then
        if (lane_id() == 0 && staged_for) mbarrier_arrive(staged.full());
        if (staged_for) staged.next(GROUPS);
        //% else
        if (lane_id() == 0 && staged_for)
            bulk_add(staged_for, Out::own_boxes(self).address, bytes(self));
        //% end
        if (ds) filling.next();
        staged_for = 0;
    }

    // Out::drain knows only of the copies that this warp has issued itself.
    DEVICE void wait_until_sent() const {
        //% if ordered then
        OrderedDq::Pipe{staged.count + GROUPS}.wait_empty(); // the other writer's stage
        //% end
    }
};
