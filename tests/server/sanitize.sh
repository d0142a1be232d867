#!/usr/bin/env bash
# Runs the coordinator's and the worker's tests under AddressSanitizer and ThreadSanitizer, or under
# the sanitizers named as arguments. Run ./dev build first.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

(($#)) || set -- address,undefined thread
export UBSAN_OPTIONS=halt_on_error=1
export TSAN_OPTIONS="halt_on_error=1 suppressions=$PWD/tests/server/thread_sanitizer.txt"
for sanitizer; do
  folder=build/sanitize-${sanitizer%%,*}
  cmake -S . -B "$folder" -G Ninja --log-level=NOTICE -DFT_SANITIZE="$sanitizer" -DFT_CUDA=OFF \
    -DFT_WHEELS="$(readlink build/wheels)" -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0
  ninja -C "$folder" -j "${FT_JOBS:-$(nproc)}" server_test agent_test
  # ThreadSanitizer cannot run under the wide address randomisation of recent kernels.
  setarch --addr-no-randomize ctest --test-dir "$folder" --output-on-failure -R 'server_test|agent_test'
done
