// The CUDA runtime, driver and NVML calls that PyTorch makes, for one card whose memory is the
// host's. Work is done at once; each stream only keeps the time at which a card would have finished.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "card.h"

namespace {

constexpr int64_t kContext = 300 << 20;
constexpr double kMalloc = 100e-6, kQuery = 20e-6, kSync = 10e-6;
constexpr char kName[] = "Softcard", kUuid[] = "GPU-50505050-5050-5050-5050-505050505050";

using Lock = std::lock_guard<std::recursive_mutex>;
struct State {
  Card card;
  std::recursive_mutex mutex;
  std::map<const char*, size_t> device, pinned;
  std::map<void*, double> streams;
  double engines[2] = {};  // one copy at a time in each direction
  bool has_context = false;
  int64_t most_used = 0;  // by the pool behind cudaMallocAsync
};
State& state = *new State;  // never destroyed: tensors are freed during exit
Card& card = state.card;
thread_local cudaError_t last = cudaSuccess;

cudaError_t fail(cudaError_t error) { return last = error; }
cudaError_t health() { return card.lost ? cudaErrorAssert : cudaSuccess; }
int64_t ours() { return state.has_context ? kContext + card.used : 0; }
int64_t spare() { return std::max<int64_t>(card.total - card.others - card.display - ours(), 0); }
double& when(cudaEvent_t event) { return *reinterpret_cast<double*>(event); }

void* map(size_t size) {
  void* block = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (!card.hollow) madvise(block, size, MADV_HUGEPAGE);  // page faults would take much of a test's time
  return block;
}

bool holds(const std::map<const char*, size_t>& blocks, const void* pointer) {
  auto* byte = static_cast<const char*>(pointer);
  auto next = blocks.upper_bound(byte);
  return next != blocks.begin() && byte < std::prev(next)->first + std::prev(next)->second;
}

bool take(size_t size) {
  state.has_context = true;
  card.waited += kMalloc;
  if (static_cast<int64_t>(size) > spare()) return ++card.refusals, false;
  return card.used += size, ++card.mallocs, true;
}

cudaError_t wait_until(double time) {
  ++card.syncs;
  card.waited += std::max(time - softcard_clock(), 0.0) + kSync;
  return health();
}

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

#define LOCKED Lock lock(state.mutex)

extern "C" {

// What the kernels and Python call.

Card* softcard() { return &card; }

double softcard_clock() {
  timespec now;
  clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec - card.hidden + card.waited;
}

bool softcard_is_pinned(const void* pointer) {
  LOCKED;
  return holds(state.pinned, pointer);
}

void softcard_launch(void* stream, double seconds) {
  LOCKED;
  ++card.launches;
  state.streams[stream] = std::max(state.streams[stream], softcard_clock()) + seconds;
}

void softcard_sync(void* stream) {
  LOCKED;
  wait_until(state.streams[stream]);
}

void softcard_transfer(void* stream, const void* host, int64_t bytes, bool to_host, bool blocking) {
  LOCKED;
  bool pinned = holds(state.pinned, host);
  (to_host ? card.bytes_to_host : card.bytes_to_device) += bytes;
  double start = std::max({state.streams[stream], state.engines[to_host], softcard_clock()});
  double end = start + bytes / (pinned ? card.pinned_rate : card.pageable_rate);
  state.streams[stream] = state.engines[to_host] = end;
  if (blocking || (!pinned && (to_host || bytes > 65536))) wait_until(end);
}

// The runtime: the device.

cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int* index) { return *index = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int index) { return index ? fail(cudaErrorInvalidDevice) : cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return *value = 0, cudaSuccess; }
cudaError_t cudaPeekAtLastError() { return card.lost ? cudaErrorAssert : last; }

cudaError_t cudaGetLastError() {
  cudaError_t error = cudaPeekAtLastError();
  return last = cudaSuccess, error;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int size, int) {
  return strncpy(id, "0000:00:00.0", size), cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) {
  *p = {};
  strcpy(p->name, kName);
  memset(&p->uuid, 0x50, sizeof p->uuid);
  p->totalGlobalMem = card.total;
  p->major = 8, p->minor = 6, p->multiProcessorCount = 28, p->warpSize = 32;
  p->maxThreadsPerBlock = 1024, p->maxThreadsPerMultiProcessor = 1536;
  p->sharedMemPerBlock = 48 << 10;
  return cudaSuccess;
}

// Every operator is served by kernels.cpp, so a real launch means that one was missed.
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return fail(cudaErrorNotSupported);
}
cudaError_t __cudaLaunchKernel() { return fail(cudaErrorNotSupported); }

