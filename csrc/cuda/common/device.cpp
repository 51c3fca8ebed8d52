// Facts about the GPUs, their contexts and their memory.
#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>

#include "cuda/backend.h"
#include "cuda/common/runtime.cuh"
#include "plan/bandwidth.h"

namespace bitfold::cuda {
namespace {

struct Device {
  CUdevice handle;
  bitfold_device_info info;
  std::atomic<CUcontext> primary{nullptr};
};

bitfold_device_info describe(CUdevice handle) {
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, which, handle));
    return value;
  };
  bitfold_device_info info{};
  size_t memory_bytes = 0;
  check(driver().cuDeviceGetName(info.name, sizeof info.name - 1, handle));
  check(driver().cuDeviceTotalMem(&memory_bytes, handle));
  info.capability = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10 +
                    attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  info.multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  info.shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  info.supported = info.capability >= 80;
  info.memory_bytes = memory_bytes;
  const u64 memory_khz = attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
  info.bandwidth = memory_khz * 1000 * 2 * attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8;
#ifdef BITFOLD_AS_RTX4090
  // The planner then chooses only what Ampere's code can run, and no launch overlaps the one before it.
  info.capability = 89;
  info.multiprocessors = std::min(info.multiprocessors, 128);
  info.shared_bytes = 99 * 1024;
  info.bandwidth = u64(1008) * 1000 * 1000 * 1000;
#endif
  return plan::with_bandwidth(info);
}

Device& device_at(int ordinal) {
  static std::mutex mutex;
  static auto& known = *new std::map<int, Device>;  // never deleted: other threads may outlast the process's exit
  const std::lock_guard lock(mutex);
  if (auto found = known.find(ordinal); found != known.end()) return found->second;
  if (ordinal < 0 || ordinal >= device_count()) {
    throw Error(BITFOLD_NO_DEVICE, "there is no GPU " + std::to_string(ordinal) + ", or no driver new enough for it");
  }
  CUdevice handle;
  check(driver().cuDeviceGet(&handle, ordinal));
  const bitfold_device_info info = describe(handle);
  Device& device = known[ordinal];
  device.handle = handle, device.info = info;
  return device;
}

// The context that torch and the CUDA runtime use too. It is never released, so two threads may both retain it.
CUcontext primary_context(int ordinal) {
  Device& device = device_at(ordinal);
  CUcontext context = device.primary;
  if (context) return context;
  const OutsideCapture allowed;
  check(driver().cuDevicePrimaryCtxRetain(&context, device.handle));
  return device.primary = context;
}

}  // namespace

// A caller's own context on this GPU stays, such as a green one: the null stream means another stream in each context.
DeviceScope::DeviceScope(int device) {
  const CUcontext primary = primary_context(device);
  check(driver().cuCtxGetCurrent(&previous_));
  changed_ = previous_ != primary;
  if (CUdevice current; changed_ && previous_ && driver().cuCtxGetDevice(&current) == CUDA_SUCCESS) {
    changed_ = current != device_at(device).handle;
  }
  if (changed_) check(driver().cuCtxSetCurrent(primary));
}

DeviceScope::~DeviceScope() {
  if (changed_) driver().cuCtxSetCurrent(previous_);
}

const bitfold_device_info& device_info(int device) { return device_at(device).info; }

bool may_overlap(int device, uint32_t flags) {
  static const char* const setting = std::getenv("BITFOLD_OVERLAP");
  static const bool allowed = !setting || std::string_view(setting) != "0";
  return allowed && !(flags & BITFOLD_NO_OVERLAP) && device_info(device).capability >= 90;
}

void queue_copy(void* to, const void* from, size_t bytes, void* stream) {
  if (bytes) check(driver().cuMemcpyAsync(CUdeviceptr(to), CUdeviceptr(from), bytes, CUstream(stream)));
}

void copy_and_wait(void* to, const void* from, size_t bytes, void* stream) {
  queue_copy(to, from, bytes, stream);
  check(driver().cuStreamSynchronize(CUstream(stream)));
}

}  // namespace bitfold::cuda
