// Preloaded, this library shows one card to a CUDA 13 build of torch as DEVICES devices.
//
// Each has its own index, allocator and default stream, so torch takes its paths between devices.
// They share the card's context and memory, so a pointer to another's memory does not fault.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICE_TO_DEVICE = 3 };

static __thread int current;
static void *default_streams[DEVICES];

static void *(*real_dlsym(void))(void *, const char *) {
  static void *found;
  return found ? found : (found = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5"));
}

static void *find(const char *library, const char *name) {
  void *handle = dlopen(library, RTLD_LAZY), *found = handle ? real_dlsym()(handle, name) : NULL;
  if (!found) {
    fprintf(stderr, "virtual devices need %s from %s\n", name, library);
    abort();
  }
  return found;
}

// This is the library's own function, with the type of ours.
#define REAL(library, name)                        \
  ({                                               \
    static __typeof__(name) *found;                \
    found ? found : (found = find(library, #name)); \
  })
#define RUNTIME(name) REAL("libcudart.so.13", name)
#define DRIVER(name) REAL("libcuda.so.1", name)
#define NVML(name) REAL("libnvidia-ml.so.1", name)

int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind, void *stream);
int cudaStreamCreate(void **stream);

int cudaGetDeviceCount(int *count) {
  int error = RUNTIME(cudaGetDeviceCount)(count);
  if (!error && *count) *count = DEVICES;
  return error;
}

int cudaGetDevice(int *device) {
  int error = RUNTIME(cudaGetDevice)(device);
  if (!error) *device = current;
  return error;
}

int cudaSetDevice(int device) {
  if (device < 0 || device >= DEVICES) return RUNTIME(cudaSetDevice)(-1);
  current = device;
  return RUNTIME(cudaSetDevice)(0);
}

int cudaGetDeviceProperties(void *properties, int device) {
  return RUNTIME(cudaGetDeviceProperties)(properties, 0);
}

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  return RUNTIME(cudaDeviceGetAttribute)(value, attribute, 0);
}

// Devices 0 and 1 are no peers, as consumer cards are not. The other pairs are.
int cudaDeviceCanAccessPeer(int *can, int device, int peer) {
  *can = device != peer && device + peer != 1;
  return 0;
}

int cudaDeviceEnablePeerAccess(int peer, unsigned flags) { return 0; }

int cudaMemcpyPeerAsync(void *to, int target, const void *from, int source, size_t size,
                        void *stream) {
  return RUNTIME(cudaMemcpyAsync)(to, from, size, DEVICE_TO_DEVICE, stream);
}

int cuDeviceGet(int *device, int ordinal) { return DRIVER(cuDeviceGet)(device, 0); }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  return DRIVER(cuDeviceGetAttribute)(value, attribute, 0);
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
  return DRIVER(cuDevicePrimaryCtxRetain)(context, 0);
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  return DRIVER(cuDevicePrimaryCtxGetState)(0, flags, active);
}

int nvmlDeviceGetCount_v2(unsigned *count) {
  int error = NVML(nvmlDeviceGetCount_v2)(count);
  if (!error && *count) *count = DEVICES;
  return error;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
  return NVML(nvmlDeviceGetHandleByIndex_v2)(0, handle);
}

// torch and ctypes look the driver's and NVML's functions up by name.
void *dlsym(void *handle, const char *name) {
#define OURS(function) \
  if (!strcmp(name, #function)) return function;
  OURS(cuDeviceGet)
  OURS(cuDeviceGetAttribute)
  OURS(cuDevicePrimaryCtxRetain)
  OURS(cuDevicePrimaryCtxGetState)
  OURS(nvmlDeviceGetCount_v2)
  OURS(nvmlDeviceGetHandleByIndex_v2)
  return real_dlsym()(handle, name);  // as a tail call, so that RTLD_NEXT sees the real caller
}

// These streams wait for the null stream, on which bitsandbytes quantizes, but not for each other.
static void make_default_streams(void) {
  for (int device = 0; device < DEVICES; ++device) {
    if (RUNTIME(cudaStreamCreate)(&default_streams[device])) abort();
  }
}

void set_default_stream(int device, void *stream) { default_streams[device] = stream; }

// This is c10::cuda::CUDAStream::stream(). The object's second byte is its device's index.
void *_ZNK3c104cuda10CUDAStream6streamEv(const signed char *self) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  void *stream = REAL("libc10_cuda.so", _ZNK3c104cuda10CUDAStream6streamEv)(self);
  if (stream) return stream;
  pthread_once(&once, make_default_streams);
  return default_streams[self[1] < 0 ? current : self[1]];
}
