#include "worker/agent/devices.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <iterator>
#include <optional>
#include <sstream>

#include "common/environment.h"
#include "common/errors.h"
#include "common/text.h"

namespace ft::agent {
namespace {

constexpr int kMaxCpuDevices = 256;

std::vector<std::string> SplitList(const std::string& text) {
  std::istringstream words(ReplaceAll(text, ",", " "));
  return {std::istream_iterator<std::string>(words), {}};
}

// The number after `prefix`, if that is all of `text`.
std::optional<int> NumberAfter(std::string_view prefix, std::string_view text) {
  if (!text.starts_with(prefix)) return std::nullopt;
  int number = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data() + prefix.size(), end, number);
  return error == std::errc() && stop == end && number >= 0 ? std::optional(number) : std::nullopt;
}

}  // namespace

// libnvidia-ml comes with the driver, so it is loaded at run time, and a machine may lack it.
class Devices::Nvml {
 public:
  struct Memory {
    unsigned long long total, free, used;
  };
  struct Utilization {
    unsigned gpu_percent, memory_percent;
  };

  Nvml() : library_(dlopen("libnvidia-ml.so.1", RTLD_NOW)) {
    if (!Call("nvmlInit_v2")) library_ = nullptr;
  }

  // Whether the function exists and succeeds.
  template <typename... Args>
  bool Call(const char* name, Args... args) const {
    void* function = library_ == nullptr ? nullptr : dlsym(library_, name);
    return function != nullptr && reinterpret_cast<int (*)(Args...)>(function)(args...) == 0;
  }

  std::string Text(const char* name, void* handle) const {
    std::array<char, 128> text{};
    Call(name, handle, text.data(), unsigned{text.size()});
    return text.data();
  }

  // The GPUs in the order in which CUDA numbers them, given CUDA_DEVICE_ORDER=PCI_BUS_ID.
  std::vector<void*> VisibleGpus() const {
    unsigned count = 0;
    Call("nvmlDeviceGetCount_v2", &count);
    std::vector<void*> all;
    for (unsigned i = 0; i < count; ++i) {
      // A container is denied the GPUs that are not its own.
      if (void* gpu = nullptr; Call("nvmlDeviceGetHandleByIndex_v2", i, &gpu)) all.push_back(gpu);
    }
    const char* listed = std::getenv("CUDA_VISIBLE_DEVICES");
    if (listed == nullptr) return all;

    std::vector<void*> visible;
    for (const std::string& entry : SplitList(listed)) {
      void* gpu = nullptr;
      if (const std::optional<int> index = NumberAfter("", entry)) {
        if (*index < std::ssize(all)) gpu = all[*index];
      } else if (!Call("nvmlDeviceGetHandleByUUID", entry.c_str(), &gpu)) {
        const auto found = std::ranges::find_if(all, [&](void* candidate) {
          return Text("nvmlDeviceGetUUID", candidate).starts_with(entry);
        });
        gpu = found == all.end() ? nullptr : *found;
      }
      // CUDA, too, stops at the first entry that names nothing.
      if (gpu == nullptr) break;
      visible.push_back(gpu);
    }
    return visible;
  }

 private:
  void* library_;
};

Devices::Devices(const std::string& wanted, bool may_use_gpus) {
  const std::vector<std::string> names = SplitList(ToLower(wanted));
  if (names.size() == 1 && names[0].starts_with("cpu")) {
    const int count = names[0] == "cpu" ? 1 : NumberAfter("cpu:", names[0]).value_or(0);
    if (count < 1 || count > kMaxCpuDevices) {
      throw UsageError("devices \"{}\": cpu:N takes the number of CPU ranks, from 1 to {}", wanted,
                       kMaxCpuDevices);
    }
    AddCpus(count);
    return;
  }
  if (may_use_gpus) nvml_ = std::make_unique<Nvml>();
  const std::vector<void*> gpus = nvml_ ? nvml_->VisibleGpus() : std::vector<void*>();
  for (const std::string& name : names) {
    const std::optional<int> index = NumberAfter("cuda:", name);
    if (!index) {
      throw UsageError("devices \"{}\": expected a list such as cuda:0,cuda:1, or cpu:N", wanted);
    }
    if (!may_use_gpus) throw UsageError("devices \"{}\": this build has no CUDA support", wanted);
    if (*index >= std::ssize(gpus)) {
      throw UsageError("devices \"{}\": there is no {}; the driver shows {} GPUs", wanted, name,
                       gpus.size());
    }
    if (std::ranges::count(handles_, gpus[*index]) > 0) {
      throw UsageError("devices \"{}\" names {} twice", wanted, name);
    }
    AddGpu(*index, gpus[*index]);
  }
  for (int i = 0; names.empty() && i < std::ssize(gpus); ++i) AddGpu(i, gpus[i]);
  if (devices_.empty()) AddCpus(1);
}

Devices::~Devices() = default;

void Devices::AddCpus(int count) {
  for (int i = 0; i < count; ++i) {
    v1::Device& device = devices_.emplace_back();
    device.set_name(fmt::format("cpu:{}", i));
    device.set_model("CPU");
    device.set_memory_bytes(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / count);
  }
}

void Devices::AddGpu(int index, void* handle) {
  v1::Device& device = devices_.emplace_back();
  device.set_name(fmt::format("cuda:{}", index));
  device.set_model(Printable(nvml_->Text("nvmlDeviceGetName", handle)));
  handles_.push_back(handle);
}

std::vector<v1::Device> Devices::Describe() const {
  std::vector<v1::Device> devices = devices_;
  for (size_t i = 0; i < handles_.size(); ++i) {
    if (Nvml::Memory memory{}; nvml_->Call("nvmlDeviceGetMemoryInfo", handles_[i], &memory)) {
      devices[i].set_memory_bytes(memory.total);
      devices[i].set_used_memory_bytes(memory.used);
    }
    if (Nvml::Utilization use{}; nvml_->Call("nvmlDeviceGetUtilizationRates", handles_[i], &use)) {
      devices[i].set_utilization(use.gpu_percent / 100.0);
    }
  }
  return devices;
}

int Devices::ThreadsFor(bool holds_device) const {
  const int share = CoreCount() / (holds_device ? devices_.size() : 1);
  return std::max(1, NumberAfter("", Environment("OMP_NUM_THREADS")).value_or(share));
}

}  // namespace ft::agent
