//% include "sm90/query_loop.cuh"

// dQ from the dS that the dK and dV kernel has saved. Both operands of the product stream past.
struct SavedGradients : QueryLoop<$(saved.threads) / 128 - 1, SavedBlock::SIDE, false> {
    $(saved.constants)
    static constexpr int SIDE = SavedBlock::SIDE;

    using Queue = WorkQueue<WORK_QUEUE>;
    using Pipe = Pipeline<BARRIERS, $(saved.stages)>;

    DEVICE static KTile k_tile(Pipe pipe) { return KTile{shared_base() + K_TILES}[pipe.stage()]; }
    DEVICE static u32 ds_block(Pipe pipe, int group) {
        return shared_base() + DS_BLOCKS + (pipe.stage() * GROUPS + group) * SavedBlock::BYTES;
    }

    DEVICE static void init() { Pipe::init(1, GROUPS); }

    DEVICE static void clear(const fg_params &params, Slice slice, int first, int count) {
        clear_rows<D_QK>(params.dq, slice, first, count);
    }

    DEVICE static void clear_all_padding(const fg_params &) {} // dense batches have none

    // How many blocks a warpgroup's queries see. Only those were saved.
    DEVICE static int blocks_of(const fg_params &params, const Work &work, int group) {
        const int length = work.queries.length, row = work.row + SIDE * group;
        const Mask mask(params, length, work.keys.length);
        return row < length ? key_tiles(mask.key_end(min(row + SIDE, length) - 1)) : 0;
    }

    DEVICE static void load(const fg_params &params, int) {
        Queue queue;
        Pipe pipe;
        for (Work work; (work = queue.take()).steps;) {
            const Slice keys = {work.batch, (int)((u32)work.head / params.group), work.keys};
            u64 lines[GROUPS];
            int blocks[GROUPS];
            UNROLL for (int g = 0; g < GROUPS; g++) {
                lines[g] =
                    SavedBlock::line_address(params, work.batch, work.head, work.row / SIDE + g);
                blocks[g] = blocks_of(params, work, g);
            }
            ROLLED for (int j = work.steps - 1; j >= 0; j--) {
                if (j == min(work.steps - 1, 2)) Queue::ask_for_more();
                u32 bytes = KTile::BYTES;
                UNROLL for (int g = 0; g < GROUPS; g++) bytes +=
                    j < blocks[g] ? SavedBlock::BYTES : 0;
                pipe.acquire_for_tma(bytes);
                UNROLL for (int g = 0; g < GROUPS; g++) {
                    if (j >= blocks[g]) continue;
                    bulk_load_once(ds_block(pipe, g), lines[g] + (u64)j * SavedBlock::BYTES,
                                   SavedBlock::BYTES, pipe.full());
                }
                k_tile(pipe).load(params.map_k, pipe.full(), keys, j * SIDE);
                pipe.next();
            }
        }
    }

    DEVICE static void consume(const fg_params &params, Consumer self) {
        Queue queue;
        Pipe pipe;
        for (Work work; (work = queue.wait_by_warp()).steps;) {
            const int blocks = shuffle(blocks_of(params, work, self.group), 0);
            ROLLED for (int j = work.steps; j > blocks; j--) pipe.skip(self);

            float dq[D_QK / 2] = {};
            ROLLED for (int j = blocks; j > 0; j--) {
                u32 ds[SIDE / 4];
                pipe.wait_full();
                SavedBlock::read(ds_block(pipe, self.group), self.warp_row, ds);
                wgmma_fence();
                wgmma_add(dq, ds, k_tile(pipe).down(), true);
                wgmma_commit();
                wgmma_wait<0>();
                pin(dq), pin(ds);
                pipe.release(self.leader);
            }

            check_gradient(params, dq);
            Out().store(params.dq, params.map_out[0], {work.batch, work.head, work.queries},
                        work.row + SIDE * self.group + self.warp_row, dq,
                        {params.scale, params.scale}, self);
            queue.release_by_warp();
        }
    }
};
