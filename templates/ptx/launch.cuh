// Programmatic dependent launch. Until it has waited, a kernel may touch global memory only through
// peek_global.
//% if spec.capability >= 90 then
DEVICE void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_later_kernels_start() { asm volatile("griddepcontrol.launch_dependents;"); }
//% else
DEVICE void wait_for_earlier_kernels() {}
DEVICE void let_later_kernels_start() {}
//% end
