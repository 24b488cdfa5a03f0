// Gives a group of processes a slice of a real GPU, so that memory tests can share a large card. What the driver says
// that they use, contexts and kernels included, counts against SLICED_GPU_BYTES. It needs CUDA 13 and a single card.
// Only the runtime's cudaMalloc is refused: expandable segments and the libraries' own allocations can pass the limit.
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <string>

namespace {

constexpr int kOutOfMemory = 2;
struct Process { unsigned pid; unsigned long long used; unsigned instance[2]; };

template <class F> F* find(const char* library, const char* name) {
  return reinterpret_cast<F*>(dlsym(dlopen(library, RTLD_LAZY), name));
}

bool is_member(unsigned pid) {
  std::string wanted = std::string("SLICED_GPU_NAME=") + getenv("SLICED_GPU_NAME"), entry;
  std::ifstream environment("/proc/" + std::to_string(pid) + "/environ");
  while (std::getline(environment, entry, '\0')) if (entry == wanted) return true;
  return false;
}

size_t room() {
  static auto start = find<int()>("libnvidia-ml.so.1", "nvmlInit_v2");
  static auto handle = find<int(unsigned, void**)>("libnvidia-ml.so.1", "nvmlDeviceGetHandleByIndex_v2");
  static auto list = find<int(void*, unsigned*, Process*)>("libnvidia-ml.so.1", "nvmlDeviceGetComputeRunningProcesses_v3");
  static void* device = nullptr;
  if (!device && (start() || handle(0, &device))) abort();
  Process processes[256];
  unsigned count = 256;
  if (list(device, &count, processes)) abort();
  long long left = atoll(getenv("SLICED_GPU_BYTES"));
  for (unsigned i = 0; i < count; i++) if (is_member(processes[i].pid)) left -= processes[i].used;
  return left > 0 ? left : 0;
}
}  // namespace

extern "C" int cudaMemGetInfo(size_t* free, size_t* total) {
  static auto real = find<int(size_t*, size_t*)>("libcudart.so.13", "cudaMemGetInfo");
  int status = real(free, total);
  if (!status) *free = std::min(*free, room());
  return status;
}

extern "C" int cudaMalloc(void** out, size_t bytes) {
  static auto real = find<int(void**, size_t)>("libcudart.so.13", "cudaMalloc");
  return bytes > room() ? kOutOfMemory : real(out, bytes);
}
