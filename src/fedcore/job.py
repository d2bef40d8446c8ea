"""A job: every setting of a run. One definition serves as flag, TOML key and Python keyword."""

from operator import not_
from typing import Any, Literal

import tomli_w
from pydantic import BaseModel, ConfigDict, Field

from fedcore.defaults import (
    FEWEST_IN_A_SUM,
    PUBLICLY_ENCODED,
    implied_by,
    split_data,
)
from fedcore.pieces import names_a_file
from fedcore.presets import METHODS

FORMAT = 1
EXTERNAL = "external"
MAX_CLIENTS = 1_000_000
EXPERIMENT_CLIENTS = 10
MAX_PARTIES = 32
EXPERIMENT_PARTIES = 3

Mode = Literal["sync", "semi-async", "async"]

# Options that name columns. Each may be repeated, which makes a list and not a comparison.
LISTS = ("drop", "category", "number")
COLUMNS = ("target", "event", "site_column", "key", *LISTS)
DATA_OPTIONS = frozenset({"data", "task", "image_size", "partition", "clients", "seed", *COLUMNS}) - {"key"}

SITE_CODE = ("model", "local", "partition", "codec", "split")  # these run at the sites

SIMULATION_ONLY = ("bandwidth", "availability", "trace")
EXPERIMENT_ONLY = ("speeds", "speed_change", "dropout", "volunteers", "attack", "holders", *SIMULATION_ONLY)

# How long and for whom the server waits, and what it writes. An operator may change these when resuming.
ADJUSTABLE = frozenset({"deadline", "quorum", "patience", "max_examples", "report", "tensorboard"})


