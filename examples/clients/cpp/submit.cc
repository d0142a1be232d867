// Runs a job and fetches its result: submit job.yaml FOLDER

#include <cstdio>

#include "client/client.h"
#include "proto/spec/spec.h"

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: submit job.yaml FOLDER");
  ft::client::Client client;
  const std::string job = client.Submit(ft::spec::LoadJobFile(argv[1])).id();
  client.Watch(job, [](const ft::v1::Event& event) {
    if (event.has_step())
      std::printf("step %d loss %.4f\n", event.step().step(), event.step().loss());
    return true;
  });
  client.Download(job, client.Artifact(job, ft::v1::ArtifactEvent::RESULT), argv[2]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
