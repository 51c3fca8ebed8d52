// Stands in for NVIDIA's driver, with two GPUs whose memory is the host's. It runs no kernel, prints what it is asked,
// and writes each fatbin to the working folder. Variables that start with MOCK_ change its answers.
#include <cuda.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <utility>

struct CUctx_st {
  int device;
};

struct CUlib_st {
  int number;
};

struct CUkern_st {
  int library;
  std::string name;
  int shared_limit[2] = {48 * 1024, 48 * 1024};
};

namespace {

CUctx_st contexts[] = {{0}, {1}};
thread_local CUcontext current, last_launched_in;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
bool initialised;

int setting(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value ? std::atoi(value) : otherwise;
}

CUresult say(const char* format, ...) {
  char line[2048];
  va_list values;
  va_start(values, format);
  std::vsnprintf(line, sizeof line, format, values);
  va_end(values);
  std::printf("%s\n", line);
  std::fflush(stdout);
  return CUDA_SUCCESS;
}

// As strict as a driver could be while some thread captures a graph.
bool spoils_capture() { return capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED; }

}  // namespace

CUresult cuDriverGetVersion(int* version) { return *version = setting("MOCK_VERSION", CUDA_VERSION), CUDA_SUCCESS; }

CUresult cuInit(unsigned) { return initialised = true, say("init"); }

CUresult cuGetErrorString(CUresult, const char** text) { return *text = "the mock's error", CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int* count) { return *count = 2, initialised ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED; }

CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }

CUresult cuDeviceGetName(char* name, int size, CUdevice) { return std::snprintf(name, size, "Mock"), CUDA_SUCCESS; }

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice) { return *bytes = size_t(80) << 30, CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  const int capability = setting("MOCK_CAPABILITY", 90);
  const std::map<CUdevice_attribute, int> answers = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, capability / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, capability % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 48},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 227 * 1024},
      {CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, setting("MOCK_MEMORY_KHZ", 10'000'000)},
      {CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, 256}};
  return *value = answers.at(which), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = &contexts[device], say("retain %d", device);
}

CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current, CUDA_SUCCESS; }

CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }

CUresult cuCtxGetDevice(CUdevice* device) {
  return current ? (*device = current->device, CUDA_SUCCESS) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned, CUlibraryOption*,
                           void**, unsigned) {
  static int attempts, loaded;
  if (attempts++ < setting("MOCK_FAILED_LOADS", 0)) return CUDA_ERROR_OUT_OF_MEMORY;
  if (spoils_capture()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  const auto* header = static_cast<const cuuint64_t*>(image);
  if (cuuint64_t(image) % 8 || cuuint32_t(header[0]) != 0xBA55ED50) return CUDA_ERROR_INVALID_IMAGE;
  *library = new CUlib_st{loaded++};
  std::FILE* file = std::fopen((std::to_string((*library)->number) + ".fatbin").c_str(), "wb");
  std::fwrite(image, 1, (header[0] >> 48) + header[1], file);
  std::fclose(file);
  return say("load %d", (*library)->number);
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  return *kernel = new CUkern_st{library->number, name}, say("find %d %s", library->number, name);
}

CUresult cuKernelGetFunction(CUfunction*, CUkernel) {
  return spoils_capture() ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute, CUfunction) { return *value = 0, CUDA_SUCCESS; }

CUresult cuKernelSetAttribute(CUfunction_attribute, int bytes, CUkernel kernel, CUdevice device) {
  return kernel->shared_limit[device] = bytes, say("enlarge %d %s %d", device, kernel->name.c_str(), bytes);
}

extern "C" int mock_last_launch_was_primary() { return last_launched_in == &contexts[last_launched_in->device]; }

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void**, void**) {
  last_launched_in = current;
  const auto& kernel = *reinterpret_cast<CUkernel>(function);
  if (!current) return CUDA_ERROR_INVALID_CONTEXT;
  if (!spoils_capture()) return CUDA_ERROR_ILLEGAL_STATE;  // the thread's mode was not put back
  if (int(config->sharedMemBytes) > kernel.shared_limit[current->device]) return CUDA_ERROR_INVALID_VALUE;
  unsigned overlap = 0, cluster = 1;
  for (const CUlaunchAttribute* it = config->attrs; it != config->attrs + config->numAttrs; ++it) {
    if (it->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) cluster = it->value.clusterDim.x;
    if (it->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      overlap = it->value.programmaticStreamSerializationAllowed;
    }
  }
  return say("launch %d %s %u %u %u %u,%u,%u %u,%u,%u %u", current->device, kernel.name.c_str(),
             unsigned(size_t(config->hStream)), overlap, cluster, config->gridDimX, config->gridDimY, config->gridDimZ,
             config->blockDimX, config->blockDimY, config->blockDimZ, config->sharedMemBytes);
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t, void*, const cuuint64_t*,
                                const cuuint64_t*, const cuuint32_t*, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return cuuint64_t(map) % 64 ? CUDA_ERROR_INVALID_VALUE : (*map = {}, CUDA_SUCCESS);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) {
  return std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes), CUDA_SUCCESS;
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* rows, CUstream stream) {
  for (size_t i = 0; i < rows->Height; ++i) {
    cuMemcpyAsync(CUdeviceptr(rows->dstHost) + i * rows->dstPitch, rows->srcDevice + i * rows->srcPitch,
                  rows->WidthInBytes, stream);
  }
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream) {
  return std::memset(reinterpret_cast<void*>(to), value, bytes), CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream) { return CUDA_SUCCESS; }
