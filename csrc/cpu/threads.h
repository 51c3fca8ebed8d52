// The host's thread pool.
#pragma once

#include <functional>

#include "format/geometry.h"

namespace bitfold::cpu {

// The cores that this process may run on.
int usable_cores();

// Calls `body` on disjoint ranges that cover [0, count), on at most `threads` threads (0: one a usable core), of which
// the caller is one. How the ranges are cut and who runs them varies from call to call. Returns when all have ended; if
// `body` throws, ranges not yet begun are dropped and the first exception is thrown here. Any number of threads may
// call at once, also from inside `body` and after a fork.
void parallel_for(i64 count, int threads, const std::function<void(i64 begin, i64 end)>& body);

// The same for short jobs, which wake only the threads that pay. `work` is about the time taken, in weights decoded.
void parallel_for(i64 count, double work, int threads, const std::function<void(i64 begin, i64 end)>& body);

}  // namespace bitfold::cpu
