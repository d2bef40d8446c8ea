"""The IFLF paper's protocol, and what its weights and its modulation withstand. Prints the docs' tables.

.venv/bin/python benchmarks/iflf.py DATA_FOLDER [protocol] [attack] [rates] [--seeds 5]
"""

from harness import print_tables, simulated, spread

METHODS = ["iflf", "fedavg", "fedprox", "fedadam"]
FAMILIES = {
    "FEMNIST": {"data": "femnist:{}/femnist", "goal": 0.7},
    "FLamby's Heart Disease": {"data": "heart:{}/heart_disease", "goal": 0.75},
    "FedGraphNN's Cora": {"data": "citation:{}/cora", "goal": 0.8},
    "CICIDS2017": {"data": "cicids:{}/cicids2017/native", "goal": 0.95},
}
MLP = {"data": "femnist:{}/femnist", "model": "mlp:hidden=64", "rounds": 80, "lr_decay": 0}
SKEWED = {
    "Digits, 10 clients": {"data": "digits"},
    "FEMNIST, 50 clients": MLP | {"clients": 50},
    "FEMNIST, 300 clients": MLP | {"clients": 300},
}


def runs_of(settings, folder, **options):
    return simulated(**settings | {"data": settings["data"].format(folder)}, explain=False, **options).runs


def protocol(folder, seeds):
    yield [
        "Set",
        "Method",
        "Accuracy",
        "Precision",
        "Recall",
        "F1",
        "Variance over sites",
        "Rounds to goal",
        "MB",
    ]
    for name, settings in FAMILIES.items():
        runs = runs_of(settings, folder, method=METHODS, rounds=100, seeds=seeds)
        for method, own in runs.groupby("method", sort=False):
            yield [
                f"{name}, goal {settings['goal']}" * (method == METHODS[0]),
                f"`{method}`",
                spread(own.accuracy),
                *(f"{own[key].mean():.3f}" for key in ("precision", "recall", "f1")),
                f"{own.accuracy_variance.mean():.4f}",
                spread(own.rounds_to_goal, "{:.0f}"),
                f"{(own.bytes_up + own.bytes_down).mean() / 1e6:,.1f}",
            ]


def attack(folder, seeds):
    yield ["Set", "Attackers", "FedAvg", "IFLF", "Points ahead"]
    for name, settings in SKEWED.items():
        for share in (0, 0.3):
            options = {"partition": "dirichlet:alpha=0.1", "attack": f"sign-flip:share={share}"}
            runs = runs_of(settings, folder, method=["fedavg", "iflf"], seeds=seeds, **options)
            plain, ours = (runs.accuracy[runs.method == method] for method in ("fedavg", "iflf"))
            yield [
                name,
                f"{share:.0%}",
                spread(plain),
                spread(ours),
                f"{100 * (ours.mean() - plain.mean()):+.1f}",
            ]


def rates(_, seeds):
    tried = [0.25, 1, 2, 20, 10_000]
    yield ["Digits", *(f"Rate {rate:,}" for rate in tried)]
    runs = simulated(
        mode=["sync", "semi-async"], method=["fedavg", "iflf"], lr=tried, seeds=seeds, explain=False
    ).runs
    for (mode, method), own in runs.groupby(["mode", "method"], sort=False):
        yield [f"`{method}`, {mode}", *(spread(own.accuracy[own.lr == rate]) for rate in tried)]


if __name__ == "__main__":
    print_tables(__doc__, [protocol, attack, rates], seeds=5)
