"""Runs a job and fetches its result: python submit.py job.yaml FOLDER"""

import sys

import finetuned

job_file, folder = sys.argv[1:]
with finetuned.Client() as client:
    job = client.submit(job_file)
    for event in client.events(job.id):
        if event.HasField("step"):
            print(f"step {event.step.step} loss {event.step.loss:.4f}")
    print(client.download(job.id, folder))
