"""Test accuracy of each defence under each attack, with 20% attackers. Prints the docs' tables.

.venv/bin/python benchmarks/defences.py DATA_FOLDER [--set femnist] [--mode sync] [--defence auto] [--seeds 2]
"""

import argparse
import itertools

from harness import markdown, simulated

SETS = {
    "femnist": {"data": "femnist:{}/femnist", "model": "mlp:hidden=64", "per_round": 20, "rounds": 100},
    "cicids": {
        "data": "cicids:{}/cicids2017/native",
        "clients": 20,
        "partition": "dirichlet:alpha=0.5",
        "rounds": 40,
    },
}
UNTARGETED = ["sign-flip", "label-flip", "gaussian", "ipm:epsilon=5", "alie:z=1.5", "mimic", "inflate"]
ATTACKS = [None, *UNTARGETED, "backdoor:label=1"]
# f is the attackers' share of a cohort of 20, or of a buffer of 10.
DEFENCES = ["fedavg", "auto", "multi-krum:f={}", "nnm:f={0}+trimmed-mean:f={0}"]


HEADER = [
    *("Set and mode", "Defence", "None", *(attack.partition(":")[0] for attack in UNTARGETED)),
    *("Worst", "Backdoor success", "Quarantined: honest; attackers"),
]


def rows(folder, name, mode, defences, seeds):
    settings = SETS[name] | {"data": SETS[name]["data"].format(folder)}
    for defence in defences:
        defence = defence.format(4 if mode == "sync" else 2)
        result = simulated(mode=mode, aggregator=defence, attack=ATTACKS, seeds=seeds, **settings)
        accuracies = result.table.accuracy.tolist()[:-1]
        honest = attackers = honest_in_all = attackers_in_all = 0
        for run in result.summaries:
            caught, bad = set(run["quarantined"]), set(run.get("attackers", ()))
            honest, honest_in_all = (
                honest + len(caught - bad),
                honest_in_all + len(run["per_client"]) - len(bad),
            )
            attackers, attackers_in_all = attackers + len(caught & bad), attackers_in_all + len(bad)
        yield [
            f"{name}, {mode}",
            f"`{defence}`",
            *(f"{value:.3f}" for value in [*accuracies, min(accuracies[1:])]),
            f"{result.table.attack_success_rate.iloc[-1]:.2f}",
            f"{honest / honest_in_all:.1%}; {attackers / attackers_in_all:.0%}" * (defence == "auto"),
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    for option in ("--set", "--mode", "--defence"):
        parser.add_argument(option, action="append")
    parser.add_argument("--seeds", type=int, default=2)
    options = parser.parse_args()
    cases = itertools.product(options.set or SETS, options.mode or ["sync", "semi-async"])
    parts = (rows(options.folder, *case, options.defence or DEFENCES, options.seeds) for case in cases)
    markdown(itertools.chain([HEADER], *parts))


if __name__ == "__main__":
    main()
