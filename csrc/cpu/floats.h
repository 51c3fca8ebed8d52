// bf16 conversions and the floating-point mode that products run in.
#pragma once

#include <cstring>

#include "format/geometry.h"

namespace bitfold::cpu {

inline float widen(u16 value) {
  const u32 bits = u32(value) << 16;
  float wide;
  memcpy(&wide, &bits, sizeof(wide));
  return wide;
}

// To nearest, ties to even. Processors differ in the NaNs that they make, so all become the same one.
inline u16 narrow(float value) {
  u32 bits;
  memcpy(&bits, &value, sizeof(bits));
  return u16((value != value ? 0x7FC00000 : bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

// Keeps subnormals, rounds to nearest and masks traps while it lives. A program may have set another mode, and on only
// some of its threads, which would make results depend on who computed them.
class StandardFloats {
 public:
  StandardFloats() { set(kStandard); }
  ~StandardFloats() { set(saved_); }
  StandardFloats(const StandardFloats&) = delete;
  StandardFloats& operator=(const StandardFloats&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr u64 kStandard = 0x1F80;
  static u64 get() { return __builtin_ia32_stmxcsr(); }
  static void set(u64 mode) { __builtin_ia32_ldmxcsr(u32(mode)); }
#elif defined(__aarch64__)
  static constexpr u64 kStandard = 0;
  static u64 get() {
    u64 mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(u64 mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr u64 kStandard = 0;
  static u64 get() { return 0; }
  static void set(u64) {}
#endif

  const u64 saved_ = get();
};

}  // namespace bitfold::cpu
