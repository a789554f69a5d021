// Warpgroup matrix products: d (64 x N) = a (64 x K) * b (K x N), asynchronously.
// Until the matching wait, touch neither d nor a's registers, and release no operand's memory.
// Only another product of the same shape may add to d meanwhile.

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the newest PENDING committed groups.
template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving uses of these registers across this point.
template <int N> DEVICE void pin(float (&x)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(x[i]));
}

template <class Integer, int N> DEVICE void pin(Integer (&x)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(x[i]));
}

// One function per shape. Each holds all K / 16 steps in one asm statement, because the
// compiler's time grows quadratically with the number of such statements.
//% local widened = require("tile/elements").streamed(spec).product
//% local multiplied = spec.kv_block > 0 and spec.dtype or widened
$(require("ptx/wgmma").functions(multiplied, products))
