// What the fuzz targets share.
#pragma once

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "format/geometry.h"

inline void insist(bool holds, const char* claim) {
  if (holds) return;
  std::fprintf(stderr, "not so: %s (last error: %s)\n", claim, bitfold_last_error());
  std::abort();
}

// Copies a pack to just before an unmapped page, which also stops the vector loads that ASan does not see. The copy
// lasts until the next call.
inline const bitfold::u8* fenced(const bitfold::u8* data, size_t size) {
  constexpr size_t kRoom = 1 << 18, kFence = 1 << 16, kPoisoned = 4096;
  static bitfold::u8* const end = [] {
    void* room = mmap(nullptr, kRoom + kFence, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    insist(room != MAP_FAILED, "there is memory");
    bitfold::u8* fence = static_cast<bitfold::u8*>(room) + kRoom;
    insist(mprotect(fence, kFence, PROT_NONE) == 0, "the fence stands");
    return fence;
  }();
  const size_t padded = bitfold::round_up<size_t>(size, 16);
  insist(padded + kPoisoned <= kRoom, "the input fits");
  bitfold::u8* copy = end - padded;
  ASAN_POISON_MEMORY_REGION(copy - kPoisoned, kPoisoned + padded);
  ASAN_UNPOISON_MEMORY_REGION(copy, size);
  std::memcpy(copy, data, size);
  return copy;
}
