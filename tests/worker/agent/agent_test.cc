#include <gmock/gmock.h>
#include <google/protobuf/util/delimited_message_util.h>
#include <rapidcheck/gtest.h>

#include <sstream>

#include "common/errors.h"
#include "common/text.h"
#include "worker/agent/devices.h"
#include "worker/agent/environment.h"
#include "worker/agent/transcript.h"

namespace ft::agent {
namespace {

using testing::ElementsAre;
using testing::UnorderedElementsAre;

// These run against fake_nvml.cc. `visible` is CUDA_VISIBLE_DEVICES, or null.
std::vector<std::string> Offered(const std::string& wanted, const char* visible = nullptr,
                                 bool may_use_gpus = true) {
  visible ? setenv("CUDA_VISIBLE_DEVICES", visible, 1) : unsetenv("CUDA_VISIBLE_DEVICES");
  std::vector<std::string> names;
  for (const v1::Device& device : Devices(wanted, may_use_gpus).Describe()) {
    names.push_back(device.name() + " " + device.model());
  }
  return names;
}

TEST(Devices, AreNumberedAsCudaWillNumberThem) {
  EXPECT_THAT(Offered(""), ElementsAre("cuda:0 First", "cuda:1 Second", "cuda:2 Third"));
  EXPECT_THAT(Offered("", "2,0"), ElementsAre("cuda:0 Third", "cuda:1 First"));
  EXPECT_THAT(Offered("", "GPU-bb"), ElementsAre("cuda:0 Second"));
  EXPECT_THAT(Offered("", "1,7,0"), ElementsAre("cuda:0 Second"));
  EXPECT_THAT(Offered("CUDA:1, cuda:0", "2,0"), ElementsAre("cuda:1 First", "cuda:0 Third"));
}

TEST(Devices, AreOneCpuWithoutAGpu) {
  EXPECT_THAT(Offered("", ""), ElementsAre("cpu:0 CPU"));
  EXPECT_THAT(Offered("", "-1"), ElementsAre("cpu:0 CPU"));
  EXPECT_THAT(Offered("", nullptr, /*may_use_gpus=*/false), ElementsAre("cpu:0 CPU"));
  EXPECT_THAT(Offered("cpu:2"), ElementsAre("cpu:0 CPU", "cpu:1 CPU"));
}

TEST(Devices, ThatDoNotExistAreRefused) {
  for (const char* wanted : {"cuda:3", "cuda:0,cuda:0", "cpu:0", "cpu:x", "cuda:0,cpu:1", "gpu"}) {
    EXPECT_THROW(Offered(wanted), UsageError) << wanted;
  }
}

TEST(Devices, ReportTheirUse) {
  unsetenv("CUDA_VISIBLE_DEVICES");
  const v1::Device device = Devices("cuda:1", true).Describe().at(0);
  EXPECT_EQ(device.memory_bytes(), 80);
  EXPECT_EQ(device.used_memory_bytes(), 30);
  EXPECT_EQ(device.utilization(), 0.75);
}

constexpr const char* kWorkersVariables[] = {"PATH=/bin", "HF_TOKEN=the-operators",
                                             "HF_HUB_CACHE=/cache", "https_proxy=proxy", nullptr};

TEST(TrainerEnvironment, GivesARemoteUserNeitherTheOperatorsTokenNorTheirCache) {
  v1::RankOrder order;
  order.set_private_hub_home("/alice");
  EXPECT_THAT(TrainerEnvironment(kWorkersVariables, order),
              UnorderedElementsAre("PATH=/bin", "HF_HOME=/alice", "https_proxy=proxy",
                                   "CUDA_DEVICE_ORDER=PCI_BUS_ID", "GOMP_SPINCOUNT=3000"));
}

TEST(TrainerEnvironment, FollowsTheOwnersShellAndNotTheOneThatStartedTheWorker) {
  v1::RankOrder order;
  (*order.mutable_hub()->mutable_environment())["HF_ENDPOINT"] = "mirror";
  EXPECT_THAT(TrainerEnvironment(kWorkersVariables, order),
              UnorderedElementsAre("PATH=/bin", "HF_ENDPOINT=mirror",
                                   "CUDA_DEVICE_ORDER=PCI_BUS_ID", "GOMP_SPINCOUNT=3000"));
}

RC_GTEST_PROP(Transcript, ReadsTheSameMessagesHoweverTheBytesAreCut, ()) {
  const auto sizes = *rc::gen::container<std::vector<int>>(rc::gen::inRange(0, 400));
  std::ostringstream stream;
  for (const int size : sizes) {
    v1::TrainerMessage message;
    message.mutable_event()->mutable_log()->set_message(std::string(size, 'x'));
    google::protobuf::util::SerializeDelimitedToOstream(message, &stream);
  }
  const std::string bytes = stream.str();
  const size_t cut = *rc::gen::inRange(1, 300);
  Transcript transcript("");
  for (size_t at = 0; at < bytes.size(); at += cut) transcript.ReadMessages(bytes.substr(at, cut));
  std::vector<int> seen;
  for (const auto& message : transcript.Take())
    seen.push_back(message.event().log().message().size());
  RC_ASSERT(seen == sizes);
}

RC_GTEST_PROP(Transcript, MakesValidTextOfAnyOutput, (const std::string& output)) {
  Transcript transcript("");
  transcript.ReadOutput(output + "\n");
  RC_ASSERT(IsUtf8(transcript.Tail()));
}

TEST(Transcript, RefusesWhatIsNotTheProtocol) {
  EXPECT_THROW(Transcript("").ReadMessages("\xff\xff\xff\x7f"), std::runtime_error);
  EXPECT_THROW(Transcript("").ReadMessages("\x02\x0a\x05"), std::runtime_error);
}

TEST(Transcript, KeepsTheTokenOutAndAFloodOfOutputSmall) {
  Transcript transcript("hf_secret");
  for (int i = 0; i < 2 * Transcript::kMaxLoggedLines; ++i) transcript.ReadOutput("noise\n");
  transcript.ReadOutput("sent hf_se");
  transcript.ReadOutput("cret\n");
  EXPECT_EQ(transcript.Take().size(), Transcript::kMaxLoggedLines);
  EXPECT_THAT(transcript.Tail(), testing::EndsWith("noise\nsent [token]"));
}

}  // namespace
}  // namespace ft::agent
