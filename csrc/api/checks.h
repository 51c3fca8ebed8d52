// What every C entry point is made of: a guard that turns exceptions into statuses, and argument checks that throw.
#pragma once

#include <new>

#include "format/error.h"
#include "format/geometry.h"

// A call into the CUDA back end, which a CPU-only build lacks. check_device() has refused every GPU by then.
#if BITFOLD_WITH_CUDA
#define BITFOLD_ON_GPU(...) __VA_ARGS__
#else
#define BITFOLD_ON_GPU(...) ::bitfold::api::refuse_gpu()
#endif

namespace bitfold::api {

// Keeps `cause` for bitfold_last_error, and returns `status`.
bitfold_status fail(bitfold_status status, const char* cause) noexcept;

template <class Body>
bitfold_status guarded(Body&& body) noexcept {
  try {
    body();
    return BITFOLD_OK;
  } catch (const Error& error) {
    return fail(error.status, error.what());
  } catch (const std::bad_alloc&) {
    return fail(BITFOLD_OUT_OF_MEMORY, "the host has too little memory");
  } catch (const std::exception& error) {  // the standard library throws only when a resource runs out
    return fail(BITFOLD_OUT_OF_MEMORY, error.what());
  }
}

[[noreturn]] void refuse_gpu();

// The facts of a GPU, with `supported` cleared if this build has no kernels for it.
bitfold_device_info describe_device(int device);
// The host, or a GPU that this build can run on.
void check_device(int device);

// 0 <= value < 2^31.
void check_count(const char* name, i64 value);
// Not NULL, and a multiple of `alignment`.
void check_pointer(const char* name, const void* pointer, u64 alignment = 1);
// The heads of an attention layer.
void check_heads(int heads, int head_size);

// Rows of bf16 in memory. `stride` counts elements.
struct Rows {
  const u16* data;
  i64 count, width, stride;
};
// An empty array may be NULL. The stride of a single row is ignored, and comes back as a multiple of 16 bytes.
Rows check_rows(const char* name, const u16* data, i64 count, i64 width, i64 stride);
void check_apart(const char* names, const Rows& a, const Rows& b);

// Everything but `data`, `bytes` and `device`.
const bitfold_matrix& check_description(const bitfold_matrix* matrix);
const bitfold_matrix& check_matrix(const bitfold_matrix* matrix);

// These two give zeros for NULL.
bitfold_context check_context(const bitfold_context* context);
bitfold_options check_options(const bitfold_options* options);
void check_route(const bitfold_options& options, bool on_host);
// The options of a call that has to do the multiplying itself.
bitfold_options running_options(const bitfold_options* options, int device);
// The product that is likely to follow, or NULL.
void check_next(const bitfold_matrix* next, const bitfold_matrix& matrix);

void check_workspace(const bitfold_context& context, u64 needed);

}  // namespace bitfold::api
