// Checks the thread pool, which the C API cannot reach in full. Built with OpenMP, it checks the borrowing of a team
// too.
#include "cpu/threads.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <thread>
#include <vector>
#ifdef _OPENMP
#include <omp.h>
#endif

namespace {

using bitfold::i64;
using bitfold::cpu::parallel_for;

void expect(bool holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "FAILED: %s\n", what);
  _exit(1);
}

void covers(i64 count, int threads) {
  std::vector<int> visits(count);
  std::atomic<int> inside{0};
  parallel_for(count, threads, [&](i64 begin, i64 end) {
    expect(++inside <= (threads ? threads : bitfold::cpu::usable_cores()), "too many threads");
    while (begin < end) ++visits[begin++];
    --inside;
  });
  expect(std::count(visits.begin(), visits.end(), 1) == count, "each index once");
}

// Ends only if that many threads really run at once.
void meet(int threads, const std::function<void()>& then) {
  std::atomic<int> arrived{0};
  parallel_for(threads, threads, [&](i64, i64) {
    for (++arrived; arrived < threads;) std::this_thread::yield();
    then();
  });
}

void check_exceptions() {
  try {
    meet(3, [] { throw std::range_error(""); });
    expect(false, "the exception was lost");
  } catch (const std::range_error&) {
  }
}

void check_fork() {
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    meet(3, [] {});
    exit(0);  // not _exit: the destructors must not wait for the parent's workers
  }
  int status;
  expect(waitpid(child, &status, 0) == child && status == 0, "a forked child");
}

}  // namespace

int main(int argc, char**) {
  alarm(120);
#ifdef _OPENMP
  omp_set_num_threads(3);
  meet(3, [] { expect(omp_in_parallel(), "a team of the same size is borrowed"); });
  meet(2, [] { expect(!omp_in_parallel(), "a team of another size is left alone"); });
#endif
  for (const i64 count : {0, 1, 2, 7, 1000}) {
    for (const int threads : {0, 1, 2, 3, 9}) covers(count, threads);
  }
  check_exceptions();
  meet(3, [] { covers(100, 3); });

  std::vector<std::thread> callers;
  for (int threads = 2; threads <= 5; ++threads) {
    callers.emplace_back([threads] {
      for (int round = 0; round < 200; ++round) covers(round, threads);
    });
  }
  // Any argument leaves out the forks, which ThreadSanitizer cannot follow.
  for (int i = 0; i < 5 && argc == 1; ++i) check_fork();
  for (std::thread& caller : callers) caller.join();
  puts("passed");
}
