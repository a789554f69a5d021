// P or dS of one step, on its way between warps. It is cut into squares of 16 keys by 16 queries,
// which lie in an order that needs no swizzle. Unless TURNABLE, that is the order of the registers.
template <int QUERY_STRIPS, bool TURNABLE> struct SharedOperand {
    static constexpr u32 MATRIX_BYTES = CHUNK_BYTES / 4;
    u32 address, lane;

    // The squares from these strips on.
    DEVICE SharedOperand from(int key_strip, int query_strip) const {
        return {address + (key_strip * QUERY_STRIPS + query_strip) * CHUNK_BYTES, lane};
    }

    template <int KEY_STRIPS, int WORDS>
    DEVICE void store(const RegisterOperand<KEY_STRIPS, WORDS> &x) const {
        UNROLL for (int i = 0; i < KEY_STRIPS * WORDS / 4; i++) {
            const int strip = i % KEY_STRIPS, k = i / KEY_STRIPS;
            const u32 at = from(strip, k).address;
            if (!TURNABLE) store_shared4(at + 16 * lane, x(strip, k));
            UNROLL for (int j = 0; TURNABLE && j < 4; j++) {
                store_shared1(at + j * MATRIX_BYTES + 4 * lane, x(strip, k).word[j]);
            }
        }
    }

    // As a left operand whose rows are keys.
    DEVICE Words4 operator()(int strip, int k) const {
        const u32 at = from(strip, k).address + 16 * lane;
        return TURNABLE ? load_matrices(at) : load_shared4(at);
    }

    // As one whose rows are queries. The two matrices off the diagonal change places.
    DEVICE auto turned() const {
        const u32 matrix = lane / 8 % 2 * 2 + lane / 16;
        const SharedOperand own = {address + matrix * MATRIX_BYTES + lane % 8 * 16, lane};
        return
            [=](int strip, int k) { return load_matrices_transposed(own.from(k, strip).address); };
    }
};
