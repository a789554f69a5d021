// What CUDA gives every kernel. The emulator compiler puts this before the source.
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define __device__
#define __forceinline__ inline
#define __global__ __attribute__((visibility("default")))
#define __grid_constant__
#define __launch_bounds__(...)
#define threadIdx (emulator::indices().thread)
#define blockIdx (emulator::indices().block)
#define gridDim (emulator::indices().grid)
#define __clusterSizeInBlocks() (emulator::indices().cluster)
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fabsf __builtin_fabsf
#define fminf __builtin_fminf
#define floorf __builtin_floorf
#define rintf __builtin_rintf
#define sqrtf __builtin_sqrtf
#define __sinf __builtin_sinf
#define __cosf __builtin_cosf

template <class A, class B> constexpr auto min(A a, B b) { return a < b ? a : b; }
template <class A, class B> constexpr auto max(A a, B b) { return a > b ? a : b; }
