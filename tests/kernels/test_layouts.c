// Where tensors lie must change no bit of the result, and bad offsets must do no harm.
#include <stdlib.h>
#include <string.h>

#include "tests/support/harness.h"

static fg_case both_passes(void) {
    fg_case c = simple_case(FG_PASS_BACKWARD, 140, 140);
    c.problem.batch = 2, c.problem.heads = 4, c.problem.heads_kv = 2, c.problem.deterministic = 1;
    c.with_d_lse = true;
    return c;
}

static uint64_t run_and_hash(const fg_case *c) {
    fg_trial trial;
    assert_ok(fg_trial_create(NULL, FG_CURRENT_DEVICE, c, &trial));
    assert_true(trial_passes(&trial));
    const uint64_t hash = hash_outputs(&trial);
    fg_trial_destroy(&trial);
    return hash;
}

static void bind(fg_trial *trial, fg_tensor_id id, CUdeviceptr address, const int64_t *strides) {
    memcpy((char *)&trial->args + FG_TENSOR_KINDS[id].pointer_offset, &address, sizeof address);
    memcpy((char *)&trial->args + FG_TENSOR_KINDS[id].strides_offset, &strides, sizeof strides);
}

static void each_tensor_has_its_own_strides(void **state) {
    fg_case c = both_passes();
    const uint64_t standard = run_and_hash(&c);
    for (int shift = 0; shift < FG_ARRANGEMENTS; shift++) {
        for (int id = 0; id < FG_TENSORS; id++)
            c.arrangements[id] = (fg_arrangement)((id + shift) % FG_ARRANGEMENTS);
        assert_int_equal(run_and_hash(&c), standard);
    }
}

static void inputs_may_be_broadcast(void **state) {
    const fg_case c = both_passes();
    const fg_tensor_id inputs[] = {FG_Q, FG_V, FG_D_O, FG_D_LSE};
    static const int64_t zeros[3];
    fg_trial trial;
    assert_ok(fg_trial_create(NULL, FG_CURRENT_DEVICE, &c, &trial));
    for (size_t n = 0; n < FG_COUNT(inputs); n++) {
        const fg_trial_tensor *t = &trial.tensors[inputs[n]];
        for (size_t i = 0; i < fg_trial_count(t); i++)
            t->values[i] = t->values[i % (size_t)t->width];
    }
    assert_ok(fg_trial_run(&trial));
    const uint64_t copied = hash_outputs(&trial);
    for (size_t n = 0; n < FG_COUNT(inputs); n++)
        bind(&trial, inputs[n], trial.tensors[inputs[n]].buffer, zeros);
    assert_ok(fg_trial_run(&trial));
    assert_int_equal(hash_outputs(&trial), copied);
    fg_trial_destroy(&trial);
}

// Every tensor has `slabs` along its outermost axis, and these lie `pitch` bytes apart in `far`.
typedef struct spread {
    CUdeviceptr far;
    int axis;
    int64_t slabs, pitch, strides[FG_TENSORS][3];
} spread;

static void move_slabs(fg_trial *trial, spread *s, bool out) {
    static char slab[1 << 18];
    for (int id = 0; id <= FG_DV; id++) {
        const fg_trial_tensor *t = &trial->tensors[id];
        const int64_t item = FG_TENSOR_KINDS[id].statistic ? 4 : 2,
                      bytes = t->strides[s->axis] * item;
        const CUdeviceptr far = s->far + (size_t)id * sizeof slab;
        for (int64_t i = 0; i < s->slabs; i++) {
            const CUdeviceptr here = t->buffer + (size_t)(i * bytes),
                              there = far + (size_t)(i * s->pitch);
            assert_ok(FG_CU(trial->driver, cuMemcpyDtoH, slab, out ? here : there, (size_t)bytes));
            assert_ok(FG_CU(trial->driver, cuMemcpyHtoD, out ? there : here, slab, (size_t)bytes));
        }
        memcpy(s->strides[id], t->strides, sizeof t->strides);
        s->strides[id][s->axis] = s->pitch / item;
        bind(trial, (fg_tensor_id)id, far, s->strides[id]);
    }
}

static void check_spread(const fg_case *c, int axis, int64_t slabs) {
    const uint64_t compact = run_and_hash(c);
    const int64_t reach = INT64_C(9) << 30; // past 2^32 elements
    spread s = {.axis = axis, .slabs = slabs, .pitch = reach / (slabs - 1) / 256 * 256};
    fg_trial trial;
    assert_ok(fg_trial_create(NULL, FG_CURRENT_DEVICE, c, &trial));
    assert_ok(FG_CU(trial.driver, cuMemAlloc, &s.far, (size_t)reach + (8 << 20)));
    assert_ok(fg_trial_upload(&trial));
    move_slabs(&trial, &s, true);
    assert_ok(fg_trial_launch(&trial, FG_PASS_FORWARD));
    assert_ok(fg_trial_launch(&trial, FG_PASS_BACKWARD));
    move_slabs(&trial, &s, false);
    assert_ok(fg_trial_download(&trial));
    assert_int_equal(hash_outputs(&trial), compact);
    assert_ok(FG_CU(trial.driver, cuMemFree, s.far));
    fg_trial_destroy(&trial);
}

static void offsets_may_exceed_32_bits(void **state) {
    fg_case c = both_passes();
    check_spread(&c, 0, 2);
    for (int id = 0; id < FG_TENSORS; id++) c.arrangements[id] = FG_ROW_MAJOR;
    check_spread(&c, 1, 140);
    const int32_t offsets[] = {0, 70, 137};
    pack_case(&c, 2, offsets, offsets);
    c.problem.tiling = on_sm80_family() ? NULL : "staged=0";
    check_spread(&c, 1, 140);
    for (int id = 0; id < FG_TENSORS; id++) c.arrangements[id] = FG_HEAD_MAJOR;
    c.problem.heads = 2;
    check_spread(&c, 2, 2);
}

static void bad_offsets_cause_no_stray_access(void **state) {
    const int32_t good[] = {0, 100, 200, 300, 400};
    const int32_t bad[][5] = {
        {0, 300, 100, 400, 50}, {-5, INT32_MIN, 7, INT32_MAX, 401}, {400, 400, 0, 400, 0}};
    fg_case c = simple_case(FG_PASS_BACKWARD, 400, 400);
    c.problem.causal = FG_CAUSAL_BOTTOM_RIGHT;
    pack_case(&c, 4, good, good);
    for (size_t i = 0; i < 3 * FG_COUNT(bad); i++) {
        c.problem.tiling = i % 3 ? "fused=1" : "fused=0";
        c.problem.deterministic = i % 3 == 2; // whose blocks must not wait for good
        if (c.problem.deterministic && on_sm80_family()) continue;
        for (int id = 0; id < FG_TENSORS; id++) c.arrangements[id] = FG_SPACED;
        fg_trial trial;
        assert_ok(fg_trial_create(NULL, FG_CURRENT_DEVICE, &c, &trial));
        for (size_t side = 0; side < 2; side++) {
            assert_ok(FG_CU(trial.driver, cuMemcpyHtoD, trial.offsets[side],
                            bad[(i / 3 + side) % 3], sizeof good));
        }
        assert_ok(fg_trial_run(&trial)); // which checks that the gaps are untouched
        fg_trial_destroy(&trial);
    }
}

int main(void) {
    require_device();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_tensor_has_its_own_strides),
        cmocka_unit_test(inputs_may_be_broadcast),
        cmocka_unit_test(offsets_may_exceed_32_bits),
        cmocka_unit_test(bad_offsets_cause_no_stray_access),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
