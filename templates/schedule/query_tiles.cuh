// The tiles of ROWS queries, or keys, of all sequences, in one row. Packed sequences each get a
// spare tile.
template <int ROWS, bool OF_KEYS> struct SequenceTile {
    int batch = 0;
    Span span;
    i64 first; // of its rows, within the sequence

    DEVICE static const fg_side &side(const fg_params &params) {
        return OF_KEYS ? params.keys : params.queries;
    }

    DEVICE static i64 count(const fg_params &params, int sequences) {
        const u32 rows = side(params).rows;
        if (PACKED) return sequences ? (i64)(rows / ROWS) + sequences : 0;
        return (i64)((rows + ROWS - 1) / ROWS) * sequences;
    }

    DEVICE SequenceTile(const fg_params &params, i64 index) {
        ROLLED for (int after = PACKED ? params.batch : 0; after - batch > 1;) {
            const int middle = batch + (after - batch) / 2;
            const i64 start = (i64)(offset_of(side(params), middle) / ROWS) + middle;
            (start <= index ? batch : after) = middle;
        }
        if (!PACKED) batch = (u64)index / count(params, 1);
        span = span_of(side(params), batch);
        first = ROWS * (index - (PACKED ? (i64)(span.start / ROWS) + batch : count(params, batch)));
    }

    DEVICE bool has(int row) const { return first >= 0 && first + row < span.length; }
};

template <int ROWS> using QueryTile = SequenceTile<ROWS, false>;