// The runtime: memory.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  LOCKED;
  state.has_context = true, ++card.queries, card.waited += kQuery;
  return *free = spare(), *total = card.total, health();
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  LOCKED;
  if (!take(size)) return card.spills ? cudaHostAlloc(pointer, size, 0) : fail(cudaErrorMemoryAllocation);
  state.device[static_cast<char*>(*pointer = map(size))] = size;
  return health();
}

cudaError_t cudaFree(void* pointer) {
  LOCKED;
  if (auto block = state.device.extract(static_cast<char*>(pointer))) {
    munmap(pointer, block.mapped());
    card.used -= block.mapped(), card.waited += kMalloc;
    cudaDeviceSynchronize();
  } else if (pointer) {
    cudaFreeHost(pointer);
  }
  return cudaSuccess;
}

// The pool behind `backend:cudaMallocAsync`. Unlike a real one, it keeps nothing in reserve.

cudaError_t cudaDeviceGetDefaultMemPool(cudaMemPool_t* pool, int) { return *pool = nullptr, cudaSuccess; }
cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, size_t) { return cudaSuccess; }
cudaError_t cudaDeviceSetGraphMemAttribute(int, cudaGraphMemAttributeType, void*) { return cudaSuccess; }

cudaError_t cudaDeviceGetGraphMemAttribute(int, cudaGraphMemAttributeType, void* value) {
  return *static_cast<uint64_t*>(value) = 0, cudaSuccess;
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t) { return cudaFree(pointer); }

cudaError_t cudaMallocAsync(void** pointer, size_t size, cudaStream_t) {
  LOCKED;
  cudaError_t error = cudaMalloc(pointer, size);
  return state.most_used = std::max(state.most_used, card.used), error;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr which, void*) {
  if (which == cudaMemPoolAttrUsedMemHigh) state.most_used = card.used;
  return cudaSuccess;
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t, cudaMemPoolAttr which, void* value) {
  bool is_peak = which == cudaMemPoolAttrUsedMemHigh || which == cudaMemPoolAttrReservedMemHigh;
  return *static_cast<uint64_t*>(value) = is_peak ? state.most_used : card.used, cudaSuccess;
}

cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned) {
  LOCKED;
  state.pinned[static_cast<char*>(pointer)] = size, card.pinned += size;
  card.waited += size / 2e9;  // locking pages is slow
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* pointer) {
  LOCKED;
  if (auto block = state.pinned.extract(static_cast<char*>(pointer))) card.pinned -= block.mapped();
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  return cudaHostRegister(*pointer = map(size), size, 0);
}

cudaError_t cudaFreeHost(void* pointer) {
  LOCKED;
  munmap(pointer, state.pinned[static_cast<char*>(pointer)]);
  return cudaHostUnregister(pointer);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  LOCKED;
  *found = {};
  if (holds(state.pinned, pointer)) found->type = cudaMemoryTypeHost;
  if (holds(state.device, pointer)) found->type = cudaMemoryTypeDevice;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  if (!card.hollow || size <= (1 << 22)) memmove(to, from, size);
  if (kind == cudaMemcpyDeviceToHost) softcard_transfer(stream, to, size, true, false);
  if (kind == cudaMemcpyHostToDevice) softcard_transfer(stream, from, size, false, false);
  return health();
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t) {
  return memset(to, value, size), health();
}

