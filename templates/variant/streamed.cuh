// A variant's functions, given the elements of its tensors that are indexed by query and key.

// A read's indices before the query's, and what it adds to that.
struct Plane {
    u32 index[2];
    int shift;
};

// streamed_score and streamed_mask take the elements' bits. HASTY allows a NaN in place of the
// score of a key that a bias hides. The mask leaves out what flags or the score have hidden.
$(variant.streams.code)
