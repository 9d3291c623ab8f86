// A libcuda that runs no kernel. It has the signatures of the real cuda.h, prints the calls that matter, and aborts on
// one that the real driver would refuse. FAKE_CUDA_VERSION is the version that it reports.
#include <cuda.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#define REQUIRE(condition) \
  if (!(condition)) std::fprintf(stderr, "%s: not %s\n", __func__, #condition), std::abort()
#define CALL(name, parameters, ...) \
  CUresult name parameters {        \
    __VA_ARGS__;                    \
    return CUDA_SUCCESS;            \
  }
#define IN_CONTEXT(name, parameters, ...) CALL(name, parameters, REQUIRE(!contexts.empty()); __VA_ARGS__)
#define LOG(...) std::fprintf(stderr, __VA_ARGS__)

struct CUctx_st {};
struct CUevent_st {
  bool was_queried = false;
};
struct CUmod_st {
  std::string image;
};
struct CUfunc_st {
  std::string name;
  unsigned shared_bytes = 48 * 1024;
};

static bool started;
static CUctx_st primary;
static thread_local std::vector<CUcontext> contexts;
static thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static int attribute(CUdevice_attribute which) {
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return 9;
  if (which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return 132;
  if (which == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) return 227 * 1024;
  return which == CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
}

CALL(cuGetErrorName, (CUresult, const char** text), *text = "CUDA_ERROR_OUT_OF_MEMORY")
CALL(cuGetErrorString, (CUresult, const char** text), *text = "out of memory")
CALL(cuDriverGetVersion, (int* version), *version = std::atoi(std::getenv("FAKE_CUDA_VERSION")))
CALL(cuInit, (unsigned), started = true)
CALL(cuDeviceGetCount, (int* count), REQUIRE(started); *count = 1)
CALL(cuDeviceGet, (CUdevice * device, int ordinal), *device = ordinal)
CALL(cuDeviceGetName, (char* name, int length, CUdevice), std::snprintf(name, length, "Fake"))
CALL(cuDeviceTotalMem, (size_t* bytes, CUdevice), *bytes = 1 << 30)
CALL(cuDeviceGetAttribute, (int* value, CUdevice_attribute which, CUdevice), *value = attribute(which))
CALL(cuDevicePrimaryCtxRetain, (CUcontext * context, CUdevice), *context = &primary)
CALL(cuCtxGetCurrent, (CUcontext * context), *context = contexts.empty() ? nullptr : contexts.back())
CALL(cuCtxPushCurrent, (CUcontext context), REQUIRE(context == &primary); contexts.push_back(context); LOG("push\n"))
IN_CONTEXT(cuCtxPopCurrent, (CUcontext*), contexts.pop_back(); LOG("pop\n"))
CALL(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode * mode), std::swap(*mode, capture_mode))

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream) {
  REQUIRE(!contexts.empty() && bytes > 0);
  if (bytes > 1 << 30) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = reinterpret_cast<CUdeviceptr>(std::aligned_alloc(256, (bytes + 255) / 256 * 256));
  LOG("allocate\n");
  return CUDA_SUCCESS;
}
CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned flags) {
  REQUIRE(!contexts.empty() && capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED && flags & CU_MEMHOSTALLOC_DEVICEMAP);
  *address = std::memset(std::malloc(bytes), 0xff, bytes);
  return CUDA_SUCCESS;
}
IN_CONTEXT(cuMemHostGetDevicePointer, (CUdeviceptr * address, void* host, unsigned flags), REQUIRE(flags == 0);
           *address = (CUdeviceptr)host)
IN_CONTEXT(cuMemFreeAsync, (CUdeviceptr address, CUstream), std::free((void*)address); LOG("free\n"))
IN_CONTEXT(cuMemsetD8Async, (CUdeviceptr to, unsigned char x, size_t n, CUstream), std::memset((void*)to, x, n))
IN_CONTEXT(cuMemcpyHtoDAsync, (CUdeviceptr to, const void* from, size_t n, CUstream), std::memcpy((void*)to, from, n))
IN_CONTEXT(cuMemcpyDtoDAsync, (CUdeviceptr to, CUdeviceptr from, size_t n, CUstream),
           std::memcpy((void*)to, (void*)from, n))
