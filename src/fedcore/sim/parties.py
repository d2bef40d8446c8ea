"""The parties' end of the virtual port. A call takes its work times the device's seconds for a row."""

from collections.abc import Sequence
from pathlib import Path

from fedcore.data.population import ByColumns
from fedcore.errors import FedcoreError
from fedcore.identity.signing import Throwaways
from fedcore.layout import PACKED, Tensors, bytes_of
from fedcore.messages import Call, Message, Reply, Welcome
from fedcore.programs.port import Connected, Received
from fedcore.selection.candidates import MEGABIT
from fedcore.sim.devices import Devices
from fedcore.sim.port import VirtualPort, size_of
from fedcore.vertical.member import Belongings
from fedcore.vertical.party import Party
from fedcore.vertical.relay import as_mail


class VirtualParties:
    def __init__(self, port: VirtualPort, population: ByColumns, names: Sequence[str], folder: Path) -> None:
        self._port, self._population, self._folder = port, population, folder
        self._shares, devices = {name: share for share, name in enumerate(names)}, Devices(population.job)
        self._devices = {name: devices[share] for name, share in self._shares.items()}
        self._identities, self._parties = Throwaways(), dict[str, Party]()
        port.sites = self
        port.arrived.extend(map(Connected, names))

    def refused(self, site: str, reason: str) -> None:
        pass  # the program raises the cause itself

    def receive(self, site: str, message: Message, tensors: Tensors, size: int) -> None:
        try:
            if isinstance(message, Welcome):
                table, key = self._population.samples(self._shares[site]).table, self._population.key
                own = Belongings(table=table, key=key, identity=self._identities(site), is_simulated=True)
                self._parties[site] = Party(
                    message.job, message.run, own, None, self._folder / f"site-{site}"
                )
            elif isinstance(message, Call) and message.action != "end":
                self._answer(site, message, tensors, size)
        except FedcoreError as error:
            raise type(error)(f"Party {site}: {error}") from None

    def _answer(self, site: str, call: Call, tensors: Tensors, size: int) -> None:
        mail, work = self._parties[site].answer(call, bytes_of(tensors[PACKED]))
        event, device = Received(site, Reply(task=call.id), as_mail(mail)), self._devices[site]
        self._port.bytes_up += (sent := size_of(event.message, event.tensors))
        seconds = (size / device.down + sent / device.up) / MEGABIT + work * device.seconds_per_row
        self._port.clock.at(self._port.now() + seconds, self._port.arrived.append, event)
