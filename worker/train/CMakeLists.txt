ft_library(ft_train
  SOURCES attached.cc batcher.cc checkpoints.cc dpo.cc engine.cc job.cc manifest.cc monitor.cc
          observer.cc optimizer.cc parity.cc reference.cc result.cc run.cc split.cc standalone.cc
          supervisor.cc trainer.cc untrained_tokens.cc verify.cc
  DEPS ft_data ft_merge ft_observe ft_persist ft_plan ft_spec)

ft_program(ft-trainer SOURCES main.cc DEPS ft_train CLI11::CLI11)
ft_always_unity(ft_train)
