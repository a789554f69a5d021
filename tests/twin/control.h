// What tests can ask of the twin library, besides the driver's and NVRTC's functions.
#ifndef TWIN_CONTROL_H
#define TWIN_CONTROL_H

#ifdef __cplusplus
extern "C" {
#endif

// Devices 0 and 1 are Hoppers with three processors. These are an sm_75 and an sm_86.
enum { TWIN_OLD_DEVICE = 2, TWIN_AMPERE_DEVICE = 3 };

// Why the last launch failed; empty if it did not.
const char *twin_last_fault(void);

// How many kernels have been launched, and programs compiled.
long twin_launches(void);
long twin_compilations(void);

#ifdef __cplusplus
}
#endif

#endif
