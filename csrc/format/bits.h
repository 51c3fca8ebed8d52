// Bit operations that are one instruction on a GPU, with their meaning spelled out for the host.
#pragma once

#include "format/geometry.h"

namespace bitfold {

// The high word of (high:low) << (count % 32).
BITFOLD_HD u32 funnel_left(u32 high, u32 low, u32 count) {
#ifdef __CUDA_ARCH__
  return __funnelshift_l(low, high, count);
#else
  return u32((u64(high) << 32 | low) << (count & 31) >> 32);
#endif
}

// The low word of (high:low) >> (count % 32).
BITFOLD_HD u32 funnel_right(u32 high, u32 low, u32 count) {
#ifdef __CUDA_ARCH__
  return __funnelshift_r(low, high, count);
#else
  return u32((u64(high) << 32 | low) >> (count & 31));
#endif
}

BITFOLD_HD u32 rotate_left(u32 word, u32 count) { return funnel_left(word, word, count); }

BITFOLD_HD u32 reverse_bits(u32 word) {
#ifdef __CUDA_ARCH__
  asm("brev.b32 %0, %0;" : "+r"(word));  // __brev compiles to three instructions
  return word;
#else
  word = (word & 0x55555555) << 1 | (word >> 1 & 0x55555555);
  word = (word & 0x33333333) << 2 | (word >> 2 & 0x33333333);
  word = (word & 0x0F0F0F0F) << 4 | (word >> 4 & 0x0F0F0F0F);
  return __builtin_bswap32(word);
#endif
}

// Result byte i is the byte of (b:a) that nibble i of kSelector names.
template <u32 kSelector>
BITFOLD_HD u32 pick_bytes(u32 a, u32 b) {
#ifdef __CUDA_ARCH__
  return __byte_perm(a, b, kSelector);
#else
  const u64 both = u64(b) << 32 | a;
  u32 picked = 0;
  for (int i = 0; i < 4; i++) picked |= u32(both >> (kSelector >> 4 * i & 7) * 8 & 255) << 8 * i;
  return picked;
#endif
}

// `inside` under the mask and `outside` elsewhere.
template <u32 kMask>
BITFOLD_HD u32 blend(u32 inside, u32 outside) {
#ifdef __CUDA_ARCH__
  u32 blended;  // left alone, the compiler spends two instructions on two constants
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(blended) : "r"(inside), "r"(outside), "n"(kMask));
  return blended;
#else
  return (inside & kMask) | (outside & ~kMask);
#endif
}

// word ^= flip, if `choice` has kBit.
template <u32 kBit>
BITFOLD_HD void flip_if(u32& word, u32 flip, u32 choice) {
#ifdef __CUDA_ARCH__
  // Spelled this way, a run of these takes all its predicates from one instruction.
  asm("{.reg .pred p; .reg .b32 t; and.b32 t, %2, %3; setp.ne.u32 p, t, 0; @p xor.b32 %0, %0, %1;}"
      : "+r"(word)
      : "r"(flip), "r"(choice), "n"(kBit));
#else
  if (choice & kBit) word ^= flip;
#endif
}

}  // namespace bitfold
