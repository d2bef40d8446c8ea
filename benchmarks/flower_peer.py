"""Flower's fastest path, start_server and start_client, over TLS. It runs in an environment of its own.

flower_peer.py WORKLOAD server|PROCESS PORT CERTS
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import flwr
import numpy as np
from workloads import STEP, WORKLOADS


class Client(flwr.client.NumPyClient):
    def fit(self, parameters, config):
        return [weight + np.float32(STEP) for weight in parameters], 100, {}


class TimedFedAvg(flwr.server.strategy.FedAvg):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.ends = []

    def aggregate_fit(self, server_round, results, failures):
        self.latest, metrics = super().aggregate_fit(server_round, results, failures)
        self.ends.append(time.monotonic())
        return self.latest, metrics


def server(workload, address, certs):
    zeros = flwr.common.ndarrays_to_parameters([np.zeros(shape, np.float32) for shape in workload.shapes])
    strategy = TimedFedAvg(
        fraction_evaluate=0,
        min_fit_clients=workload.clients,
        min_available_clients=workload.clients,
        initial_parameters=zeros,
    )
    identity = (certs / "server.pem").read_bytes()
    flwr.server.start_server(
        server_address=address,
        config=flwr.server.ServerConfig(num_rounds=workload.rounds),
        strategy=strategy,
        certificates=((certs / "ca.crt").read_bytes(), identity, identity),
    )
    final = flwr.common.parameters_to_ndarrays(strategy.latest)
    extremes = [float(f(weight)) for weight in final for f in (np.min, np.max)]
    print(json.dumps({"ends": strategy.ends, "extremes": [min(extremes), max(extremes)]}))


def client(address, certs):
    authority = (certs / "ca.crt").read_bytes()
    flwr.client.start_client(server_address=address, client=Client().to_client(), root_certificates=authority)


if __name__ == "__main__":
    name, role, port, certs = sys.argv[1:]
    workload, address = WORKLOADS[name], f"127.0.0.1:{port}"
    if role == "server":
        server(workload, address, Path(certs))
    else:
        sites = workload.ids_in(int(role))
        with ThreadPoolExecutor(len(sites)) as pool:
            list(pool.map(lambda _: client(address, Path(certs)), sites))
