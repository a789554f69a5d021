// Attention on plain host memory, which only the emulator can do. One key gives its value.
#include <flashgen/flashgen.h>
#include <stdio.h>

int main(void) {
    _Alignas(16) static uint16_t zeros[64], v[64] = {0x4040, 0xc000}, o[64];
    const fg_problem problem = {sizeof problem, .dtype = FG_DTYPE_BF16, .head_dim = 64};
    fg_args args = {.size = sizeof args, .batch = 1, .heads = 1, .len_q = 1, .len_k = 1};
    args.q = args.k = zeros, args.v = v, args.o = o;
    fg_plan *plan;
    if (fg_plan_create(NULL, &problem, FG_CURRENT_DEVICE, &plan) || fg_execute(plan, &args, NULL))
        puts(fg_last_error());
    else
        printf("%x %x %x\n", o[0], o[1], o[2]);
    fg_plan_destroy(plan);
    return 0;
}
