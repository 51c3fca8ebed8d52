// How the layers below the C API report failure. The API catches it and returns its status.
#pragma once

#include <stdexcept>
#include <string>

#include "bitfold.h"

namespace bitfold {

struct Error : std::runtime_error {
  bitfold_status status;
  Error(bitfold_status status, const std::string& cause) : std::runtime_error(cause), status(status) {}
};

inline void require(bool holds, const char* cause, bitfold_status status = BITFOLD_BAD_ARGUMENT) {
  if (!holds) throw Error(status, cause);
}

}  // namespace bitfold
