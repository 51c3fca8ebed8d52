#include "cpu/kernels.h"

#include "cpu/backend.h"

namespace bitfold::cpu {

const Kernels& kernels() { return kPortable; }

const char* kernels_name() { return kernels().name; }

}  // namespace bitfold::cpu
