"""One simulation workload in a plain loop, pfl or BlazeFL. Prints its updates a second and its accuracy."""

import copy
import itertools
import json
import random
import statistics
import sys
import threading
import time

import torch
from simulated import BATCH, CLIENTS, LR, ROWS, WARM_UP_ROUNDS, WORKLOADS, rows_of
from torch.nn.functional import cross_entropy


def train(model, inputs, labels):
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    for batch in torch.randperm(ROWS).split(BATCH):
        optimizer.zero_grad()
        cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def federate(model, workload, train_cohort):
    ends = []
    for _ in range(workload.rounds):
        trained = train_cohort(random.sample(range(CLIENTS), workload.per_round))
        torch.nn.utils.vector_to_parameters(sum(trained) / len(trained), model.parameters())
        ends.append(time.monotonic())
    return ends


def plain(model, clients, workload):
    local = copy.deepcopy(model)

    def one(client):
        local.load_state_dict(model.state_dict())
        return train(local, *clients[client])

    return federate(model, workload, lambda cohort: list(map(one, cohort)))


def blazefl(model, clients, workload):
    from blazefl.core import ThreadPoolClientTrainer

    class Trainer(ThreadPoolClientTrainer):
        def __init__(self):
            self.num_parallels, self.device, self.cache = torch.get_num_threads(), "cpu", []
            self.stop_event, self.own = threading.Event(), threading.local()

        def worker(self, cid, device, payload, stop_event):
            torch.set_num_threads(1)
            self.own.model = getattr(self.own, "model", None) or copy.deepcopy(model)
            self.own.model.load_state_dict(payload)
            return train(self.own.model, *clients[cid])

        def uplink_package(self):
            packages, self.cache = self.cache, []
            return packages

    trainer = Trainer()

    def train_cohort(cohort):
        trainer.local_process(model.state_dict(), cohort)
        return trainer.uplink_package()

    return federate(model, workload, train_cohort)


def pfl(model, clients, workload):
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data.dataset import Dataset
    from pfl.data.federated_dataset import FederatedDataset
    from pfl.data.sampling import get_user_sampler
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    ends = []

    class Timer(TrainingProcessCallback):
        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            ends.append(time.monotonic())
            return False, Metrics()

    model.loss = lambda inputs, labels, eval=False: cross_entropy(model(inputs), labels.long())
    model.metrics = lambda inputs, labels, eval=True: {}
    data = FederatedDataset(
        lambda client: Dataset(clients[client]), get_user_sampler("random", list(range(CLIENTS)))
    )
    FederatedAveraging().run(
        NNAlgorithmParams(
            workload.rounds,
            evaluation_frequency=10**6,
            train_cohort_size=workload.per_round,
            val_cohort_size=0,
        ),
        SimulatedBackend(data, None),
        PyTorchModel(model, torch.optim.SGD, torch.optim.SGD(model.parameters(), lr=1)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=LR, local_batch_size=BATCH),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[Timer()],
        send_metrics_to_platform=False,
    )
    return ends


def main(peer, name):
    workload = WORKLOADS[name]
    inputs, labels = map(torch.from_numpy, rows_of(workload, CLIENTS * ROWS))
    model, clients = workload.build(), list(zip(inputs.split(ROWS), labels.split(ROWS), strict=True))
    ends = {"plain": plain, "pfl": pfl, "blazefl": blazefl}[peer](model, clients, workload)
    seconds = statistics.median(b - a for a, b in itertools.pairwise(ends[WARM_UP_ROUNDS:]))
    accuracy = (model(inputs[:2000]).argmax(dim=1) == labels[:2000]).float().mean()
    print(json.dumps([workload.per_round / seconds, float(accuracy)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
