// KEYS rows of q8_0 or q4_0 in a stage. tile/stored.cuh has the formats.
//
// Such a row may start at any even address. So the 16-byte chunks that hold it are copied as they
// are, and keep their place within a 32-byte sector. A note for each row says where it then starts,
// and lanes read it two bytes at a time. With an odd pitch of chunks, no read meets a bank twice.
// The products' columns are in the order of an 8-bit float's; see pair_column.
template <class T, int WIDTH> struct BlockRows {
    static constexpr int BLOCKS = WIDTH / T::BLOCK, WARP_KEYS = KEYS / WARPS_Q;
    static constexpr u32 BLOCK_BYTES = bytes_of<T>(T::BLOCK), ROW_BYTES = bytes_of<T>(WIDTH);
    static constexpr u32 CHUNKS = (30 + ROW_BYTES + 15) / 16, PITCH = 16 * (CHUNKS | 1);
    static constexpr u32 BYTES = KEYS * (PITCH + sizeof(Words4)); // as in decode.lua
    u32 address;

    DEVICE u32 room(u32 key) const { return address + key * PITCH; }

    // A note has the row's sector in global memory, a bit for each of its chunks, and its start.
    DEVICE u32 note(u32 key) const { return room(KEYS) + key * sizeof(Words4); }
    DEVICE u32 start(u32 key) const { return load_shared1(note(key) + 12); }
    DEVICE void set_start(u32 key, u32 at) const { store_shared1(note(key) + 12, at); }

    // Whether a row's chunks reach outside the cache. Its `end` is 0 if none can.
    DEVICE static bool overhangs(u64 row, const fg_view &view, u64 end) {
        if (__builtin_expect(!end, 1)) return false;
        return (row != 0) & (((row & -16) < view.address) | ((row + ROW_BYTES + 15 & -16) > end));
    }

    // Copies the chunks from FIRST on of the warp's rows, up to eight at a time.
    template <u32 FIRST> DEVICE void copy_chunks(u32 first_key) const {
        constexpr u32 LANES = CHUNKS - FIRST > 4 ? 8 : 4, AT_ONCE = 32 / LANES;
        const u32 key = first_key + lane_id() / LANES, chunk = FIRST + lane_id() % LANES;
        if (FIRST + LANES <= CHUNKS || chunk < CHUNKS) {
            Words4 notes[WARP_KEYS / AT_ONCE];
            UNROLL for (u32 i = 0; i < WARP_KEYS; i += AT_ONCE) notes[i / AT_ONCE] =
                load_shared4(note(key) + i * sizeof(Words4));
            UNROLL for (u32 i = 0; i < WARP_KEYS; i += AT_ONCE) {
                const Words4 &x = notes[i / AT_ONCE];
                copy_chunk(room(key) + 16 * chunk + i * PITCH,
                           ((u64)x.word[1] << 32 | x.word[0]) + 16 * chunk,
                           x.word[2] & 1u << chunk);
            }
        }
        if constexpr (FIRST + LANES < CHUNKS) copy_chunks<FIRST + LANES>(first_key);
    }

    // Lane i has the address of row first + i, or 0 for zeros.
    DEVICE void fill(u32 first, u64 own) const {
        const u32 offset = own % 32, key = first + lane_id();
        const u32 chunks = own ? (1u << (offset + ROW_BYTES + 15) / 16) - 1 - offset / 16 : 0;
        if (lane_id() < WARP_KEYS) {
            store_shared4(note(key),
                          {{(u32)own - offset, (u32)(own >> 32), chunks, room(key) + offset}});
        }
        sync_warp();
        copy_chunks<0>(first);
    }

    // One lane copies a row that overhangs, over the zeros that have arrived for it.
    DEVICE void copy_exactly(u32 key, u64 from) const {
        ROLLED for (u32 at = 0; at < ROW_BYTES; at += 4) {
            const u32 high = at + 2 < ROW_BYTES ? load_global<unsigned short>(from + at + 2) : 0;
            store_shared1(room(key) + at, high << 16 | load_global<unsigned short>(from + at));
        }
    }

    // Two bytes at each address, in the order of this selector.
    DEVICE static u32 join(u32 first, u32 second, u32 order = 0x5410) {
        return permute_bytes(load_shared_half(first), load_shared_half(second), order);
    }

    // The quants in bytes 0 and 2 of a word, among the first or the second 16 columns of a block.
    DEVICE static u32 widened(u32 word, int second, u32 scales) {
        if (T::BITS == 4 && second) return widen_quants<T, T::BITS == 4>(word, scales);
        return widen_quants<T>(word, scales);
    }

    template <class Q> DEVICE void multiply_keys(float (&s)[KEYS / 2], const Q &q) const {
        u32 rows[KEYS / 8];
        UNROLL for (int i = 0; i < KEYS / 8; i++) rows[i] = start(8 * i + lane_id() / 4);
        UNROLL for (int block = 0; block < BLOCKS; block++) {
            const Words4 left[2] = {q(2 * block), q(2 * block + 1)};
            UNROLL for (int tile = 0; tile < KEYS / 8; tile++) {
                const u32 at = block * BLOCK_BYTES, own = rows[tile] + lane_id() % 4 * 4;
                const u32 scales = twice(load_shared_half(rows[tile] + at));
                u32 word;
                UNROLL for (int i = 0; i < 2; i++) {
                    const u32 quants = own + (at + 2 + 16 * i);
                    if (i == 0 || T::BITS == 8) word = join(quants, quants + 2, 0x5140);
                    multiply_add<F16>(s, tile, left[i].word, widened(word, i, scales),
                                      widened(word >> 8, i, scales));
                }
            }
        }
    }

    DEVICE void add_values(float (&o)[8 * GROUPS], const u32 (&p)[KEYS / 4]) const {
        UNROLL for (int key = 0; key < KEYS; key += 16) {
            const u32 a[4] = {p[key / 4], p[key / 4 + 1], p[key / 4 + 2], p[key / 4 + 3]};
            u32 rows[4], own[4];
            UNROLL for (int i = 0; i < 4; i++) {
                rows[i] = start(first_column() + (key + i / 2 * 8 + i % 2));
                own[i] = rows[i] + lane_id() / 4 * 2;
            }
            UNROLL for (int block = 0; block < BLOCKS; block++) {
                const u32 at = block * BLOCK_BYTES;
                const u32 scales[2] = {join(rows[0] + at, rows[1] + at),
                                       join(rows[2] + at, rows[3] + at)};
                u32 x, y;
                UNROLL for (int i = 0; i < 2; i++) {
                    const u32 quants = at + 2 + 16 * i;
                    if (i == 0 || T::BITS == 8) {
                        x = join(own[0] + quants, own[1] + quants);
                        y = join(own[2] + quants, own[3] + quants);
                    }
                    UNROLL for (int odd = 0; odd < 2; odd++) multiply_add<F16>(
                        o, 4 * block + 2 * i + odd, a, widened(x >> 8 * odd, i, scales[0]),
                        widened(y >> 8 * odd, i, scales[1]));
                }
            }
        }
    }
};