// The runtime: streams and events.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) {
  return *least = 0, *most = -3, cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return *stream = reinterpret_cast<cudaStream_t>(new double), cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return *priority = 0, cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return softcard_sync(stream), health(); }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                     cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  LOCKED;
  return state.streams[stream] <= softcard_clock() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  LOCKED;
  return state.streams[stream] = std::max(state.streams[stream], when(event)), cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  LOCKED;
  double end = 0;
  for (auto [stream, time] : state.streams) end = std::max(end, time);
  return wait_until(end);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return *event = reinterpret_cast<cudaEvent_t>(new double{}), cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete &when(event), cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  LOCKED;
  return when(event) = std::max(state.streams[stream], softcard_clock()), cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return when(event) <= softcard_clock() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  LOCKED;
  return wait_until(when(event));
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return *milliseconds = 1e3 * (when(end) - when(start)), cudaSuccess;
}

// The driver: contexts, and the virtual memory behind `expandable_segments`.

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** found, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* own = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  *found = own ? own : reinterpret_cast<void*>(unsupported);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) { return *value = 0, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "not on a softcard", CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = reinterpret_cast<CUcontext>(&card), CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  return *flags = 0, *active = state.has_context, CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* size, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  return *size = 2 << 20, CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t, CUdeviceptr, unsigned long long) {
  return *address = reinterpret_cast<CUdeviceptr>(map(size)), CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  return munmap(reinterpret_cast<void*>(address), size), CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp*, unsigned long long) {
  LOCKED;
  return *handle = size, take(size) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  LOCKED;
  return card.used -= handle, CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr, size_t, size_t, CUmemGenericAllocationHandle, unsigned long long) { return CUDA_SUCCESS; }
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc*, size_t) { return CUDA_SUCCESS; }

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  return madvise(reinterpret_cast<void*>(address), size, MADV_DONTNEED), CUDA_SUCCESS;
}

// NVML. 0 is success, and 7 says that the caller's array is too short.

struct NvmlProcess {
  unsigned pid;
  unsigned long long used;
  unsigned instance, compute_instance;
};

int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlInitWithFlags(unsigned) { return 0; }
int nvmlShutdown() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { return *count = 1, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned, void** handle) { return *handle = &card, 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** handle) { return *handle = &card, 0; }
int nvmlDeviceGetName(void*, char* text, unsigned size) { return strncpy(text, kName, size), 0; }
int nvmlDeviceGetUUID(void*, char* text, unsigned size) { return strncpy(text, kUuid, size), 0; }
int nvmlSystemGetDriverVersion(char* text, unsigned size) { return strncpy(text, "580.00", size), 0; }

int nvmlDeviceGetGraphicsRunningProcesses_v3(void*, unsigned* count, NvmlProcess* found) {
  unsigned room = *count;
  *count = card.display > 0;
  if (room < *count) return 7;
  if (card.display) *found = {1, static_cast<unsigned long long>(card.display)};
  return 0;
}

int nvmlDeviceGetMemoryInfo(void*, unsigned long long* bytes) {
  return bytes[0] = card.total, bytes[1] = spare(), bytes[2] = card.total - spare(), 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void*, unsigned* count, NvmlProcess* found) {
  unsigned room = *count;
  *count = (ours() > 0) + (card.others > 0);
  if (room < *count) return 7;
  if (ours()) *found++ = {static_cast<unsigned>(getpid()), static_cast<unsigned long long>(ours())};
  if (card.others) *found = {static_cast<unsigned>(getppid()), static_cast<unsigned long long>(card.others)};
  return 0;
}

// PyTorch insists on finding these, and does without them.
int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) { return *count = 0, 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return 3; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return 3; }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return *version = CUDART_VERSION, 0; }
int nvmlDeviceGetGpuFabricInfoV() { return 3; }

}  // extern "C"
