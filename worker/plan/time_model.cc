#include <algorithm>
#include <cmath>

#include "worker/plan/cost_model.h"

namespace ft::plan {
namespace {

// Shares of the makers' rates that real steps reach, and other rates.
constexpr double kMatmulShare = 0.70;
constexpr double kAttentionShare = 0.40;
constexpr double kFloat8Gain = 1.8;
constexpr double kMemoryShare = 0.80;
// A Gram matrix is too small to fill the device.
constexpr double kGramShare = 0.5;
// The share of AdamW's time in memory that its arithmetic takes, which a matmul cannot hide.
constexpr double kUpdateArithmetic = 0.65;
constexpr double kPackedShare = 0.755;
constexpr double kLinkBytesPerSecond = 100e9;
constexpr double kSecondsToLaunch = 8e-6;
constexpr double kSecondsBetweenKernels = 3e-6;

// The weights that a token meets in a linear layer.
double Active(const model::Slot& slot, const hub::ModelConfig& config) {
  const auto size = static_cast<double>(slot.size());
  return slot.shape.size() == 3 ? size / config.experts.count * config.experts.per_token : size;
}

double SlotFlops(const model::Slot& slot, const hub::ModelConfig& config) {
  return Active(slot, config) * (slot.kind == weights::kTrained ? 6 : 4);
}

double KernelsOfBlock(const model::ModelLayout& layout, const model::BlockLayout& block,
                      bool factored) {
  double count = (block.router.exists() ? 80 : 26) + (factored ? 18 : 0);
  for (const model::LinearLayout* linear : block.linears()) {
    if (linear->down.exists()) count += 5;
    if (layout.float8) count += layout.adapter ? 3 : 10;
  }
  return count;
}

// What a linear layer's adapters and FP8 copies move in one pass each way.
double ExtraBytes(const model::ModelLayout& layout, const model::LinearLayout& linear,
                  double tokens, double passes, double element, bool factored) {
  const bool experts = linear.weight.shape.size() == 3;
  const double rows = tokens * (experts ? layout.config.experts.per_token : 1);
  const double inputs = rows * linear.inputs();
  const double outputs = rows * linear.outputs();
  const double adapters = linear.down.exists() ? 2 * (inputs + outputs) * element : 0;
  if (!layout.float8) return adapters;
  const double weights = passes * linear.weight.size() * (layout.adapter ? 2 : factored ? 5 : 8);
  const double transposed = layout.adapter || experts || factored ? 0 : 5 * inputs + 2 * outputs;
  return adapters + 3 * (inputs + outputs) + weights + transposed;
}

}  // namespace

FlopCounter::FlopCounter(const model::ModelLayout& layout)
    : per_prediction_(SlotFlops(layout.head.weight, layout.config)),
      per_pair_of_tokens_(12.0 * layout.config.heads * layout.config.head_dim) {
  for (const model::BlockLayout& block : layout.blocks) {
    per_token_ += SlotFlops(block.router, layout.config);
    for (const model::LinearLayout* linear : block.linears()) {
      per_token_ +=
          SlotFlops(linear->weight, layout.config) + SlotFlops(linear->down, layout.config);
      for (const model::AdapterSlot& adapter : linear->adapters) {
        per_token_ += SlotFlops(adapter.up, layout.config);
      }
    }
    const double window = block.window > 0 ? block.window : INFINITY;
    auto same = std::ranges::find(windows_, window, &std::pair<double, double>::first);
    if (same == windows_.end()) same = windows_.insert(same, {window, 0});
    ++same->second;
  }
}

double FlopCounter::Attention(double tokens) const {
  double pairs = 0;
  for (const auto& [window, blocks] : windows_) {
    const double seen = std::min(window, tokens);
    pairs += blocks * seen * (tokens - seen / 2);
  }
  return pairs * per_pair_of_tokens_;
}

double FlopCounter::Row(int64_t tokens, int64_t predictions) const {
  return per_token_ * tokens + per_prediction_ * predictions + Attention(tokens);
}

CostModel::CostModel(const model::ModelLayout& layout, const Workload& workload,
                     const Machine& machine)
    : layout_(layout),
      workload_(workload),
      machine_(machine),
      flops_(layout),
      rank_tokens_(std::min(
          workload.most_tokens_in_a_step,
          RoundUp(CeilDiv(workload.most_tokens_in_a_step, machine.ranks), workload.longest_item))) {
}

double CostModel::MeanRankTokens() const {
  const double mean = static_cast<double>(workload_.total_tokens) / workload_.steps;
  return std::max(mean / machine_.ranks, std::min(mean, workload_.typical_row));
}

double CostModel::MicroBatches(const Plan& plan) const {
  if (plan.micro_batch_tokens >= rank_tokens_) return 1;
  // Steps vary in size, so the count is not a whole number.
  return std::max(1.0, MeanRankTokens() /
                           std::max<double>(plan.micro_batch_tokens, workload_.typical_row)) +
         0.25;
}

double CostModel::LaunchSeconds(const Plan& plan) const {
  double kernels = 0;
  for (const model::BlockLayout& block : layout_.blocks) {
    kernels += KernelsOfBlock(layout_, block, plan.storage.factored);
  }
  return kernels * MicroBatches(plan) * kSecondsToLaunch;
}

// What factored gradients add to a step: their Gram matrices, less what a fused update saves.
double CostModel::FactoringSeconds(double element, double matmul_rate, double memory_rate) const {
  const double tokens = MeanRankTokens();
  double widths = layout_.config.tied_embeddings ? 0 : layout_.config.vocab_size;
  for (const model::BlockLayout& block : layout_.blocks) {
    for (const model::LinearLayout* linear : block.linears()) {
      widths += linear->inputs() + linear->outputs();
    }
  }
  const double grams = 2 * tokens * tokens * widths / (kGramShare * matmul_rate);
  if (!machine_.device.hopper || element != 2) return grams;
  double weights = 0;
  for (const weights::UnitShape& unit : layout_.units) {
    weights += unit.buffers[weights::kTrained].matrices_end;
  }
  const double update = 6 * element / memory_rate;
  const double product = 2 * tokens / matmul_rate;
  const double apart = product / (layout_.float8 ? kFloat8Gain : 1) + 8 * element / memory_rate;
  return grams + weights * (std::max(update, product + kUpdateArithmetic * update) - apart);
}

double CostModel::DeviceSeconds(const Plan& plan) const {
  const ops::DeviceInfo& device = machine_.device;
  const hub::ModelConfig& config = layout_.config;
  const weights::StoragePlan& storage = plan.storage;
  const double element = c10::elementSize(storage.compute_type);
  const double peak = element == 4 ? device.float32_flops : device.half_flops;
  const double matmul_rate = peak * kMatmulShare * (layout_.float8 ? kFloat8Gain : 1);
  const double memory_rate = device.memory_bytes_per_second * kMemoryShare;
  const double tokens = MeanRankTokens();
  const double passes = MicroBatches(plan);
  const double attention = flops_.Attention(workload_.typical_row) * tokens /
                           workload_.typical_row / (peak * kAttentionShare);

  double seconds = flops_.per_token() * tokens / matmul_rate + attention;
  double bytes = 0;
  for (size_t i = 0; i < layout_.blocks.size(); ++i) {
    const model::BlockLayout& block = layout_.blocks[i];
    const double copies = block.router.exists() ? config.experts.per_token : 1;
    const double hidden = config.hidden_size * element * tokens;
    const double width = block.down.weight.shape.back() * copies * element * tokens;
    const double heads = (config.heads + 2 * config.kv_heads) * config.head_dim * element * tokens;
    bytes += 16 * hidden + 8 * width + 8 * heads + (copies > 1 ? 5 * copies * hidden : 0);
    for (const model::LinearLayout* linear : block.linears()) {
      bytes += ExtraBytes(layout_, *linear, tokens, passes, element, storage.factored);
    }
    if (storage.frozen[i + 1].packed) {
      bytes += 2 * passes * (1 + kPackedShare) * element *
               layout_.units[i + 1].buffers[weights::kFrozen].size;
    }
    if (plan.keep[i] == model::Keep::kCostly) bytes += 4 * hidden + width;
    if (plan.keep[i] != model::Keep::kInput) continue;
    const double again = Active(block.qkv.weight, config) + Active(block.output.weight, config) +
                         Active(block.gate_up.weight, config);
    seconds += 2 * again * tokens / matmul_rate + 0.3 * attention / layout_.blocks.size();
    bytes += 8 * hidden + 3 * width + 2 * heads;
  }

  const double predictions = tokens * workload_.supervised_share;
  const double chunks = std::max(passes, std::ceil(predictions / plan.logit_chunk));
  seconds += flops_.per_prediction() * predictions / (peak * kMatmulShare);
  bytes += 3 * predictions * config.vocab_size * element;
  // Each further pass reads the weights again and adds to fp32 gradients, partly behind the
  // matmuls.
  bytes += (chunks - 1) * layout_.head.weight.size() * (layout_.adapter ? 1 : 4);
  for (const weights::UnitShape& unit : layout_.units) {
    const double trained = unit.buffers[weights::kTrained].size;
    bytes += (passes - 1) * (4 * trained + unit.buffers[weights::kFrozen].size);
    if (storage.trained.on_host) continue;
    bytes +=
        trained / storage.trained.shards * (6 * c10::elementSize(storage.state_type) + 2 * element);
  }
  if (storage.factored) seconds += FactoringSeconds(element, peak * kMatmulShare, memory_rate);
  return seconds + bytes / memory_rate +
         LaunchSeconds(plan) * kSecondsBetweenKernels / kSecondsToLaunch;
}

double CostModel::StepSeconds(const Plan& plan) const {
  const weights::StoragePlan& storage = plan.storage;
  const double host_rate = machine_.device.host_bytes_per_second;
  const double passes = MicroBatches(plan);
  double forward = 0;
  double backward = 0;
  double update = 0;
  for (weights::UnitId id = 0; id <= layout_.last_unit(); ++id) {
    for (const weights::Kind kind : weights::kKinds) {
      const weights::Placement& place = storage.Of(id, kind);
      const double size = layout_.units[id].buffers[kind].size;
      const double per_byte = (place.on_host ? 1 / (host_rate * place.shards) : 0) +
                              (1 - 1.0 / place.shards) / kLinkBytesPerSecond;
      const double fetch = size *
                           c10::elementSize(weights::TypeOfKind(kind, storage.compute_type)) *
                           per_byte * (storage.Packs(id, kind) ? kPackedShare : 1);
      const bool looked_up = id == 0 && place.shards == 1 && !layout_.config.tied_embeddings;
      // The blocks in the window at the end of one pass are still there for the other.
      const weights::UnitId last = layout_.last_unit();
      const bool windowed = place.on_host && id > 0 && id < last;
      const bool kept_for_forward =
          windowed && kind != weights::kTrained && id <= storage.window[1];
      const bool kept_for_backward = windowed && id >= last - storage.window[last];
      if (!looked_up && !kept_for_forward)
        forward += fetch * (storage.reshard_after_backward || place.on_host ? passes : 1);
      if (id > 0 && !kept_for_backward && (storage.ranks_after_forward != 1 || place.on_host))
        backward += fetch * passes;
      if (kind != weights::kTrained) continue;
      if (place.shards > 1)
        backward += 4 * size * per_byte * (storage.reduce_each_micro_batch ? passes : 1);
      if (place.on_host)
        update += size / place.shards * 4 * c10::elementSize(storage.state_type) / host_rate;
    }
  }
  const double compute =
      plan.graphs ? DeviceSeconds(plan) : std::max(DeviceSeconds(plan), LaunchSeconds(plan));
  if (!storage.prefetch) return compute + forward + backward + update;
  // Traffic that hides behind compute still takes a little from it.
  return std::max(0.3 * compute, forward) + std::max(0.7 * compute, backward) + update +
         0.03 * (forward + backward);
}

}  // namespace ft::plan
