#include "worker/train/parity.h"

#include <ATen/TensorOperators.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace ft::train {
namespace {

constexpr double kFloat32Loss = 5e-4;
constexpr double kFloat32Relative = 2e-4;
constexpr double kFloat32Absolute = 2e-5;
constexpr double kHalfGradient = 0.02;
// As a share of the loss.
constexpr double kHalfLoss = 0.01;

// Rounding to e4m3 is off by 0.027 of a value (root mean square), so a product of two by 0.038. A
// gradient depends on up to eight such matmuls a block, whose errors add in squares.
double Float8Bound(size_t blocks) { return 0.038 * std::sqrt(8.0 * blocks); }

double Distance(const Tensor& x, const Tensor& truth) {
  const auto difference = (x - truth).norm().item<double>();
  return difference == 0 ? 0 : difference / truth.norm().item<double>();
}

}  // namespace

bool Parity::passed() const {
  return loss_passed && std::ranges::all_of(parameters, &ParameterError::passed);
}

Parity JudgeParity(const model::ModelLayout& layout, at::ScalarType type, const Gradients& fast,
                   const Gradients& reference, const Gradients& float32) {
  const bool exact = type == at::kFloat;
  const double bound = layout.float8 ? Float8Bound(layout.blocks.size()) : kHalfGradient;
  Parity parity = {.loss_difference = std::abs(fast.loss - reference.loss)};
  parity.loss_passed =
      parity.loss_difference <= (exact ? kFloat32Loss : kHalfLoss * reference.loss);
  parity.rule = exact ? fmt::format("the loss within {}, and gradients within rtol {} and atol {}",
                                    kFloat32Loss, kFloat32Relative, kFloat32Absolute)
                      : fmt::format(
                            "the loss within {}%, and each gradient within {:.2} in relative L2 "
                            "or as close to float32 as the reference's",
                            100 * kHalfLoss, bound);
  for (const model::NamedTensor& tensor : layout.tensors) {
    if (tensor.slot.kind != weights::kTrained) continue;
    const auto of = [&](const Gradients& side) {
      return model::UnitView::View(side.units[tensor.unit], tensor.slot).to(at::kFloat);
    };
    ParameterError error = {.name = tensor.name,
                            .from_reference = Distance(of(fast), of(reference)),
                            .from_float32 = Distance(of(fast), of(float32)),
                            .reference_from_float32 = Distance(of(reference), of(float32))};
    error.passed =
        exact ? of(fast).allclose(of(reference), kFloat32Relative, kFloat32Absolute)
              : error.from_reference <= bound || error.from_float32 <= error.reference_from_float32;
    parity.parameters.push_back(std::move(error));
  }
  return parity;
}

}  // namespace ft::train
