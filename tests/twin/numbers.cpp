// Conversions, by the host code that the reference uses too. test_numbers holds that to known
// values, and test_primitives to the GPU.
#include <array>

#include "flashgen/flashgen.h"
#include "tests/twin/primitives.h"

extern "C" {
#include "autotune/numbers.h"
}

namespace twin {

u32 encode(bool bf16, float x) { return fg_encode(bf16 ? FG_DTYPE_BF16 : FG_DTYPE_F16, x); }

float decode(bool bf16, u32 bits) {
    constexpr u32 COUNT = 1 << 16;
    static const auto tables = [] {
        std::array<std::array<float, COUNT>, 2> all{};
        for (u32 i = 0; i < COUNT; i++) {
            all[0][i] = fg_decode(FG_DTYPE_F16, i);
            all[1][i] = fg_decode(FG_DTYPE_BF16, i);
        }
        return all;
    }();
    return tables[bf16][bits % COUNT];
}

} // namespace twin
