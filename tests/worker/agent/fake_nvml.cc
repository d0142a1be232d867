// The part of libnvidia-ml that ft-worker calls, for a machine with three GPUs.

#include <cstdio>

namespace {

struct Gpu {
  const char* uuid;
  const char* name;
};

constexpr Gpu kGpus[] = {
    {"GPU-aaaa-0", "First"}, {"GPU-bbbb-1", "Second"}, {"GPU-cccc-2", "Third"}};

}  // namespace

extern "C" {

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = 3;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, const Gpu** gpu) {
  *gpu = &kGpus[index];
  return 0;
}

int nvmlDeviceGetName(const Gpu* gpu, char* text, unsigned size) {
  return std::snprintf(text, size, "%s", gpu->name) < 0;
}

int nvmlDeviceGetUUID(const Gpu* gpu, char* text, unsigned size) {
  return std::snprintf(text, size, "%s", gpu->uuid) < 0;
}

int nvmlDeviceGetMemoryInfo(const Gpu* /*gpu*/, unsigned long long* total_free_used) {
  total_free_used[0] = 80;
  total_free_used[1] = 50;
  total_free_used[2] = 30;
  return 0;
}

int nvmlDeviceGetUtilizationRates(const Gpu* /*gpu*/, unsigned* gpu_and_memory) {
  gpu_and_memory[0] = 75;
  return 0;
}
}
