// A semaphore in global memory, by which blocks take turns at bulk copies to the same place.

// Waits until it has reached `count`. The thread's later copies follow those that it stands for.
DEVICE void semaphore_wait(u64 address, u32 count) {
    asm volatile("{ .reg .pred early; .reg .u32 x;\n"
                 "poll: ld.acquire.gpu.global.u32 x, [%0];\n"
                 "setp.lt.u32 early, x, %1;\n"
                 "@early bra poll;\n"
                 "fence.proxy.async.global; }" ::"l"(address),
                 "r"(count)
                 : "memory");
}

// Adds one to it. Call bulk_wait first.
DEVICE void semaphore_signal(u64 address) {
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(address) : "memory");
}

// For whoever has the first turn, in place of bulk_add.
DEVICE void bulk_store(u64 to, u32 from, u32 bytes) {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
                 "cp.async.bulk.commit_group;" ::"l"(to),
                 "r"(from), "r"(bytes)
                 : "memory");
}
