#include "cpu/openmp.h"

#ifdef __linux__
#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <cstdio>
#include <cstring>

namespace bitfold::cpu {
namespace {

// The fork may have come before this library was loaded, so only the kernel knows. In doubt the answer is yes.
bool forked_without_exec() {
  char status[512] = {};
  FILE* file = fopen("/proc/self/stat", "re");
  if (!file) return true;
  const bool read = fread(status, 1, sizeof(status) - 1, file) > 0;
  fclose(file);
  const char* after_name = read ? strrchr(status, ')') : nullptr;
  constexpr unsigned kForkNoExec = 0x40;
  unsigned flags;
  return !after_name || sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags) != 1 || flags & kForkNoExec;
}

// In a forked child, GNU OpenMP waits forever for its parent's threads.
std::atomic<bool> forked{forked_without_exec() || pthread_atfork(nullptr, nullptr, [] { forked = true; }) != 0};

// Looks again after a miss, because the runtime may be loaded later.
template <class Function>
Function* find(std::atomic<Function*>& known, const char* name) {
  if (!known) known = reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
  return known;
}

// The GNU, LLVM and Intel runtimes all have these.
std::atomic<void (*)(void (*)(void*), void*, unsigned, unsigned)> parallel{nullptr};
std::atomic<int (*)()> team_size{nullptr}, in_parallel{nullptr};

}  // namespace

bool run_on_openmp_team(int threads, void (*task)(void*), void* data) {
  if (forked || !find(parallel, "GOMP_parallel") || !find(team_size, "omp_get_max_threads") ||
      !find(in_parallel, "omp_in_parallel") || team_size.load()() != threads || in_parallel.load()()) {
    return false;
  }
  parallel.load()(task, data, threads, 0);
  return true;
}

}  // namespace bitfold::cpu
#else
bool bitfold::cpu::run_on_openmp_team(int, void (*)(void*), void*) { return false; }
#endif
