// Versions, statuses and each thread's last error.
#include <cstdio>

#include "api/checks.h"

namespace {

// A fixed array, so that reporting a lack of memory needs none.
thread_local char last_error[512];

}  // namespace

bitfold_status bitfold::api::fail(bitfold_status status, const char* cause) noexcept {
  std::snprintf(last_error, sizeof last_error, "%s", cause);
  return status;
}

int32_t bitfold_api_version(void) { return BITFOLD_API_VERSION; }

const char* bitfold_last_error(void) { return last_error; }

const char* bitfold_status_text(bitfold_status status) {
  switch (status) {
    case BITFOLD_OK:
      return "ok";
    case BITFOLD_BAD_ARGUMENT:
      return "bad argument";
    case BITFOLD_DAMAGED:
      return "damaged pack";
    case BITFOLD_NEWER_FORMAT:
      return "pack of a newer format";
    case BITFOLD_BUFFER_TOO_SMALL:
      return "buffer too small";
    case BITFOLD_TOO_LARGE:
      return "too large";
    case BITFOLD_NO_DEVICE:
      return "no such device";
    case BITFOLD_UNSUPPORTED_DEVICE:
      return "unsupported GPU";
    case BITFOLD_CUDA_ERROR:
      return "CUDA error";
    case BITFOLD_OUT_OF_MEMORY:
      return "out of memory";
    default:
      return "unknown status";
  }
}
