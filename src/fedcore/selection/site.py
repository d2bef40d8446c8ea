from dataclasses import dataclass, field


@dataclass
class Site:
    """What the server remembers about a site. It is checkpointed, and selectors read it."""

    id: str
    share: int  # its part of a data set that all sites have
    examples: int = 0
    joined: bool = False  # it has been ready at least once
    left: bool = False  # by choice, so the quorum no longer counts on it
    turns: int = 0  # training tasks given
    updates: int = 0  # that went into the model
    rejected: int = 0
    late: int = 0  # updates that came when they were of no more use
    missed: int = 0  # times that the server stopped waiting for it
    seconds: float | None = None  # from handing out its last task to the answer
    transfer_seconds: float = 0.0  # the part of that which the network took
    work: float = 1.0  # done in that task, as a multiple of the job's epochs
    metrics: dict[str, float] = field(default_factory=dict)  # as last reported
    # Its last task that counted: now, and then at each of the last three checkpoints.
    lineage: list[int] = field(default_factory=list)
