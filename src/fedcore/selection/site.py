from dataclasses import dataclass, field


@dataclass
class Site:
    """What the server remembers about a site. It is checkpointed, and selectors read it."""

    id: str
    share: int  # its part of a data set that all sites have
    number: int = 0  # its place in selectors' arrays
    examples: int = 0
    joined: bool = False  # it has been ready at least once
    left: bool = False  # by choice, so the quorum no longer counts on it
    turns: int = 0  # training tasks given
    last_round: int = 0  # in which it was given one
    updates: int = 0  # that went into the model
    rejected: int = 0
    late: int = 0  # updates that came when they were of no more use
    missed: int = 0  # times that the server stopped waiting for it
    seconds: float | None = None  # from handing out its last task to the answer
    transfer_seconds: float = 0.0  # the part of that which the network took
    work: float = 1.0  # done in that task, as a multiple of the job's epochs
    metrics: dict[str, float] = field(default_factory=dict)  # as last reported
    score: float | None = None  # of the last model that it received, on its validation rows
    resources: dict[str, float] = field(default_factory=dict)  # as it declares them
    shares_rows: bool = False  # its own operator has offered raw rows
    trust: float = 1.0  # the aggregator's
    quarantined_until: int = 0  # a round; 0 if it is not
    offences: list[str] = field(default_factory=list)  # the evidence, for each quarantine
    # Its last task that counted: now, and then at each of the last three checkpoints.
    lineage: list[int] = field(default_factory=list)

    @property
    def compute_seconds(self) -> float | None:
        """For a whole task, at the speed of its last."""
        return (
            None
            if self.seconds is None or not self.work
            else (self.seconds - self.transfer_seconds) / self.work
        )
