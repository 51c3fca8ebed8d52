/* The example stops at the first problem that is not a mismatch. */
#ifndef COMMON_H
#define COMMON_H

#include <stdio.h>
#include <stdlib.h>

#define DIE(...) (fputs("error: ", stderr), fprintf(stderr, __VA_ARGS__), fputc('\n', stderr), exit(2))

static inline void* resize(void* memory, size_t bytes) {
  memory = realloc(memory, bytes ? bytes : 1);
  if (!memory) DIE("out of memory");
  return memory;
}

#endif
