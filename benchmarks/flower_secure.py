"""Flower's SecAgg+, with pipes in place of its network and without Ray. It runs in an environment of its own.

flower_secure.py WORKLOAD SHARES THRESHOLD
"""

import json
import logging
import multiprocessing
import pickle
import sys
import time
from types import SimpleNamespace

import flwr
import numpy as np
from flower_peer import Client
from flwr.app import ConfigRecord, Context, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.compat.common import recorddict_compat
from flwr.server.workflow import SecAggPlusWorkflow, constant
from flwr.supercore.task_identity import TaskIdentity
from workloads import WORKLOADS

ROUNDS = 2


def context_of(node):
    return Context(run_id=1, node_id=node, node_config={}, state=RecordDict(), run_config={})


def host(pipe, nodes):
    app = flwr.client.ClientApp(lambda context: Client().to_client(), mods=[secaggplus_mod])
    contexts = {node: context_of(node) for node in nodes}
    while True:
        pipe.send(
            [
                app(message, contexts[message.metadata.dst_node_id])
                for message in map(pickle.loads, pipe.recv())
            ]
        )


class Pipes:
    def __init__(self, workload):
        self._ends = []
        for process in range(workload.processes):
            ours, theirs = multiprocessing.Pipe()
            multiprocessing.Process(target=host, args=(theirs, workload.ids_in(process)), daemon=True).start()
            self._ends.append((ours, workload.ids_in(process)))

    def send_and_receive(self, messages, timeout):
        """Each is pickled alone, since messages share records, which a client changes."""
        for pipe, nodes in self._ends:
            pipe.send(
                [pickle.dumps(message) for message in messages if message.metadata.dst_node_id in nodes]
            )
        return [reply for pipe, _ in self._ends for reply in pipe.recv()]


def main(workload, shares, threshold):
    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    strategy = flwr.server.strategy.FedAvg(
        min_fit_clients=workload.clients, min_available_clients=workload.clients
    )
    context, grid, seconds = flwr.server.LegacyContext(context_of(0), strategy=strategy), Pipes(workload), []
    for node in range(1, workload.clients + 1):
        context.client_manager.register(SimpleNamespace(cid=str(node), node_id=node))
    zeros = flwr.common.ndarrays_to_parameters([np.zeros(shape, np.float32) for shape in workload.shapes])
    context.state[constant.MAIN_PARAMS_RECORD] = recorddict_compat.parameters_to_arrayrecord(zeros, True)
    for number in range(1, ROUNDS + 1):
        context.state.config_records[constant.MAIN_CONFIGS_RECORD] = ConfigRecord(
            {constant.Key.CURRENT_ROUND: number}
        )
        began = time.monotonic()
        SecAggPlusWorkflow(shares, threshold)(grid, context)
        seconds.append(time.monotonic() - began)
    mean = float(context.state[constant.MAIN_PARAMS_RECORD].to_numpy_ndarrays()[0].mean())
    print(json.dumps({"seconds": min(seconds), "step": mean / ROUNDS}))


if __name__ == "__main__":
    main(WORKLOADS[sys.argv[1]], *map(int, sys.argv[2:]))
