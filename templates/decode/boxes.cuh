// Fills a stage by TMA, in boxes of 16 keys. That takes a few instructions where cp.async takes
// hundreds, and is as fast for rows of blocks, which are not aligned, as for any others.
//
// Each stage has an mbarrier, at which every warp of its pipeline arrives once for each iteration.
struct Boxes {
    static constexpr int ROWS = $(require("decode/boxes").ROWS);

    DEVICE static u32 barrier(int kv, int stage) {
        return shared_base() + $(decode.barriers_at) + 8 * (stage * WARPS_KV + kv);
    }

    // The whole block calls this.
    DEVICE static void init() {
        if (threadIdx.x < STAGES * WARPS_KV) mbarrier_init(barrier(threadIdx.x, 0), WARPS_Q);
        fence_mbarrier_init();
        sync_block();
    }

    // The warp's keys or values, which lie PITCH bytes apart in each box.
    template <class T, int WIDTH, u32 PITCH> struct Rows {
        static constexpr int BOXES = T::BLOCK ? 1 : (bytes_of<T>(WIDTH) + 127) / 128;
        static constexpr u32 BYTES = BOXES * Stage::WARP_KEYS * PITCH;
        u32 to;
        int column = 0, head;

        DEVICE Rows(u32 address, u32 first, const fg_view &view, int key_head)
            : to(address + 128 * first), head(key_head) {
            if constexpr (T::BLOCK > 0) {
                const BlockRows<T, WIDTH> rows = {address};
                const u32 start = key_head * (u32)view.head;
                to = rows.room(first), column = start / 16 * 8, head = 0;
                if (lane_id() < Stage::WARP_KEYS)
                    rows.set_start(first + lane_id(), to + lane_id() * PITCH + start % 16);
            }
        }

        DEVICE void load(const fg_tensor_map &map, u32 barrier, int row, Slot slot) const {
            UNROLL for (int box = 0; box < BOXES; box++) {
                $(decode.once and "tma_load_once" or "tma_load")
                (to + box * Stage::BOX_BYTES + row * PITCH, map, barrier,
                 {column + 64 * box, slot.row, head, slot.page, 0});
            }
        }
    };

    // Lane i has the slot of the warp's i-th key. Unless all those are `wanted` and exist, this
    // loads nothing and returns false, since the others must become zeros.
    DEVICE static bool fill(const fg_params &params, int stage, bool wanted, Slot slot, int head,
                            Warp warp) {
        const bool missing = lane_id() < Stage::WARP_KEYS && !slot.exists(params.cache);
        if (!params.has_boxes || vote_any(!wanted | missing)) {
            if (elected()) mbarrier_arrive(barrier(warp.kv, stage));
            return false;
        }
        fence_async(); // for what cp.async or the epilogue has written there
        sync_warp();
        const u32 address = Stage::of(warp.kv, stage).address, first = Stage::WARP_KEYS * warp.q;
        const Rows<ElementK, D_QK, $(decode.k_pitch)> keys(address, first, params.cache.k, head);
        const Rows<ElementV, D_V, $(decode.v_pitch)> values(address + Stage::VALUES, first,
                                                            params.cache.v, head);
        if (elected()) mbarrier_expect(barrier(warp.kv, stage), keys.BYTES + values.BYTES);
        UNROLL for (int row = 0; row < Stage::WARP_KEYS; row += ROWS) {
            const Slot start = {(int)shuffle(slot.page, row), (int)shuffle(slot.row, row)};
            if (!elected()) continue;
            keys.load(params.map_k, barrier(warp.kv, stage), row, start);
            values.load(params.map_v, barrier(warp.kv, stage), row, start);
        }
        return true;
    }
};
