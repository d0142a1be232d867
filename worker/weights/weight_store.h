#pragma once

#include <functional>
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

// What comes next for a unit that is being released. kStep is also for an evaluation.
enum class NextUse : uint8_t { kBackward, kMicroBatch, kStep };

// Where a model's weights live between uses: on the device, sharded over ranks, in host memory, or
// both of the last. One thread drives a store, and no call blocks the host of a GPU.
class WeightStore {
 public:
  // The shards start as zeros.
  WeightStore(const std::vector<UnitShape>& units, StoragePlan plan, ops::Device& device,
              World& world);

  const StoragePlan& plan() const { return plan_; }
  const Shard& shard(UnitId unit, Kind kind) const { return units_[unit].shards[kind]; }

  // Calls `fill`, which writes the unit's frozen shards. A shard that is to be packed exists only
  // from this call on.
  void Fill(UnitId unit, const std::function<void()>& fill);

  // Says that a pass in `direction`, 1 or -1, has come to `unit`. Starts bringing that unit and
  // what follows it, and lets go of streamed blocks to make room.
  void Advance(UnitId unit, int direction);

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
    // Whole buffers that are here or on their way.
    bool fetched = false;
    PerKind<Tensor> whole;
    ops::Fence ready;
    // This rank's part of a unit that was resharded to a smaller group.
    PerKind<Tensor> kept;
    // The elements of a frozen buffer that is packed.
    int64_t packed_size = 0;
  };

  bool InWindow(UnitId unit) const;
  void SlideWindow(UnitId unit, int direction);
  void Fetch(UnitId unit);
  void Drop(UnitId unit);

  StoragePlan plan_;
  ops::Device& device_;
  World& world_;
  std::vector<Unit> units_;
  // Packed units take turns here.
  Tensor unpacked_;
  UnitId unpacked_unit_ = -1;
};

}  // namespace ft::weights