IN_CONTEXT(cuMemcpyDtoHAsync, (void* to, CUdeviceptr from, size_t n, CUstream), std::memcpy(to, (void*)from, n))
IN_CONTEXT(cuStreamSynchronize, (CUstream), LOG("synchronize\n"))
IN_CONTEXT(cuCtxSynchronize, (), LOG("synchronize all\n"))
IN_CONTEXT(cuEventCreate, (CUevent * event, unsigned), *event = new CUevent_st)
IN_CONTEXT(cuEventRecord, (CUevent, CUstream stream), LOG("record on %zu\n", (size_t)stream))
IN_CONTEXT(cuStreamWaitEvent, (CUstream stream, CUevent, unsigned), LOG("wait on %zu\n", (size_t)stream))
IN_CONTEXT(cuEventDestroy, (CUevent event), delete event)
IN_CONTEXT(cuStreamIsCapturing, (CUstream, CUstreamCaptureStatus* status), *status = CU_STREAM_CAPTURE_STATUS_NONE)

CUresult cuEventQuery(CUevent event) {
  REQUIRE(!contexts.empty() && capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED);
  return std::exchange(event->was_queried, true) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  REQUIRE(!contexts.empty() && capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED && (uintptr_t)image % 8 == 0);
  const uint64_t* header = static_cast<const uint64_t*>(image);
  REQUIRE(uint32_t(header[0]) == 0xba55ed50);
  *module = new CUmod_st{std::string(static_cast<const char*>(image), 16 + header[1])};
  LOG("load %zu bytes\n", (*module)->image.size());
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  REQUIRE(!contexts.empty() && module != nullptr);
  *function = new CUfunc_st{name};
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  REQUIRE(!contexts.empty());
  if (which == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
    REQUIRE(value <= 100);
    return CUDA_SUCCESS;
  }
  REQUIRE(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= 227 * 1024);
  function->shared_bytes = value;
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void* base,
                                const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  REQUIRE(!contexts.empty() && (uintptr_t)map % 64 == 0 && (uintptr_t)base % 16 == 0);
  for (unsigned i = 0; i < rank; ++i) REQUIRE(sizes[i] > 0 && box[i] > 0 && box[i] <= 256 && steps[i] == 1);
  for (unsigned i = 0; i + 1 < rank; ++i) REQUIRE(strides[i] % 16 == 0 && strides[i] >> 40 == 0);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x, unsigned y,
                        unsigned z, unsigned shared_bytes, CUstream stream, void** parameters, void** extra) {
  REQUIRE(!contexts.empty() && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL && parameters[0] && !extra);
  REQUIRE(grid_x && grid_y && grid_z && x && y && z && x * y * z <= 1024 && shared_bytes <= function->shared_bytes);
  LOG("launch on %zu: %s\n", (size_t)stream, function->name.c_str());
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** parameters, void** extra) {
  REQUIRE(c->numAttrs == 1 && c->attrs[0].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
  return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
                        c->sharedMemBytes, c->hStream, parameters, extra);
}

// A graph has one node, which is also its executable.
struct CUgraph_st {
  CUDA_KERNEL_NODE_PARAMS node;
};
IN_CONTEXT(cuGraphCreate, (CUgraph * graph, unsigned), *graph = new CUgraph_st)
IN_CONTEXT(cuGraphAddKernelNode,
           (CUgraphNode * node, CUgraph graph, const CUgraphNode*, size_t, const CUDA_KERNEL_NODE_PARAMS*),
           *node = (CUgraphNode)graph)
IN_CONTEXT(cuGraphInstantiateWithFlags, (CUgraphExec * executable, CUgraph graph, unsigned long long),
           REQUIRE(capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED);
           *executable = (CUgraphExec)graph)
IN_CONTEXT(cuGraphExecKernelNodeSetParams,
           (CUgraphExec executable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* to),
           REQUIRE((void*)executable == node);
           ((CUgraph)node)->node = *to)
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  const CUDA_KERNEL_NODE_PARAMS& k = ((CUgraph)executable)->node;
  return cuLaunchKernel(k.func, k.gridDimX, k.gridDimY, k.gridDimZ, k.blockDimX, k.blockDimY, k.blockDimZ,
                        k.sharedMemBytes, stream, k.kernelParams, k.extra);
}
