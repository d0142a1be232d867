#pragma once

#include <vector>

#include "worker/weights/gradient.h"
#include "worker/weights/units.h"
#include "worker/weights/world.h"

namespace ft::weights {

// Takes each unit's gradient from the backward pass and, beside the next unit's compute, sums it
// over ranks, keeps this rank's shard where the weights live, and squares it for the norm. A
// gradient exists only from its unit's backward pass to the update, so it shares its memory with
// the activations.
class GradientStore {
 public:
  GradientStore(std::vector<UnitShape> units, StoragePlan plan, ops::Device& device, World& world);

  void BeginStep(int64_t micro_batches);
  // Every rank makes as many micro-batches as the others.
  void EndMicroBatch() { --micro_batches_left_; }
  bool last_micro_batch() const { return micro_batches_left_ == 1; }

  // Its sink is unwanted if nothing in the unit trains.
  OpenGradient Open(UnitId unit);
  void Close(UnitId unit);

  // Waits for the last unit.
  void FinishStep();
  // An fp64 scalar that, summed over ranks, is the gradient's squared norm.
  Tensor SquaredNorm() const;
  // Where the update must add the factors' squares to make that whole. Undefined if it need not.
  Tensor SquaresOfUpdate() const;
  // This rank's shard of the step's gradient. The store forgets it.
  Tensor Take(UnitId unit) { return std::move(summed_[unit]); }
  std::vector<Factors> TakeFactors(UnitId unit) { return std::exchange(factors_[unit], {}); }
  // Both, with the factors multiplied out.
  Tensor TakeWhole(UnitId unit);

 private:
  void Reduce(UnitId unit, const Tensor& whole, const Tensor& part);
  void SquareTheRest(UnitId unit, const Tensor& part);
  Tensor EmptyGrams(UnitId unit) const;
  void SquareFactors(UnitId unit, const Tensor& grams);
  void MultiplyFactors(UnitId unit, const Tensor& whole);

  std::vector<UnitShape> units_;
  StoragePlan plan_;
  ops::Device& device_;
  World& world_;

  bool accumulating_ = false;
  int64_t micro_batches_left_ = 0;
  std::vector<Tensor> open_;
  std::vector<Tensor> summed_;
  std::vector<Tensor> on_host_;
  std::vector<std::vector<Factors>> factors_;
  std::vector<std::vector<Range>> squared_;
  // Numbers that add up to the squared norm, and its parts: kSquareParts for the compute stream, as
  // many for the reduce lane, and one for each unit's factors.
  Tensor squares_;
  std::vector<Tensor> squares_of_;

  // What the reduce lane is working on.
  ops::Fence reduced_;
  std::vector<Tensor> lent_;
};

}  // namespace ft::weights
