// What tests can ask of the emulator library, besides the driver's and NVRTC's functions.
#ifndef EMULATOR_CONTROL_H
#define EMULATOR_CONTROL_H

#ifdef __cplusplus
extern "C" {
#endif

// Devices 0 and 1 are Hoppers with three processors. These are an sm_75 and an sm_86.
enum { EMULATOR_OLD_DEVICE = 2, EMULATOR_AMPERE_DEVICE = 3 };

// Why the last launch failed; empty if it did not.
const char *emulator_last_fault(void);

// How many kernels have been launched, and programs compiled.
long emulator_launches(void);
long emulator_compilations(void);

// Makes the n-th call of the driver or NVRTC from now fail; 0: none. A call that releases something
// does so, and then reports the failure. Returns how many calls the last such order had left.
long emulator_fail_call(long n);

// Libraries, programs, allocations, streams, events and graphs that have not been released, and the
// contexts on the calling thread's stack.
long emulator_live_objects(void);

#ifdef __cplusplus
}
#endif

#endif
