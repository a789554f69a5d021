// A variant's tensors that are indexed by query and key, such as a bias, stream through shared
// memory: a tile of each for every tile of scores. A tile's rows are queries. It is a run of boxes
// of 128 bytes a row, swizzled as in tile.cuh.
//% include "variant/streamed.cuh"

template <int QUERIES_, int KEYS_, u32 AT, class Pipe_> struct InputTiles {
    using Pipe = Pipe_;
    static constexpr int QUERIES = QUERIES_, KEYS = KEYS_;
    static constexpr u32 BOX_BYTES = QUERIES * BOX_ROW_BYTES;

    static constexpr int boxes(int index) { return boxes_of(KEYS * streamed_bytes(index) / 2); }
    static constexpr u32 offset(int index) {
        return index ? offset(index - 1) + boxes(index - 1) * BOX_BYTES : 0;
    }
    template <class Read> DEVICE static u32 tile(Read, Pipe pipe) {
        constexpr u32 OWN = AT + offset(Read::INDEX), STAGE = offset(STREAMED_READS);
        return shared_base() + OWN + pipe.stage() * STAGE;
    }

    template <class Read> DEVICE static bool is_needed(Read, bool unmasked) {
        return (Read::IN_SCORE && !Read::ZERO_IF_UNMASKED) || !unmasked;
    }

    // The loader fills a free stage, from (query, key) on. What TMA cannot load is left to the
    // consumers. The next tile probably lies `back` queries and keys before this one.
    DEVICE static void load(const fg_params &params, Pipe pipe, const Place &place, int query,
                            int key, bool unmasked, const int (&back)[2]) {
        u32 bytes = 0;
        each_streamed_read([&](auto read) {
            if (is_needed(read, unmasked))
                bytes += params.input_rows[read.INDEX] * boxes(read.INDEX) * BOX_ROW_BYTES;
        });
        if (WARP_LOADS && !elected()) return;
        mbarrier_expect(pipe.full(), bytes);
        each_streamed_read([&](auto read) {
            if (!is_needed(read, unmasked) || !params.input_rows[read.INDEX]) return;
            constexpr int RANK = read.RANK, COLUMNS = BOX_ROW_BYTES / read.BYTES;
            const auto &stride = params.inputs.tensor[read.SLOT].stride;
            const Plane plane = read.plane(params, place);
            int at[5] = {0, stride[RANK - 2] ? query + plane.shift : 0};
            UNROLL for (int axis = 0; axis < RANK - 2; axis++) at[RANK - 1 - axis] =
                stride[axis] ? plane.index[axis] : 0;
            UNROLL for (int box = 0; box < boxes(read.INDEX); box++) {
                at[0] = key + box * COLUMNS;
                tma_load(tile(read, pipe) + box * BOX_BYTES, params.map_inputs[read.INDEX],
                         pipe.full(), at);
            }
            at[1] -= back[0];
            UNROLL for (int box = 0; $(tiling.stream == 2) && box < boxes(read.INDEX); box++) {
                at[0] = key - back[1] + box * COLUMNS;
                if ((at[0] | at[1]) >= 0) tma_prefetch(params.map_inputs[read.INDEX], at);
            }
        });
    }
};
