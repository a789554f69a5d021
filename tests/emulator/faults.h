// The bookkeeping behind emulator_fail_call and emulator_live_objects.
#ifndef EMULATOR_FAULTS_H
#define EMULATOR_FAULTS_H

#include <atomic>

namespace emulator {

inline std::atomic<long> calls_to_failure, live_objects;

inline bool call_fails() { return calls_to_failure > 0 && --calls_to_failure == 0; }

template <class Object> Object *counted(Object *object) {
    live_objects += object != nullptr;
    return object;
}

} // namespace emulator

#endif
