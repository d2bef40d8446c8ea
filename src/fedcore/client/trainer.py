"""Training for the built-in client: alone, privately, or stacked with other sites."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from fedcore.attacks import attack_of
from fedcore.client.choices import pick_device
from fedcore.client.memory import State
from fedcore.client.orders import Member, Order, Outcome
from fedcore.compression.transfer import Transfer, classes_in, pieces_of
from fedcore.data import Holding, Rows
from fedcore.job import Job
from fedcore.layout import Tensors, allocate_all
from fedcore.messages import Reply, Task, Validation
from fedcore.models import Binding
from fedcore.models.activity import note_step
from fedcore.preparation import Preparation
from fedcore.preparing.encoding import encode_holding
from fedcore.privacy import Record, promise_of
from fedcore.privacy.discretion import Discretion, of_known_classes
from fedcore.privacy.sgd import PrivateDescent, RowGradients
from fedcore.randomness import TORCH_GENERATOR, derive_seed, generator
from fedcore.training import LOCAL_RULES, Lesson
from fedcore.training.evaluation import outputs_for
from fedcore.training.objectives import RowByRow, objective_for
from fedcore.training.recipe import Effort, Recipe
from fedcore.training.shared import bind
from fedcore.training.stacked import SEGMENT, Held, Stack, dense_layers


class Trainer:
    """It holds one model, and can train it for any site."""

    def __init__(self, job: Job, preparation: Preparation, place: int = 0) -> None:
        """`place` is that of its architecture among the job's."""
        self.job, self.preparation, self.device = job, preparation, pick_device(job.device)
        if self.device.type == "cuda":  # or convolutions differ from run to run
            torch.backends.cudnn.deterministic = True
        self.spec, self._rule = job.models[place], LOCAL_RULES.build(job.local)
        self.model, self.binding = bind(self._rule, job, preparation, place, self.device)
        self._objective, self._attack = objective_for(preparation.target), attack_of(job)
        self._by_row = RowGradients(self.model, preparation) if isinstance(promise_of(job), Record) else None
        is_simple = job.optimizer == "sgd" and self._rule.only_pulls and not preparation.inputs.augment
        can_stack = is_simple and not self._by_row and isinstance(self._objective, RowByRow)
        self._layers = dense_layers(self.model, self.binding.layout) if can_stack else None

    @property
    def stacks(self) -> bool:
        """Whether sites that have one recipe can train together, and other threads beside them."""
        return self._layers is not None

    @property
    def is_personal(self) -> bool:
        return self._rule.is_personal

    def transfer(self) -> Transfer:
        return Transfer(self.job, *pieces_of(self.job), self.binding.layout, classes_in(self.preparation))

    def enrol(
        self,
        name: str,
        holding: Holding,
        *,
        attacks: bool = False,
        shares_rows: bool = False,
        discretion: Discretion | None = None,
    ) -> Member:
        # Thinning a class would make one row's presence depend on the others.
        thinning = None if discretion else generator(self.job.seed, "sample", name)
        holding = of_known_classes(holding, self.preparation) if discretion else holding
        train, *others = encode_holding(holding, self.preparation, thinning)
        if attacks:
            train = self._attack.poison(train, self.preparation, derive_seed(self.job.seed, "poison", name))
        train, validation, test = (rows.for_model(self.model) for rows in (train, *others))
        return Member(name, train, validation, test, attacks, shares_rows, discretion)

    def recipe(self, task: Task, examples: int) -> Recipe:
        all_rows = self.preparation.rows or examples * self.job.clients
        return Recipe.of(self.job, task, examples, all_rows if self._rule.shares else examples)

    def load(self, weights: Tensors, state: State) -> None:
        """Make the model a site's version of the global one."""
        self.binding.load(weights)
        self._rule.state = dict(state)
        self._rule.receive(self.model)

    def personalise(self, order: Order) -> None:
        """Make the model the one that the site ends with."""
        self.load(order.weights, order.state)
        with TORCH_GENERATOR:
            self._rule.personalise(
                self._lesson(order._replace(task=order.task.model_copy(update={"round": 1})))
            )

    def state_dict(self) -> Tensors:
        return Binding(self.model).state_dict()

    def _lesson(self, order: Order, stop: Callable[[], bool] = lambda: False) -> Lesson:
        rows, recipe = order.member.train, self.recipe(order.task, len(order.member.train))
        return Lesson(
            self.model,
            rows,
            self._objective,
            recipe,
            self._seed(order),
            partial(_noting_step, stop),
            order.task,
        )

    def _teach(self, order: Order, stop: Callable[[], bool]) -> Effort:
        lesson, discretion, task = self._lesson(order, stop), order.member.discretion, order.task
        if not (self._by_row and discretion and isinstance(promise := discretion.promise, Record)):
            return self._rule.train(lesson)
        recipe = self.recipe(task, discretion.claimed_rows)
        steps, noise = (
            promise.steps(self.job, discretion.claimed_rows, task),
            discretion.noise("sgd", task.turn),
        )
        descent = PrivateDescent(self.model, lesson.rows, self._objective, self._by_row, steps, noise)
        return (
            replace(lesson, recipe=recipe)
            .but(lr=recipe.lr * promise.shrinkage(task.round))
            .run(self._rule, descent)
        )

    def _train(self, order: Order, stop: Callable[[], bool]) -> Outcome:
        rule = self._rule
        self.load(order.weights, order.state)
        rule.wear(self.model)
        before = self._validate(order.member.validation)
        if rule.replaces("wear"):
            self.load(order.weights, order.state)
        effort = self._teach(order, stop)
        after = self._validate(order.member.validation)
        rule.keep(self.model)
        if rule.shares:
            sent = self.binding.dump(allocate_all(self.binding.layout.moving))
        else:
            sent = {name: tensor.clone() for name, tensor in order.weights.items()}
        return self._outcome(order._replace(state=rule.state), sent, effort, before, after)

    def _validate(self, rows: Rows) -> Validation | None:
        if not len(rows):
            return None
        outputs = outputs_for(self.model, rows, self.preparation.outputs)
        return self._objective.validation(outputs, rows.labels.cpu())

    def _train_together(
        self, layers: list[str], orders: Sequence[Order], stop: Callable[[], bool]
    ) -> list[Outcome]:
        objective, rows = self._objective, [order.member.train for order in orders]
        assert isinstance(objective, RowByRow)

        stack = Stack(layers, self.binding.layout, [order.weights[SEGMENT] for order in orders], self.device)
        held = Held.of([order.member.validation for order in orders])
        before = stack.validate(held, objective)
        recipe, seeds = self.recipe(orders[0].task, len(rows[0])), list(map(self._seed, orders))
        efforts = stack.train(rows, objective, recipe, self._rule, seeds, partial(_noting_step, stop))
        trained = ({SEGMENT: flat} for flat in stack.flat())
        return list(map(self._outcome, orders, trained, efforts, before, stack.validate(held, objective)))

    def _seed(self, order: Order) -> int:
        if self._by_row and (discretion := order.member.discretion):
            # Dropout and augmentation go by a row's place in its batch, which a known seed would give away.
            return int(discretion.noise("seed", order.task.turn).uniform(1) * 2**52)
        return derive_seed(self.job.seed, "train", order.member.name, order.task.turn)

    def _outcome(
        self,
        order: Order,
        trained: Tensors,
        effort: Effort,
        before: Validation | None,
        after: Validation | None,
    ) -> Outcome:
        metrics = {name: value for name, value in effort._asdict().items() if name != "rows"}
        examples = len(order.member.train)
        work = min(order.task.work, effort.rows / max(1, examples * self.job.epochs))
        if after and after.rows:
            metrics[self._objective.score] = after.correct / after.rows
        if order.member.attacks:
            layout, examples = self.binding.layout, self._attack.claim(examples)
            delta = self._attack.forge(layout.change(trained, order.weights), self._seed(order))
            trained = layout.changed_by(delta, order.weights, trained)
        reply = Reply(task=order.task.id, examples=examples, metrics=metrics, validation=before, work=work)
        return Outcome(reply, trained, order.state)


def _noting_step(stop: Callable[[], bool]) -> bool:
    note_step()
    return stop()
