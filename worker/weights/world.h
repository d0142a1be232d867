#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "worker/ops/device.h"

namespace ft::weights {

using at::Tensor;

// Some ranks that exchange device tensors: over NCCL on GPUs, and Gloo on CPUs. Calls are ordered
// on the current stream. This class is a group of one, which has nothing to exchange.
class Group {
 public:
  explicit Group(int rank = 0, int size = 1) : rank_(rank), size_(size) {}
  virtual ~Group() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  virtual void AllGather(const Tensor& whole, const Tensor& part) {
    whole.copy_(part, /*non_blocking=*/true);
  }
  virtual void ReduceScatter(const Tensor& part, const Tensor& whole) { part.copy_(whole); }
  virtual void Sum(const Tensor& /*tensor*/) {}

 private:
  int rank_;
  int size_;
};

// How the ranks find each other: through `file` if there is one, and otherwise at `host`.
struct Rendezvous {
  int rank = 0;
  int ranks = 1;
  // The ranks then listen on loopback only.
  bool one_machine = true;
  std::filesystem::path file;
  std::string host;
  int port = 0;
  // The launcher serves the store, and rank 0 need not.
  bool served = false;
  // Tells this start's keys from an earlier one's in the launcher's store.
  std::string generation;
};

// All of a job's ranks. Every rank must make the same calls in the same order. No call times out
// within a day: a slow rank is waited for, and a dead one is for the supervisor to notice.
class World {
 public:
  World(const Rendezvous& rendezvous, ops::Device& device);
  ~World();

  int rank() const { return rendezvous_.rank; }
  int size() const { return rendezvous_.ranks; }

  // The `size` ranks, `stride` apart, that this rank is among.
  Group& Among(int size, int stride = 1);
  Group& All() { return Among(size()); }

  // Host numbers, element by element over all ranks. These block the host.
  std::vector<int64_t> Max(std::vector<int64_t> values);
  // Wraps around, so it can add hashes.
  int64_t Sum(int64_t value);
  void Barrier() { Max({0}); }

 private:
  struct Links;

  Rendezvous rendezvous_;
  ops::Device& device_;
  std::unique_ptr<Links> links_;
  std::map<std::pair<int, int>, std::unique_ptr<Group>> groups_;
};

}  // namespace ft::weights
