"""Errors meant for people: each names a cause and a remedy, and is shown without a traceback."""

from collections.abc import Mapping


class FedcoreError(Exception):
    """Something went wrong that the user can act on."""

    exit_status = 1


class Refused(FedcoreError):
    """The job cannot start as given. `fix` holds the options that would make it work, if known."""

    exit_status = 2

    def __init__(self, message: str, fix: Mapping[str, object] | None = None) -> None:
        super().__init__(message)
        self.fix = dict(fix or {})


class BadUpdate(FedcoreError):
    """One site's reply cannot be used. The run goes on without it."""


class Diverged(BadUpdate):
    """The site's training blew up, as it does at too high a learning rate."""


class ProtocolError(FedcoreError):
    """The peer sent something that the protocol does not allow."""


class BadData(Refused):
    """A site's data cannot be used. The message may quote it, so the server is told only `told`."""

    def __init__(self, message: str, told: str = "its data cannot be read") -> None:
        super().__init__(message)
        self.told = told
