// A stand-in for libcuda with two devices, which launches on the emulated grid. It is compiled
// against NVIDIA's cuda.h, so its symbols and signatures are the real ones, and it enforces the
// rules that the header gives for contexts.
#include <cuda.h>

#include <deque>
#include <mutex>
#include <string>
#include <vector>

#include "emulated_grid.h"

struct CUctx_st {
  CUdevice device;
  unsigned long long id;
};
struct CUstream_st {
  CUcontext context;
};
struct CUmod_st {
  unsigned long long context_id;
};
struct CUfunc_st {
  unsigned long long context_id;
  Kernel kernel;
};

namespace {

// Handles differ from ordinals, so that mixing them up shows.
constexpr CUdevice kFirstDevice = 100;

struct State {
  bool initialised = false;
  unsigned long long next_id = 2;
  std::deque<CUctx_st> contexts = {{kFirstDevice, 0}, {kFirstDevice + 1, 1}};
  std::deque<CUstream_st> streams;
  std::deque<CUmod_st> modules;
  std::deque<CUfunc_st> functions;
  std::string failing, ignored_kernel;
  int failure = 0;
  long long launches = 0;
  CUcontext last_context = nullptr;
  CUstream last_stream = nullptr;
} state;
std::mutex mutex;
thread_local std::vector<CUcontext> stack;

}  // namespace

#define ENTER                                                                 \
  const std::lock_guard<std::mutex> lock(mutex);                              \
  if (state.failing == __func__) return static_cast<CUresult>(state.failure); \
  if (!state.initialised && std::string(__func__) != "cuInit") return CUDA_ERROR_NOT_INITIALIZED
#define NEED_CONTEXT \
  if (stack.empty()) return CUDA_ERROR_INVALID_CONTEXT

CUresult cuInit(unsigned flags) {
  ENTER;
  state.initialised = true;
  return flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_INVALID_VALUE ? "CUDA_ERROR_INVALID_VALUE" : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  ENTER;
  if (ordinal != 0 && ordinal != 1) return CUDA_ERROR_INVALID_DEVICE;
  *device = kFirstDevice + ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER;
  if (device != kFirstDevice && device != kFirstDevice + 1) return CUDA_ERROR_INVALID_DEVICE;
  *context = &state.contexts[device - kFirstDevice];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  ENTER;
  *context = stack.empty() ? nullptr : stack.back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  ENTER;
  NEED_CONTEXT;
  *device = stack.back()->device;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  ENTER;
  *id = context->id;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ENTER;
  if (!context) return CUDA_ERROR_INVALID_VALUE;
  stack.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  ENTER;
  NEED_CONTEXT;
  *context = stack.back();
  stack.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  ENTER;
  if (!stream) NEED_CONTEXT;
  *context = stream ? stream->context : stack.back();
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  ENTER;
  NEED_CONTEXT;
  if (std::memcmp(image, "\177ELF", 4) != 0) return CUDA_ERROR_INVALID_IMAGE;
  *module = &state.modules.emplace_back(CUmod_st{stack.back()->id});
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER;
  for (const NamedKernel& named : kernels) {
    if (std::strcmp(named.name, name) != 0) continue;
    const Kernel kernel = state.ignored_kernel == name ? +[](const void*) {} : named.kernel;
    *function = &state.functions.emplace_back(CUfunc_st{module->context_id, kernel});
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  ENTER;
  NEED_CONTEXT;
  if (function->context_id != stack.back()->id) return CUDA_ERROR_INVALID_HANDLE;
  if (stream && stream->context != stack.back()) return CUDA_ERROR_INVALID_HANDLE;
  if (grid_x < 1 || grid_x > 0x7fffffff || block_x < 1 || block_x > 1024 || grid_y != 1 ||
      grid_z != 1 || block_y != 1 || block_z != 1 || shared_bytes || !parameters || extra) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  ++state.launches;
  state.last_context = stack.back();
  state.last_stream = stream;
  run_grid(function->kernel, grid_x, block_x, parameters[0]);
  return CUDA_SUCCESS;
}

// What the tests steer and read.
extern "C" {

void reset() {
  state = State();
  stack.clear();
}
void fail(const char* name, int code) {
  state.failing = name;
  state.failure = code;
}
void ignore_launches_of(const char* kernel) { state.ignored_kernel = kernel; }

CUcontext primary_context(int ordinal) { return &state.contexts[ordinal]; }
CUcontext new_context(int ordinal) {
  return &state.contexts.emplace_back(CUctx_st{kFirstDevice + ordinal, state.next_id++});
}
void recreate_at_same_address(CUcontext context) { context->id = state.next_id++; }
CUstream new_stream(CUcontext context) { return &state.streams.emplace_back(CUstream_st{context}); }
void make_current(CUcontext context) { stack.assign(1, context); }

CUcontext current_context() { return stack.empty() ? nullptr : stack.back(); }
CUcontext last_context() { return state.last_context; }
CUstream last_stream() { return state.last_stream; }
int launches() { return static_cast<int>(state.launches); }
int modules_loaded() { return static_cast<int>(state.modules.size()); }

// One block of a grid too large to run whole.
void run_one_block(int dtype, unsigned block, unsigned blocks, unsigned threads,
                   const void* argument) {
  run_block(kernels[dtype].kernel, block, blocks, threads, argument);
}
}
