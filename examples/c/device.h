/* Memory on the host or a GPU. An engine has its own; this one calls the driver, so that it needs no CUDA toolkit. */
#ifndef DEVICE_H
#define DEVICE_H

#include <stddef.h>

/* BITFOLD_HOST or a CUDA ordinal. The other functions use this device. */
void device_open(int device);

/* Aligned as Bitfold needs, and filled from `contents` unless that is NULL. */
void* device_allocate(size_t bytes, const void* contents);

/* Waits for the default stream. */
void device_read(void* out, const void* memory, size_t bytes);

void device_free(void* memory);

#endif
