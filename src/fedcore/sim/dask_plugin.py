from distributed import WorkerPlugin

from fedcore.sim.pools import install, uninstall


class Install(WorkerPlugin):  # type: ignore[misc]
    def __init__(self, token: str, payload: bytes) -> None:
        self._token, self._payload = token, payload

    def setup(self, worker: object) -> None:
        install(self._token, self._payload)

    def teardown(self, worker: object) -> None:
        uninstall(self._token)
