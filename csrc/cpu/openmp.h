// Borrows the OpenMP threads of the program that loaded the library, without linking to OpenMP. PyTorch's threads spin
// for milliseconds after each of its operations, so any others would have to fight them for the cores.
#pragma once

namespace bitfold::cpu {

// If the calling thread's OpenMP team has exactly `threads` members, runs `task(data)` on each and returns true.
bool run_on_openmp_team(int threads, void (*task)(void*), void* data);

}  // namespace bitfold::cpu
