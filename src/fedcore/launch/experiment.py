"""What `bench` and `simulate` both ask of a job."""

from fedcore.attacks import attack_of
from fedcore.client.choices import pick_device
from fedcore.defaults import sites_bring_their_own
from fedcore.errors import Refused
from fedcore.job import EXTERNAL, Job
from fedcore.sim.devices import Devices


def check_experiment(job: Job, command: str) -> None:
    if job.model == EXTERNAL:
        raise Refused(f"{command} runs the sites itself, and has no loop for --model external. Use serve.")
    if sites_bring_their_own(job.data):
        raise Refused(f"{command} runs the sites itself, so it needs their data. Give --data a path.")
    pick_device(job.device)
    Devices(job)
    attack_of(job)
