"""What a site sends of an update, if the task asks for less than all of it."""

from fedcore.aggregation.sums import length
from fedcore.layout import Layout, Tensors
from fedcore.messages import MAX_METRICS, Failure, Reply, Task
from fedcore.thinning import thinned


class Outbox:
    def __init__(self) -> None:
        self._held: tuple[Reply, Tensors] | None = None

    @staticmethod
    def needs_start(task: Task) -> bool:
        return task.threshold is not None or task.kept < 1

    def pack(
        self, task: Task, reply: Reply, trained: Tensors, start: Tensors, layout: Layout
    ) -> tuple[Reply, Tensors]:
        self._held = None
        if task.threshold is not None and (own := length(layout.change(trained, start))) <= task.threshold:
            self._held = reply, trained
            metrics = dict([*reply.metrics.items()][: MAX_METRICS - 1]) | {"length": own}
            return reply.model_copy(update={"withheld": True, "metrics": metrics}), {}
        return reply, trained if task.kept == 1 else thinned(layout, task.kept, trained, start)

    def fetch(self, task: Task) -> tuple[Reply | Failure, Tensors]:
        if self._held is None:
            return Failure(task=task.id, reason="a restart, which lost the update"), {}
        (reply, trained), self._held = self._held, None
        return reply.model_copy(update={"task": task.id}), trained
