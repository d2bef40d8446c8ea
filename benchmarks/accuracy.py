"""Test scores on the real sets with default settings: federated, pooled and local, over several seeds.

.venv/bin/python benchmarks/accuracy.py DATA_FOLDER [SET ...] [--seeds 5] [--local]
"""

import argparse

from harness import simulated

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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("sets", nargs="*", default=list(SETS), help=", ".join(SETS))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--local", action="store_true", help="also train each site alone")
    options = parser.parse_args()
    methods = [None, "pooled", *(["local"] if options.local else [])]
    for name in options.sets:
        data, settings = SETS[name]
        result = simulated(data=data.format(options.folder), method=methods, seeds=options.seeds, **settings)
        for score in (
            result.summaries[0]["score"],
            *(key for key in ("attack_f1", "rmse") if key in result.table),
        ):
            cells = zip(methods, result.table[score], result.table[f"{score}_std"], strict=True)
            figures = "  ".join(
                f"{method or 'federated'} {mean:.3f} ± {std or 0:.3f}" for method, mean, std in cells
            )
            print(f"{name:11} {score:10} {figures}", flush=True)


if __name__ == "__main__":
    main()
