set(commands artifacts cancel delete down download drain get list logs metrics pause preview resume
             snapshot submit trace verify watch workers)
list(TRANSFORM commands REPLACE .+ commands/\\0.cc)

ft_program(ftctl
  SOURCES ${commands} complete.cc console.cc describe.cc history.cc job_view.cc main.cc
          metrics_files.cc session.cc text.cc
  DEPS ft_client CLI11::CLI11)
# Its many small files include the same large headers, so even after one edit a batch is quicker.
set_target_properties(ftctl PROPERTIES UNITY_BUILD ON)
