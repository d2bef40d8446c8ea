"""Where computation runs: in other processes here, or on a Dask cluster. Results never depend on which."""

import os
import pickle
import signal
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, as_completed
from typing import Any

import torch

from fedcore import extras
from fedcore.errors import FedcoreError, Refused

CONNECT_SECONDS = 10
# loky would take a worker's growing cache of rows for a leak, and restart it.
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}

_installed: dict[str, Any] = {}  # in a worker: what each pool has sent it


def install(token: str, payload: bytes) -> None:
    _installed[token] = pickle.loads(payload)


def _call(token: str, work: bytes) -> bytes:
    """Plain pickles both ways: the pools' own would move each tensor through shared memory."""
    torch.set_num_threads(1)
    function, arguments = pickle.loads(work)
    return pickle.dumps(function(_installed[token], *arguments))


class Pool(ABC):
    """Runs `function(shared, *arguments)`, where `shared` goes to each worker only once."""

    def __init__(self) -> None:
        self._token = f"fedcore-{uuid.uuid4().hex}"

    def submit(self, function: Callable[..., Any], *arguments: object) -> Any:
        return self._submit(pickle.dumps((function, arguments)))

    @abstractmethod
    def _submit(self, work: bytes) -> Any: ...

    @abstractmethod
    def result(self, future: Any) -> Any: ...

    @abstractmethod
    def as_completed(self, futures: Iterable[Any]) -> Iterator[Any]: ...

    @abstractmethod
    def close(self) -> None: ...


class Processes(Pool):
    """loky starts them without running the caller's script again, so a notebook or a bare script works."""

    def __init__(self, shared: object, workers: int) -> None:
        from loky import ProcessPoolExecutor

        super().__init__()
        arguments = (os.getpid(), self._token, pickle.dumps(shared))
        self._executor = ProcessPoolExecutor(workers, initializer=_start, initargs=arguments, env=ENVIRONMENT)
        self._started = [self._executor.submit(int) for _ in range(workers)]

    @property
    def is_ready(self) -> bool:
        return all(future.done() for future in self._started)

    def _submit(self, work: bytes) -> Any:
        return self._executor.submit(_call, self._token, work)

    def result(self, future: "Future[bytes]") -> Any:
        from loky import BrokenProcessPool

        try:
            return pickle.loads(future.result())
        except BrokenProcessPool:
            raise FedcoreError(
                "A worker process died, perhaps for lack of memory. Try fewer --workers."
            ) from None

    def as_completed(self, futures: Iterable[Any]) -> Iterator[Any]:
        return as_completed(futures)

    def close(self) -> None:
        self._executor.shutdown(kill_workers=True)


def _start(parent: int, token: str, payload: bytes) -> None:
    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=follow_parent, daemon=True).start()
    install(token, payload)


class Cluster(Pool):
    """The scheduler keeps `shared` for workers that start later, and repeats the work of one that is lost."""

    def __init__(self, shared: object, address: str) -> None:
        extras.require("cluster")
        from distributed import Client

        from fedcore.sim.dask_plugin import Install

        super().__init__()
        try:
            self._client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError):
            raise Refused(
                f"No Dask scheduler answers at {address}. Start one with `dask scheduler`."
            ) from None
        try:
            self._client.wait_for_workers(1, timeout=6 * CONNECT_SECONDS)
            self._client.register_plugin(Install(self._token, pickle.dumps(shared)), name=self._token)
        except (TimeoutError, ImportError) as error:
            self._client.close()
            raise Refused(
                f"The cluster at {address} has no worker with fedcore installed ({error})."
            ) from None

    def _submit(self, work: bytes) -> Any:
        return self._client.submit(_call, self._token, work, pure=False)

    def result(self, future: Any) -> Any:
        from concurrent.futures import CancelledError

        from distributed import KilledWorker

        try:
            return pickle.loads(future.result())
        except (KilledWorker, CancelledError, OSError) as error:
            raise FedcoreError(f"The cluster failed: {error}. Run the same command to go on.") from None

    def as_completed(self, futures: Iterable[Any]) -> Iterator[Any]:
        from distributed import as_completed

        yield from as_completed(list(futures), loop=self._client.loop)

    def close(self) -> None:
        if self._client.status == "running":
            self._client.unregister_worker_plugin(self._token)
        self._client.close()


def uninstall(token: str) -> None:
    _installed.pop(token, None)
