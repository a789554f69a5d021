// Zeroes the counters that hand out tiles. A memset would stand in the way of the main kernel's
// programmatic dependent launch.
extern "C" __global__ void __launch_bounds__(32)
    fg_reset(const __grid_constant__ fg_params params) {
    let_later_kernels_start();
    wait_for_earlier_kernels();
    if (threadIdx.x < FG_COUNTERS) store_global(params.counters + 8 * threadIdx.x, u64{0});
}
