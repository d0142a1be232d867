#!/usr/bin/env bash
# Runs a job with grpcurl alone, on the coordinator in FT_SERVER: grpcurl.sh MODEL
set -euo pipefail

call() {
  # Expanding the header inside grpcurl keeps the token out of `ps`.
  # shellcheck disable=SC2016
  TOKEN=$(<"$FT_TOKEN_FILE") grpcurl -cacert "$FT_CA_FILE" -expand-headers \
    -H 'authorization: Bearer ${TOKEN}' -d @ "$FT_SERVER" "ft.v1.JobService/$1"
}

rows='{"synthetic": {"rows": 32, "min_length": 8, "max_length": 16}}'
job=$(jq -n --arg model "$1" --argjson rows "$rows" \
  '{spec: {model: $model, init: "RANDOM", data: {train: [$rows]}}}' | call CreateJob)
jq '{job: .id}' <<<"$job" | call WatchJob | jq -c '.events[]?'
