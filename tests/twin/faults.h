// The bookkeeping behind twin_fail_call and twin_live_objects.
#ifndef TWIN_FAULTS_H
#define TWIN_FAULTS_H

#include <atomic>

namespace twin {

inline std::atomic<long> calls_to_failure, live_objects;

inline bool call_fails() { return calls_to_failure > 0 && --calls_to_failure == 0; }

template <class Object> Object *counted(Object *object) {
    live_objects += object != nullptr;
    return object;
}

} // namespace twin

#endif
