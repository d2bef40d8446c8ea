"""Test scores on the real sets with default settings: federated, pooled and local, over several seeds.

.venv/bin/python benchmarks/accuracy.py DATA_FOLDER [SET ...] [--seeds 5]
"""

import argparse

from harness import markdown, simulated

LOANS = {"target": "interest_rate", "site_column": "state", "drop": ["grade", "sub_grade"]}
SETS = {
    "heart": ("heart:{}/heart_disease", {}),
    "tcga": ("tcga:{}/tcga_brca", {}),
    "penguins": ("{}/tabular/penguins_raw.csv", {"target": "Species", "site_column": "Island"}),
    "loans": ("{}/tabular/loans_full_schema.csv.gz", LOANS),
    "cicids": ("cicids:{}/cicids2017/native", {}),
    "cicids-all": ("cicids:{}/cicids2017", {}),
    "femnist": ("femnist:{}/femnist", {}),
    "breast": ("medmnist:{}/medmnist", {}),
    "skin": ("images:{}/skin_lesions", {}),
    "cora": ("citation:{}/cora", {}),
    "citeseer": ("citation:{}/citeseer", {}),
    "mutag": ("tu:{}/tu/MUTAG.zip", {}),
    "proteins": ("tu:{}/tu/PROTEINS.zip", {}),
    "bbbp": ("molecules:{}/moleculenet/BBBP.csv.gz", {}),
    "esol": ("molecules:{}/moleculenet/delaney-processed.csv.gz", {}),
}


def rows(folder, names, seeds):
    yield ["Set", "Score", "Federated", "Pooled", "Local"]
    for name in names:
        data, settings = SETS[name]
        methods = [None, "pooled", *["local"] * (name in ("heart", "tcga", "penguins"))]
        result = simulated(data=data.format(folder), method=methods, seeds=seeds, **settings)
        for score in [result.summaries[0]["score"], *["attack_f1"] * ("attack_f1" in result.table)]:
            cells = zip(result.table[score], result.table[f"{score}_std"], strict=True)
            yield [f"`{name}`", score, *(f"{mean:.3f} ± {std or 0:.3f}" for mean, std in cells), ""][:5]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("sets", nargs="*", default=list(SETS), help=", ".join(SETS))
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    markdown(rows(options.folder, options.sets, options.seeds))
