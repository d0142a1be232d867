#pragma once

#include <functional>
#include <vector>

#include "worker/hub/safetensors.h"
#include "worker/model/layout.h"
#include "worker/weights/weight_store.h"

// Moves tensors between files and shards in pieces, so that no process holds a whole model, and
// each rank touches only its own part.
namespace ft::persist {

using at::Tensor;

constexpr int64_t kPieceElements = 4 << 20;

// Elements `first` to `first + size` of a named tensor.
struct Piece {
  const model::NamedTensor* tensor;
  int64_t first;
  int64_t size;
};

// The part of a range of a buffer that a shard holds.
struct Overlap {
  // Counted from the range's start.
  int64_t first = 0;
  // A view of the shard, undefined if they do not meet.
  Tensor data;
};
Overlap FindOverlap(const weights::Shard& shard, int64_t first, int64_t size);

// Cuts a tensor into pieces of whole rows, the same ones for any number of ranks.
std::vector<Piece> CutIntoPieces(const model::NamedTensor& tensor);

// Some state of the trained tensors, such as their weights or a moment, by unit.
struct TrainedState {
  // Goes before each tensor's name.
  std::string prefix;
  std::function<weights::Shard(weights::UnitId)> shard;
};

at::ScalarType TorchType(hub::DataType type);
hub::DataType FileType(at::ScalarType type);

}  // namespace ft::persist
