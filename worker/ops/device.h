#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "worker/ops/device_info.h"
#include "worker/ops/ops.h"

namespace ft::ops {

// A point in a stream's work.
struct FencePoint {
  virtual ~FencePoint() = default;
  std::chrono::steady_clock::time_point made = std::chrono::steady_clock::now();
};
using Fence = std::shared_ptr<FencePoint>;

// The streams that run beside the compute stream.
enum class Lane : uint8_t { kFetch, kReduce };

struct MemoryUse {
  int64_t peak_bytes = 0;
  int64_t reserved_bytes = 0;
};

// A device's streams and memory. This class is the CPU, where all work happens at once; CudaDevice
// overrides it. The thread that opened a device drives it.
class Device {
 public:
  virtual ~Device() = default;

  virtual at::Device place() const { return at::kCPU; }
  virtual Ops& ops() { return ops_; }
  Tensor Empty(at::IntArrayRef shape, at::ScalarType type) const;
  // Lets another thread use the device too. Its work is not ordered with the compute stream.
  virtual void Adopt() const {}

  // Runs `work` on a lane, after what the compute stream has been given so far. Whoever lends it a
  // tensor holds that tensor until the compute stream has awaited the fence.
  virtual Fence RunOn(Lane lane, const std::function<void()>& work);
  // Makes the current stream wait. The host does not. A null fence has passed.
  virtual void Await(const Fence& /*fence*/) {}

  // A point on the compute stream that can be timed.
  virtual Fence Mark() { return std::make_shared<FencePoint>(); }
  // Blocks the host until `to` has passed.
  virtual double SecondsBetween(const Fence& from, const Fence& to);
  // Blocks the host until every stream is idle.
  virtual void Synchronize() {}
  // Holds the current stream up.
  virtual void Stall(double seconds);

  // A host tensor that copies to and from the device without blocking.
  virtual Tensor Staging(int64_t size, at::ScalarType type) const;
  // With `on_host`, a tensor of this device whose memory is the host's. Ops reach it over the bus.
  virtual Tensor Zeros(int64_t size, at::ScalarType type, bool on_host) const;

  // What is not yet allocated, by this process or another.
  virtual int64_t FreeBytes() const { return HostMemoryBytes(); }
  virtual void LimitMemory(int64_t /*bytes*/) {}
  // Says that the lasting buffers exist, and that what follows comes and goes in varying sizes.
  virtual void BeginSteps();
  virtual MemoryUse memory() const;
  // From now on, remembers each allocation, and with `stacks` the calls that made it.
  virtual void RecordAllocations(bool /*stacks*/) {}
  // The pickle that PyTorch's memory viewer opens. Empty on a CPU.
  virtual std::string MemorySnapshot() const { return ""; }

  // Records `work` without running it, and returns what runs it. The work must leave every lane
  // awaited. Recordings share their memory, so nothing that one allocates may be used after it.
  virtual std::function<void()> Capture(std::function<void()> work) { return work; }

 private:
  Ops ops_;
};

struct DeviceOptions {
  int threads = 1;
  bool deterministic = false;
};

// `name` is `cpu` or `cuda:N`.
std::unique_ptr<Device> OpenDevice(const std::string& name, const DeviceOptions& options);

}  // namespace ft::ops
