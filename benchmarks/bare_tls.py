"""The floor under a round: the same bytes over mutual TLS and one float32 sum, with no framework at all.

bare_tls.py WORKLOAD CERTS
"""

import asyncio
import json
import math
import os
import socket
import sys
import time
from pathlib import Path

import numpy as np
import uvloop
from workloads import STEP, WORKLOADS

from fedcore.identity.credentials import server_credentials, site_credentials
from fedcore.net.stream import Stream


async def receive(stream, array):
    buffer = array.view(np.uint8).data
    while buffer := stream.fill(buffer):
        await stream.readable()


async def send(stream, array):
    data = array.view(np.uint8).data
    await stream.write([data[:1], *(data[start : start + 2**20] for start in range(1, len(data), 2**20))])


async def clients(count, address):
    context = site_credentials(CERTS, "1").context

    async def client():
        stream, weights = (
            Stream(socket.create_connection(address), context, "localhost"),
            np.empty(SIZE, "f4"),
        )
        await stream.handshake()
        for _ in range(WORKLOAD.rounds):
            await receive(stream, weights)
            weights += STEP
            await send(stream, weights)
        await stream.close(linger=60)

    await asyncio.gather(*(client() for _ in range(count)))


async def server(listening):
    context = server_credentials(CERTS).context
    streams = [Stream(listening.accept()[0], context) for _ in range(WORKLOAD.clients)]
    await asyncio.gather(*(stream.handshake() for stream in streams))
    weights, ends, spare = np.zeros(SIZE, "f4"), [], []

    async def exchange(stream, total):
        await send(stream, weights)
        await stream.readable()
        update = spare.pop() if spare else np.empty_like(weights)
        await receive(stream, update)
        total += update
        spare.append(update)

    for _ in range(WORKLOAD.rounds):
        total = np.zeros_like(weights)
        await asyncio.gather(*(exchange(stream, total) for stream in streams))
        weights = total / len(streams)
        ends.append(time.monotonic())
    await asyncio.gather(*(stream.close() for stream in streams))
    print(json.dumps({"ends": ends, "extremes": [float(weights.min()), float(weights.max())]}))


if __name__ == "__main__":
    WORKLOAD, CERTS = WORKLOADS[sys.argv[1]], Path(sys.argv[2])
    SIZE = sum(map(math.prod, WORKLOAD.shapes))
    with socket.create_server(("127.0.0.1", 0), backlog=WORKLOAD.clients) as listening:
        for process in range(WORKLOAD.processes):
            if not os.fork():
                uvloop.run(clients(len(WORKLOAD.ids_in(process)), listening.getsockname()))
                os._exit(0)
        uvloop.run(server(listening))
    for _ in range(WORKLOAD.processes):
        os.wait()
