#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ft/v1/jobs.pb.h"

namespace ft::agent {

// The devices that a worker offers. GPUs are found through the driver's management library, so the
// worker holds no CUDA context, and no CUDA fault can reach it.
class Devices {
 public:
  // `wanted` is a list such as `cuda:0,cuda:1`, or `cpu:N` for N CPU ranks. Empty means every GPU
  // that CUDA_VISIBLE_DEVICES shows if `may_use_gpus`, and with none, one CPU device.
  Devices(const std::string& wanted, bool may_use_gpus);
  ~Devices();

  // With each GPU's use as of now.
  std::vector<v1::Device> Describe() const;

  // How many threads a rank may use: OMP_NUM_THREADS, or else its device's share of the cores. A
  // rank that holds no device is brief, and may use them all.
  int ThreadsFor(bool holds_device) const;

 private:
  class Nvml;

  void AddCpus(int count);
  void AddGpu(int index, void* handle);

  std::unique_ptr<Nvml> nvml_;
  std::vector<v1::Device> devices_;
  // NVML's, one for each device. Empty for CPUs.
  std::vector<void*> handles_;
};

}  // namespace ft::agent
