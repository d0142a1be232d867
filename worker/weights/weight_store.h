#pragma once

#include <vector>

#include "worker/weights/units.h"
#include "worker/weights/world.h"

namespace ft::weights {

// This rank's part of a buffer.
struct Shard {
  Tensor data;
  // Where it starts in the whole buffer.
  int64_t first = 0;
  // Of the ranks that hold this same part, only one writes it to disk.
  bool primary = true;
};

// What comes next for a unit that is being released.
enum class NextUse : uint8_t {
  kBackward,
  // After its backward pass.
  kMicroBatch,
  kStep,
  // After a forward pass that has no backward pass.
  kForward,
};

// Where a model's weights live between uses: on the device, sharded over ranks, in host memory, or
// both of the last. One thread drives a store, and no call blocks the host of a GPU.
class WeightStore {
 public:
  // The shards start as zeros.
  WeightStore(const std::vector<UnitShape>& units, StoragePlan plan, ops::Device& device,
              World& world);

  const StoragePlan& plan() const { return plan_; }
  const Shard& shard(UnitId unit, Kind kind) const { return units_[unit].shards[kind]; }

  // Starts bringing the first unit after `unit` that is not resident. `direction` is 1 or -1.
  void PrefetchAfter(UnitId unit, int direction);

  // The unit's whole buffers, valid on the compute stream until it is released. A caller that only
  // `looks_up` a few rows gets them where they are, even in host memory, if they are whole there.
  PerKind<Tensor> Acquire(UnitId unit, bool looks_up = false);
  void Release(UnitId unit, NextUse next);

  // Lets go of every copy of trained weights. The optimizer changes the shards only after this.
  void ReleaseTrained();

 private:
  struct Unit {
    PerKind<Shard> shards;
    bool resident = true;
    bool streamed = false;
    // Streaming has room for two units. Those that it brought last are the first that the pass in
    // the other direction needs.
    bool ends_forward = false;
    bool ends_backward = false;
    // Whole buffers that are here or on their way.
    bool fetched = false;
    PerKind<Tensor> whole;
    ops::Fence ready;
    // This rank's part of a unit that was resharded to a smaller group.
    PerKind<Tensor> kept;
  };

  void Fetch(UnitId unit);
  void Drop(UnitId unit);

  StoragePlan plan_;
  ops::Device& device_;
  World& world_;
  std::vector<Unit> units_;
};

}  // namespace ft::weights
