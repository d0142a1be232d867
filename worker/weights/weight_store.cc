#include "worker/weights/weight_store.h"

#include <span>

#include "worker/observe/span.h"

namespace ft::weights {

WeightStore::WeightStore(const std::vector<UnitShape>& units, StoragePlan plan, ops::Device& device,
                         World& world)
    : plan_(std::move(plan)), device_(device), world_(world), units_(units.size()) {
  for (UnitId id = 0; id < std::ssize(units); ++id) {
    for (const Kind kind : kKinds) {
      const Placement& placement = plan_.Of(id, kind);
      const int64_t size = placement.ShardSize(units[id].buffers[kind].size);
      if (size == 0) continue;
      units_[id].shards[kind] = {
          .data = device.Zeros(size, TypeOfKind(kind, plan_.compute_type), placement.on_host),
          .first = world.rank() % placement.shards * size,
          .primary = world.rank() < placement.shards};
      units_[id].resident &= placement.resident();
      units_[id].streamed |= placement.on_host;
    }
  }
  std::vector<Unit*> blocks;
  for (Unit& unit : std::span(units_).subspan(1, units_.size() - 2)) {
    if (unit.streamed && plan_.prefetch && !plan_.trained.on_host) blocks.push_back(&unit);
  }
  for (size_t i = 0; i < std::min<size_t>(2, blocks.size()); ++i) {
    blocks[i]->ends_backward = true;
    // A streamed head takes one of the two places.
    blocks[blocks.size() - 1 - i]->ends_forward = i == 0 || !units_.back().streamed;
  }
}

// The buffers belong to the compute stream. The lane starts after the work that last used their
// memory, and Drop waits for the lane, so they never need record_stream.
void WeightStore::Fetch(UnitId id) {
  Unit& unit = units_[id];
  if (unit.resident || unit.fetched) return;
  const observe::Span span("fetch", id);
  for (const Kind kind : kKinds) {
    const Tensor& part = unit.shards[kind].data;
    if (!part.defined() || plan_.Of(id, kind).resident()) continue;
    unit.whole[kind] =
        device_.Empty({part.numel() * plan_.Of(id, kind).shards}, part.scalar_type());
  }
  unit.ready = device_.RunOn(ops::Lane::kFetch, [&] {
    for (const Kind kind : kKinds) {
      if (!unit.whole[kind].defined()) continue;
      if (unit.kept[kind].defined()) {
        world_.Among(plan_.ranks_after_forward).AllGather(unit.whole[kind], unit.kept[kind]);
        continue;
      }
      const Placement& placement = plan_.Of(id, kind);
      Tensor part = unit.shards[kind].data;
      if (placement.on_host) {
        part = unit.whole[kind]
                   .narrow(0, unit.shards[kind].first, part.numel())
                   .copy_(part, /*non_blocking=*/true);
      }
      world_.Among(placement.shards).AllGather(unit.whole[kind], part);
    }
  });
  unit.fetched = true;
}

void WeightStore::PrefetchAfter(UnitId unit, int direction) {
  if (!plan_.prefetch) return;
  // The backward pass needs no weights of the embedding.
  for (unit += direction; unit > 0 && unit < std::ssize(units_); unit += direction) {
    if (units_[unit].resident) continue;
    Fetch(unit);
    return;
  }
}

PerKind<Tensor> WeightStore::Acquire(UnitId id, bool looks_up) {
  Unit& unit = units_[id];
  bool in_place = looks_up && !unit.fetched;
  for (const Kind kind : kKinds) {
    in_place &= !unit.shards[kind].data.defined() || plan_.Of(id, kind).shards == 1;
  }
  if (!in_place) Fetch(id);
  device_.Await(std::exchange(unit.ready, nullptr));
  unit.kept = {};
  PerKind<Tensor> buffers;
  for (const Kind kind : kKinds) {
    buffers[kind] = unit.whole[kind].defined() ? unit.whole[kind] : unit.shards[kind].data;
  }
  return buffers;
}

void WeightStore::Release(UnitId id, NextUse next) {
  Unit& unit = units_[id];
  if (!unit.fetched) return;
  if (next == NextUse::kBackward ? unit.ends_forward
                                 : next != NextUse::kForward && unit.ends_backward)
    return;
  const int ranks = next == NextUse::kBackward ? plan_.ranks_after_forward
                    : next != NextUse::kStep && !plan_.reshard_after_backward ? 1
                                                                              : 0;
  if (ranks == 1 && !unit.streamed) return;
  PerKind<Tensor> kept;
  for (const Kind kind : kKinds) {
    if (ranks <= 1 || !unit.whole[kind].defined() || plan_.Of(id, kind).shards % ranks != 0)
      continue;
    kept[kind] = unit.whole[kind].chunk(ranks)[world_.rank() % ranks].clone();
  }
  Drop(id);
  unit.kept = kept;
}

void WeightStore::Drop(UnitId id) {
  Unit& unit = units_[id];
  device_.Await(std::exchange(unit.ready, nullptr));
  unit.whole = {};
  unit.kept = {};
  unit.fetched = false;
}

void WeightStore::ReleaseTrained() {
  for (UnitId id = 0; id < std::ssize(units_); ++id) {
    if (!units_[id].ends_backward) Drop(id);
  }
}

}  // namespace ft::weights
