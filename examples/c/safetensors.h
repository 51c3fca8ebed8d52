/* Maps safetensors files into memory and lists their tensors. */
#ifndef SAFETENSORS_H
#define SAFETENSORS_H

#include <stddef.h>
#include <stdint.h>

typedef struct {
  const char *file, *name, *dtype;
  const void* data;
  uint64_t bytes;
} Tensor;

typedef struct {
  Tensor* tensors;
  size_t count;
} Checkpoint;

/* `path` is one file, or a folder of them. They stay mapped until the program ends. */
Checkpoint open_checkpoint(const char* path);

/* The tensor called `name`, or NULL. Where several files have one, that in `file` wins. */
const Tensor* find_tensor(const Checkpoint* checkpoint, const char* name, const char* file);

#endif
