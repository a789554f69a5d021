/* Both C99 and C++. It prints whether the library can serve a problem. */
#include <flashgen/tools.h>
#include <flashgen/warmup.h>
#include <stdio.h>

int main(void) {
    static fg_problem problem;
    problem.size = sizeof problem;
    problem.dtype = FG_DTYPE_BF16;
    problem.head_dim = 64;
    problem.arch = "sm_90a";
    puts(fg_status_name(fg_supported(NULL, &problem, FG_NO_DEVICE)));
    return 0;
}
