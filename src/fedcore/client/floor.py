"""The least privacy that a site accepts. It judges the job itself, and then does what the job says."""

from dataclasses import dataclass

from fedcore.defaults import FEWEST_IN_A_SUM
from fedcore.errors import Refused
from fedcore.job import Job
from fedcore.privacy import promise_of
from fedcore.privacy.promises import USUAL_DELTA


@dataclass(frozen=True, kw_only=True)
class Floor:
    fewest_in_a_sum: int = 0
    epsilon: float | None = None
    delta: float = USUAL_DELTA

    @classmethod
    def of(cls, secure: bool | int, epsilon: float | None, delta: float | None) -> "Floor":
        """From the options of `join`."""
        if epsilon is not None and not 0 < epsilon < float("inf"):
            raise Refused(f"The maximum epsilon must be a positive number, not {epsilon}.")
        if delta is not None and (epsilon is None or not 0 <= delta < 1):
            raise Refused("The maximum delta lies from 0 to 1, and needs a maximum epsilon beside it.")
        if secure is not True and secure and secure < 2:
            raise Refused(f"A secure sum needs at least 2 sites, not {secure}.")
        fewest = FEWEST_IN_A_SUM if secure is True else int(secure)
        return cls(fewest_in_a_sum=fewest, epsilon=epsilon, delta=USUAL_DELTA if delta is None else delta)

    def check(self, job: Job) -> None:
        if problem := self._objection(job):
            raise Refused(f"This site requires {problem}.")

    def _objection(self, job: Job) -> str | None:
        if self.fewest_in_a_sum and not job.secure_aggregation:
            return "secure aggregation. The server must add --secure-aggregation"
        if self.fewest_in_a_sum > job.fewest_updates:
            fewest = self.fewest_in_a_sum
            return f"{fewest} sites in every secure sum. The server must add --quorum {fewest}"
        if self.epsilon is None:
            return None
        wanted = f"an epsilon of at most {self.epsilon:g}, with a delta of at most {self.delta:g}"
        if not (promise := promise_of(job)):
            return f"{wanted}. The server must add --dp, such as record:epsilon={self.epsilon:g}"
        if not promise.is_kept_by_sites:
            return f"{wanted}, and cannot check noise that the server adds. Use --dp record or local"
        if promise.epsilon > self.epsilon or promise.stated_delta > self.delta:
            return f"{wanted}, and the job has --dp {job.dp}"
        return None
