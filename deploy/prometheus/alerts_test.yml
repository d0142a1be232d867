# promtool test rules alerts_test.yml
rule_files:
  - alerts.yml
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="finetuned"}', values: 1x20 0x200}
      - {series: 'ft_job_silence_seconds{job_id="stuck"}', values: 0+60x200}
      - {series: 'ft_job_silence_seconds{job_id="healthy"}', values: 2x200}
      - {series: 'ft_job_checkpoint_age_seconds{job_id="stuck"}', values: 0+60x200}
      - {series: 'ft_job_checkpoint_age_seconds{job_id="healthy"}', values: 500x200}
      - {series: 'ft_worker_connected{worker="lost"}', values: 1x20 0x200}
      - {series: 'ft_worker_drained{worker="lost"}', values: 0x200}
      - {series: 'ft_worker_connected{worker="in-repair"}', values: 0x200}
      - {series: 'ft_worker_drained{worker="in-repair"}', values: 1x200}
      - {series: ft_queue_longest_wait_seconds, values: 0+60x200}

    promql_expr_test:
      - {eval_time: 15m, expr: ALERTS, exp_samples: []}

    alert_rule_test:
      - eval_time: 25m
        alertname: FinetunedCoordinatorDown
        exp_alerts:
          - exp_labels: {severity: critical, job: finetuned}
            exp_annotations:
              summary: The coordinator does not answer. Running jobs go on, but none starts or ends.
      - eval_time: 16m
        alertname: FinetunedJobStalled
        exp_alerts:
          - exp_labels: {severity: critical, job_id: stuck}
            exp_annotations: {summary: Job stuck has reported nothing for 16m 0s.}
      - eval_time: 25m
        alertname: FinetunedWorkerLost
        exp_alerts:
          - exp_labels: {severity: warning, worker: lost}
            exp_annotations: {summary: "Worker lost is gone, and was not drained."}
      - eval_time: 61m
        alertname: FinetunedCheckpointOld
        exp_alerts:
          - exp_labels: {severity: warning, job_id: stuck}
            exp_annotations: {summary: A fault would cost job stuck 1h 1m 0s of work.}
      - eval_time: 121m
        alertname: FinetunedQueueLong
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: A job has waited 2h 1m 0s for devices.}
