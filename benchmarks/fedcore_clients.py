"""One process of fedcore clients: fedcore_clients.py WORKLOAD PROCESS PORT CERTS"""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from workloads import STEP, WORKLOADS

import fedcore
from fedcore.net.listener import allow_open_files


def client(site, shapes, port, certs):
    model = torch.nn.ParameterList(torch.zeros(shape) for shape in shapes)
    weights = [parameter.detach() for parameter in model]
    with fedcore.join(model, id=site, examples=100, server=f"127.0.0.1:{port}", certs=certs) as rounds:
        for _ in rounds:
            for weight in weights:
                weight += STEP


if __name__ == "__main__":
    name, process, port, certs = sys.argv[1:]
    workload = WORKLOADS[name]
    sites = workload.ids_in(int(process))
    allow_open_files(2 * len(sites) + 256)
    with ThreadPoolExecutor(len(sites)) as pool:
        list(pool.map(lambda site: client(site, workload.shapes, port, certs), sites))
