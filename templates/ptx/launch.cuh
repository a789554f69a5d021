// For launches that are `early`. Until it has waited, a kernel writes no global memory, and trusts
// nothing that it reads there. If it has read any, it must then forget that.
//% if spec.capability >= 90 then
DEVICE void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_later_kernels_start() { asm volatile("griddepcontrol.launch_dependents;"); }
//% else
DEVICE void wait_for_earlier_kernels() {}
DEVICE void let_later_kernels_start() {}
//% end
DEVICE void forget_earlier_reads() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
