// Walks a step as the decoder does, adding up what is alive at each unit.

#include <algorithm>

#include "kernels/pack.h"
#include "worker/plan/cost_model.h"

namespace ft::plan {
namespace {

using model::Keep;
using weights::UnitId;

// cuBLAS's workspace, the RoPE table's start, the batch, and the allocator's rounding.
constexpr int64_t kSmallThings = 48 << 20;
// On a CPU the process's own code and libraries count too.
constexpr int64_t kProcessBytes = 450 << 20;

int64_t Bytes(c10::ScalarType type) { return static_cast<int64_t>(c10::elementSize(type)); }

// A block's activations, in bytes for each token.
struct BlockBytes {
  int64_t kept = 0;
  // The most that its backward pass holds at once, what was kept included.
  int64_t working = 0;
  // Its linear layers' inputs and their outputs' gradients.
  int64_t factors = 0;
};

BlockBytes BytesOfBlock(const model::ModelLayout& layout, const model::BlockLayout& block,
                        Keep keep, int64_t element, bool hopper) {
  const hub::ModelConfig& config = layout.config;
  const bool sparse = block.router.exists();
  const int64_t copies = sparse ? config.experts.per_token : 1;
  const int64_t hidden = config.hidden_size * element;
  const int64_t q = config.heads * config.head_dim * element;
  const int64_t kv = config.kv_heads * config.head_dim * element;
  const int64_t width = block.down.weight.shape.back() * copies * element;
  const int64_t rank = layout.adapter ? layout.adapter->rank * element : 0;
  const int64_t routing = sparse ? 4 * config.experts.count + 24 * copies : 0;
  const int64_t rotated = config.qk_norm ? q + 2 * kv : 0;

  const int64_t attention = hidden + 2 * q + 2 * kv + 4 * config.heads + 4 * rank;
  const int64_t mlp = hidden + 2 * width + routing + 3 * rank * copies;
  const bool everything = keep == Keep::kEverything;
  const int64_t attention_extra = everything ? hidden + rotated : 0;
  const int64_t mlp_extra = keep == Keep::kCostly ? 0 : hidden + width;

  // The gradient of gate_up in FP8 and, for a trained weight's gradient, its transpose.
  const int64_t quantized = !layout.float8             ? 0
                            : sparse || layout.adapter ? std::max(width, copies * hidden / 2)
                                                       : 2 * width + hidden / 2;
  const int64_t in_mlp = attention + attention_extra + mlp + mlp_extra + hidden + quantized +
                         (sparse ? hidden * (copies + 2) + width : std::max(width, 2 * hidden));
  // FlashAttention sums dq in fp32, and has a dk and a dv for each q head.
  const int64_t sums = hopper ? 0 : q / element * 4 + (q == kv ? 0 : 2 * q);
  const int64_t in_attention = attention + (everything ? hidden : 0) + rotated + 2 * hidden +
                               2 * q + 2 * kv + std::max(sums, q + 2 * kv + hidden);
  const int64_t carry = element == 2 ? config.hidden_size : 0;
  return {.kept = keep == Keep::kInput ? hidden : attention + attention_extra + mlp + mlp_extra,
          .working = std::max(in_mlp, in_attention) + carry,
          .factors = 4 * hidden + 2 * q + 2 * kv + 3 * width};
}

// A unit's weights and gradient, in bytes.
struct UnitBytes {
  int64_t resident = 0;
  // What acquiring it brings, and what of that stays until the backward pass and after it.
  int64_t fetched = 0;
  int64_t unpacked = 0;
  int64_t after_forward = 0;
  int64_t after_backward = 0;
  int64_t optimizer = 0;
  int64_t open_gradient = 0;
  int64_t closed_gradient = 0;
  int64_t on_host = 0;
};

UnitBytes BytesOfUnit(const model::ModelLayout& layout, const weights::StoragePlan& storage,
                      UnitId unit, bool accumulating) {
  UnitBytes bytes;
  for (const weights::Kind kind : weights::kKinds) {
    const weights::Placement& place = storage.Of(unit, kind);
    const int64_t shard = place.ShardSize(layout.units[unit].buffers[kind].size) *
                          Bytes(weights::TypeOfKind(kind, storage.compute_type));
    (place.on_host ? bytes.on_host : bytes.resident) += shard;
    if (place.resident()) continue;
    int64_t whole = shard * place.shards;
    if (storage.Packs(unit, kind)) {
      const kernels::PackedLayout packed = {whole / Bytes(storage.compute_type)};
      bytes.unpacked = std::exchange(whole, packed.Bytes(packed.most_exceptions));
    }
    const int ranks = storage.ranks_after_forward;
    bytes.fetched += whole;
    if (ranks > 1 || (ranks == 1 && !place.on_host)) bytes.after_forward += whole / ranks;
    if (accumulating && !storage.reshard_after_backward && !place.on_host) {
      bytes.after_backward += whole;
    }
  }
  const weights::Placement& place = storage.trained;
  const int64_t shard = place.ShardSize(layout.units[unit].buffers[weights::kTrained].size);
  const int64_t state =
      shard * Bytes(storage.state_type) * (storage.state_type == storage.compute_type ? 2 : 3);
  const int64_t gradient =
      (shard - storage.FirstUnfactored(layout.units[unit].buffers[weights::kTrained])) *
      (accumulating || storage.wide_gradients[unit] ? 4 : Bytes(storage.compute_type));
  bytes.open_gradient = gradient * place.shards;
  if (place.on_host) {
    bytes.on_host += state + gradient;
  } else {
    bytes.optimizer = state;
    bytes.closed_gradient = gradient;
  }
  if (accumulating && !storage.reduce_each_micro_batch) bytes.closed_gradient = bytes.open_gradient;
  return bytes;
}

// What a linear layer makes beside its output: a grouped matmul's result before it is put in the
// gradient, or FP8 copies of its weight.
int64_t LayerScratch(const model::ModelLayout& layout, const model::BlockLayout& block) {
  const int64_t size = block.gate_up.weight.size();
  if (block.router.exists() && !layout.adapter) return 2 * size;
  return layout.float8 ? size : 0;
}

}  // namespace

int64_t CostModel::FetchedBlockBytes(const weights::StoragePlan& storage) const {
  int64_t largest = 0;
  for (UnitId id = 1; id < layout_.last_unit(); ++id) {
    largest = std::max(largest, BytesOfUnit(layout_, storage, id, /*accumulating=*/false).fetched);
  }
  return largest;
}

MemoryEstimate CostModel::Memory(const Plan& plan) const {
  return std::ranges::max(MemoryByUnit(plan), {}, &MemoryEstimate::total);
}

std::vector<MemoryEstimate> CostModel::MemoryByUnit(const Plan& plan) const {
  const weights::StoragePlan& storage = plan.storage;
  const int64_t tokens =
      std::max(std::min(plan.micro_batch_tokens, rank_tokens_), workload_.longest_item);
  const bool accumulating = rank_tokens_ > tokens;
  const int64_t element = Bytes(storage.compute_type);
  const UnitId last = layout_.last_unit();

  const int64_t small_things = (machine_.device.gpu ? kSmallThings : kProcessBytes) +
                               workload_.longest_with_eval * layout_.config.head_dim * 4;
  MemoryEstimate now = {.activations = small_things};
  std::vector<UnitBytes> units;
  std::vector<BlockBytes> blocks(last + 1);
  const int64_t fetched_block = FetchedBlockBytes(storage);
  const bool streams = storage.offloads();
  const auto float8_copies = [&](UnitId id) {
    return layout_.float8 ? storage.FirstUnfactored(layout_.units[id].buffers[weights::kTrained])
                          : 0;
  };
  for (UnitId id = 0; id <= last; ++id) {
    const UnitBytes& unit = units.emplace_back(BytesOfUnit(layout_, storage, id, accumulating));
    now.weights += unit.resident + std::max(unit.after_forward, unit.after_backward);
    now.optimizer += unit.optimizer;
    now.on_host += unit.on_host;
    if (accumulating) now.gradients += unit.closed_gradient;
    if (id == 0 || id == last) continue;
    blocks[id] = BytesOfBlock(layout_, layout_.blocks[id - 1], plan.keep[id - 1], element,
                              machine_.device.hopper);
    now.activations += blocks[id].kept * tokens;
    now.weights += float8_copies(id);
  }

  std::vector<MemoryEstimate> by_unit(last + 1);
  // A gradient that leaves the device is still there while the next unit computes.
  int64_t leaving = 0;
  const auto visit = [&](UnitId id, int64_t weights, int64_t activations, int64_t logits) {
    const UnitBytes& unit = units[id];
    const bool moves = unit.open_gradient != unit.closed_gradient;
    MemoryEstimate& here = by_unit[id] = now;
    // Sharded blocks are here two at a time, or one without prefetching or under the head.
    const int gathered = storage.prefetch && id != last ? 2 : 1;
    here.weights += weights + (streams ? storage.window[id] : gathered) * fetched_block;
    here.weights += units[std::clamp(id, 1, last - 1)].unpacked;
    here.gradients += leaving + (moves || !accumulating ? unit.open_gradient : 0);
    here.activations += activations;
    here.logits = logits;

    if (!accumulating) now.gradients += unit.closed_gradient;
    leaving = moves ? unit.open_gradient + unit.open_gradient / storage.trained.shards : 0;
  };

  // An evaluation keeps nothing, but its rows may be longer. It needs less than a backward pass.
  MemoryEstimate evaluating = now;
  evaluating.gradients = 0;
  evaluating.weights += (streams ? storage.window[1] : 2) * fetched_block + units[1].unpacked;
  evaluating.activations = small_things + blocks[1].working * workload_.longest_with_eval;

  const int64_t hidden = layout_.config.hidden_size * element * tokens;
  const bool tied = layout_.config.tied_embeddings;
  // A tied table's gradient is open from the head to the embedding.
  const bool apart = !accumulating || units[0].open_gradient != units[0].closed_gradient;
  const int64_t tied_gradient = tied && apart ? units[0].open_gradient : 0;
  now.gradients += tied_gradient;
  const int64_t logits =
      std::min(plan.logit_chunk, tokens) * RoundUp(layout_.config.vocab_size, 64) * element;
  // A head that is fetched arrives while the last block runs forward.
  const int64_t head = units[last].fetched + (tied ? units[0].fetched : 0);
  const int64_t beside_head =
      head > 0 ? (blocks[last - 1].working - blocks[last - 1].kept) * tokens - logits : 0;
  visit(last, head, std::max(5 * hidden, beside_head), logits);
  const int64_t grams = storage.factored ? 8 * tokens * tokens * sizeof(float) : 0;
  if (storage.factored && !tied) now.gradients += logits + hidden;
  for (UnitId id = last - 1; id > 0; --id) {
    now.activations -= blocks[id].kept * tokens;
    const int64_t factors = storage.factored ? blocks[id].factors * tokens : 0;
    const int64_t scratch = LayerScratch(layout_, layout_.blocks[id - 1]);
    visit(id, 0, std::max(blocks[id].working * tokens + scratch + factors / 2, factors + grams), 0);
    now.gradients += factors;
    now.weights -= float8_copies(id);
  }
  // Without a fused update, each matrix's gradient is whole for a moment.
  const bool multiplies = storage.factored && !(machine_.device.hopper && element == 2);
  const int64_t largest = std::max(layout_.units[last].buffers[weights::kTrained].matrices_end,
                                   layout_.blocks[0].gate_up.weight.size());
  now.gradients -= tied_gradient;
  visit(0, 0, std::max(hidden, multiplies ? largest * element : 0), 0);
  if (evaluating.total() > by_unit[1].total()) by_unit[1] = evaluating;
  return by_unit;
}

}  // namespace ft::plan