def _option(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


def _is_none(value: object) -> bool:
    return value is None


class Job(BaseModel):
    """Build one with `completion.make_job`, which fills in the defaults that depend on other settings."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    data: str = _option(
        "digits",
        "A table, a folder of them, FORMAT:PATH, digits or synthetic. With a format alone, sites bring "
        "their own.  [default: digits; table if there is a --target]",
    )
    target: str | None = _option(None, "The column to predict; in survival, the time.")
    event: str | None = _option(None, "For survival: the column that is 1 for an event and 0 if censored.")
    task: Literal["classification", "regression"] | None = _option(
        None, "classification or regression.  [default: by the target's values]"
    )
    site_column: str | None = _option(None, "The column that names each row's site.")
    drop: tuple[str, ...] = _option((), "A column to leave out. Repeat it for each.")
    category: tuple[str, ...] = _option((), "A column of codes to treat as categories. Repeat it for each.")
    number: tuple[str, ...] = _option((), "A column of numbers to keep, though it looks like an identifier.")
    balance: float = _option(
        0.0,
        "Predict as if no class had less than this share of the commonest's rows.  [default: by data]",
        ge=0,
        le=1,
    )
    image_size: int | None = _option(
        None, "Images' side in pixels.  [default: theirs, up to 224]", ge=4, le=576
    )
    partition: str | None = _option(
        None, "How one set is divided among the sites.  [default: natural, or dirichlet:alpha=0.5]"
    )
    model: str = _option(
        "mlp",
        "linear, mlp, cnn, gcn, gin, FILE.py:function, or external (sites bring their own loop). "
        "Several, as in 'mlp|cnn', are dealt to the sites.  "
        "[default: by data]",
    )
    init: str | None = _option(None, "A .safetensors file with the initial weights.")

    method: str | None = _option(None, f"A published method, as a preset: {', '.join(METHODS)}.")
    mode: Mode = _option("sync", "When updates are applied: sync, semi-async or async.")
    aggregator: str = _option(
        "fedavg",
        "How updates are combined, such as auto, nnm:f=2+krum:f=2 or FILE.py:name.  "
        "[default: fedavg; outside sync, fair]",
    )
    selector: str = _option("random", "How sites are chosen, such as balanced or oort.")
    local: str = _option("plain", "The rule for local training.")
    server_step: str = _option(None, "How the aggregate moves the model.  [default: by data and mode]")
    staleness: str = _option("polynomial", "How old updates are discounted: constant, polynomial, hinge.")
    modulation: str = _option("steady", "How the server adjusts the sites' learning rate: steady, variance.")
    codec: str | None = _option(
        None, "How updates are compressed, such as top-k, double-ended or int8.", exclude_if=_is_none
    )
    split: str | None = _option(
        None, "Send only part of the model: layerwise or branches.", exclude_if=_is_none
    )

    dp: str | None = _option(
        None,
        "Differential privacy: record, central, local or mapa, as in record:epsilon=8.",
        exclude_if=_is_none,
    )
    public: str | None = _option(
        None, "Public or made-up rows: for distillation, or for the encoding under --dp.", exclude_if=_is_none
    )
    vertical: str | None = _option(
        None, "Parties hold different columns: split, vafl, cascade, vfb2 or afsgd-vp.", exclude_if=_is_none
    )
    parties: int | None = _option(
        None,
        "How many share the columns.  [default: 2; in bench 3]",
        ge=2,
        le=MAX_PARTIES,
        exclude_if=_is_none,
    )
    holders: int | None = _option(
        None,
        "In an experiment: how many parties share the labels.  [default: by method]",
        ge=1,
        exclude_if=_is_none,
    )
    key: str | None = _option(None, "The column by which parties match their rows.", exclude_if=_is_none)
    secure_aggregation: bool = _option(False, "The server sees only sums over sites.", exclude_if=not_)
    ledger: bool = _option(False, "Keep a signed record of the run, for `fedcore audit`.", exclude_if=not_)
    keep_updates: bool = _option(
        False, "Keep every update with the ledger, so that an audit can replay the run.", exclude_if=not_
    )

    clients: int = _option(
        2, "Sites to wait for.  [default: 2; in bench the data's own, or 10]", ge=1, le=MAX_CLIENTS
    )
    per_round: int = _option(None, "Sites training at once.  [default: all; fewer for femnist]", ge=1)
    rounds: int = _option(
        60, "Length. Outside sync, a round is per-round updates.  [default: by data]", ge=1, le=10**9
    )
    buffer: int | None = _option(None, "Aggregate as soon as this many updates are in.", ge=1)
    deadline: float | None = _option(None, "Aggregate what has arrived after this many seconds.", gt=0)
    partial_work: bool = _option(False, "A site that cannot finish in time sends what it has done.")
    quorum: int | None = _option(None, "Never aggregate fewer updates than this.", ge=1)
    patience: float = _option(30.0, "Least seconds to wait for a site that shows no progress.", ge=1)
    max_staleness: int | None = _option(None, "Discard updates more versions old than this.", ge=0)
    max_examples: int | None = _option(None, "The most rows that a site may claim to hold.", ge=1)

    optimizer: Literal["sgd", "adam"] = _option("sgd", "The local optimiser: sgd or adam.")
    lr: float = _option(None, "The local learning rate.  [default: by data and optimiser]", gt=0)
    lr_decay: float = _option(
        0.0, "The share of the rate gone by the end, along a cosine.  [default: by data]", ge=0, le=1
    )
    penalty: float = _option(0.0, "An L2 penalty on the loss summed over all rows.  [default: by data]", ge=0)
    epochs: int = _option(2, "Passes over a site's rows in each task.  [default: by data]", ge=1, le=100_000)
    batch_size: int | None = _option(None, "Rows in each local step.  [default: by data]", ge=1, le=2**31)
    seed: int = _option(0, "The seed of every random choice.", ge=0, lt=2**63)
    device: str = _option("auto", "Where sites train: auto, cpu, cuda or cuda:N.")

    goal: float | None = _option(
        None, "An accuracy, R2 or C-index; the result says when it was reached.", gt=0, le=1
    )
    explain: bool = _option(False, "After training, pool each site's SHAP values into feature importance.")
    baseline: bool = _option(
        False,
        "Each site also trains alone, to show whether joining helped.  [default: with personal models]",
        exclude_if=not_,
    )
    report: bool = _option(True, "Write report.html and its figures.")
    tensorboard: bool = _option(False, "Log each round for TensorBoard.")

    speeds: str | None = _option(None, "How fast the devices are.  [default: lognormal:sigma=1]")
    speed_change: int | None = _option(None, "Every device draws a new speed after this many rounds.", ge=1)
    bandwidth: str | None = _option(
        None, "Their links, such as lognormal:down=20,up=5.  [default: unlimited]"
    )
    availability: str | None = _option(None, "When they are online, such as exponential:on=60,off=60.")
    trace: str | None = _option(None, "A table with a device in each row.")
    dropout: float = _option(0.0, "The chance that a device drops a task.", ge=0, lt=1)
    volunteers: float = _option(0.0, "The share of the clients that offer raw rows.", ge=0, le=1)
    attack: str | None = _option(None, "What some clients do, such as sign-flip:share=0.2.")

    @property
    def models(self) -> list[str]:
        return [spec.strip() for spec in self.model.split("|")]

    @property
    def has_public_encoding(self) -> bool:
        """Whether privacy needs no survey of the sites' data."""
        return bool(self.public) or self.model == EXTERNAL or split_data(self.data)[0] in PUBLICLY_ENCODED

    @property
    def can_hide_cohorts(self) -> bool:
        """Whether a draw alone decides who takes part in a round, and nothing needs to show it."""
        others = self.buffer or self.deadline or self.quorum or self.secure_aggregation
        return self.mode == "sync" and self.per_round < self.clients and not others

    @property
    def fewest_updates(self) -> int:
        return self.quorum or (FEWEST_IN_A_SUM if self.secure_aggregation else 1)

    def differences(self, other: "Job") -> list[str]:
        """The options that make `other` another job, as opposed to the same one adjusted."""
        return [key for key, value in self if key not in ADJUSTABLE and getattr(other, key) != value]

    def site_files(self) -> dict[str, str]:
        """The options for which each site must name its own copy of a file."""
        return {name: spec for name in SITE_CODE if names_a_file(spec := getattr(self, name) or "")}

    def to_toml(self) -> str:
        settings = self.model_dump(exclude_none=True)
        if self.vertical or implied_by(settings).get("baseline"):  # or reading the file would turn it on
            settings["baseline"] = self.baseline
        return tomli_w.dumps({"format": FORMAT, **settings})


SWITCHES = tuple(name for name, field in Job.model_fields.items() if field.annotation is bool)
