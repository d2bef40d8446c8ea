"""Molecules written as SMILES, as in MoleculeNet's tables (Wu et al. 2018)."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedcore.data.dataset import DATASETS, LABEL, Dataset, Parts
from fedcore.data.inputs import Graphs
from fedcore.data.samples import Samples
from fedcore.errors import BadData
from fedcore.job import Job
from fedcore.tables import Reading, Table
from fedcore.text import plural

logger = logging.getLogger(__name__)

SMILES = ("smiles", "mol", "canonical smiles")
ELEMENTS = {number: place for place, number in enumerate((5, 6, 7, 8, 9, 14, 15, 16, 17, 35, 53), start=1)}
ONE_HOT = {
    "element": len(ELEMENTS) + 1,
    "degree": 6,
    "hydrogens": 5,
    "charge": 3,
    "hybridisation": 6,
    "aromatic": 2,
    "in a ring": 2,
}
WIDTHS = np.array(list(ONE_HOT.values()))


@DATASETS.register("molecules")
class Molecules(Dataset):
    """A table with a column of SMILES. Each molecule becomes a graph of its atoms."""

    # BBBP, ESOL, BACE, HIV, FreeSolv and Lipophilicity
    targets = (
        "p_np",
        "measured log solubility in mols per litre",
        "Class",
        "HIV_active",
        "expt",
        "exp",
        LABEL,
    )
    node_features = ONE_HOT
    extra = "molecules"

    def read(self, path: Path, reading: Reading, job: Job) -> Parts:
        from fedcore.tables.reading import read_table

        table = read_table(path, replace(reading, expected=SMILES))
        graphs = _graphs_of(table)
        valid = np.flatnonzero(graphs.node_counts)
        if invalid := len(table) - len(valid):
            logger.warning("%s: left out %s that RDKit cannot read.", path, plural(invalid, "molecule"))
        return {"": Samples(table, graphs).take(valid)}

    def from_table(self, table: Table) -> Samples:
        return Samples(table, _graphs_of(table))


def _graphs_of(table: Table) -> Graphs:
    """A molecule that cannot be read has no nodes."""
    from rdkit import Chem, rdBase

    places, spellings = table[table.first_of(SMILES) or SMILES[0]].spelt()
    with rdBase.BlockLogs():
        molecules = [Chem.MolFromSmiles(text) or Chem.Mol() for text in spellings]
    atoms = [_traits(atom) for molecule in molecules for atom in molecule.GetAtoms()]
    if not atoms:
        raise BadData(f"{table.source} holds no SMILES that RDKit can read.")
    features = np.zeros((len(atoms), WIDTHS.sum()), np.float32)
    np.put_along_axis(features, np.clip(atoms, 0, WIDTHS - 1) + np.cumsum(WIDTHS) - WIDTHS, 1, axis=1)
    edges = [np.stack(np.nonzero(Chem.GetAdjacencyMatrix(molecule))) for molecule in molecules]
    node_counts = np.array([molecule.GetNumAtoms() for molecule in molecules])
    graphs = Graphs(
        features, np.concatenate(edges, axis=1), node_counts, np.array([e.shape[1] for e in edges])
    )
    return graphs.take(places.astype(np.int64))


def _traits(atom: Any) -> tuple[int, ...]:
    return (
        ELEMENTS.get(atom.GetAtomicNum(), 0),
        atom.GetDegree(),
        atom.GetTotalNumHs(),
        atom.GetFormalCharge() + 1,
        int(atom.GetHybridization()),
        atom.GetIsAromatic(),
        atom.IsInRing(),
    )
