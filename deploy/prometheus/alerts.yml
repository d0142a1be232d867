groups:
  - name: finetuned
    rules:
      - alert: FinetunedCoordinatorDown
        expr: up{job="finetuned"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The coordinator does not answer. Running jobs go on, but none starts or ends.

      - alert: FinetunedJobStalled
        expr: ft_job_silence_seconds > 15 * 60
        labels:
          severity: critical
        annotations:
          summary: "Job {{ $labels.job_id }} has reported nothing for {{ $value | humanizeDuration }}."

      - alert: FinetunedWorkerLost
        expr: ft_worker_connected == 0 and ft_worker_drained == 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "Worker {{ $labels.worker }} is gone, and was not drained."

      - alert: FinetunedCheckpointOld
        expr: ft_job_checkpoint_age_seconds > 60 * 60
        labels:
          severity: warning
        annotations:
          summary: "A fault would cost job {{ $labels.job_id }} {{ $value | humanizeDuration }} of work."

      - alert: FinetunedQueueLong
        expr: ft_queue_longest_wait_seconds > 2 * 60 * 60
        labels:
          severity: warning
        annotations:
          summary: "A job has waited {{ $value | humanizeDuration }} for devices."
