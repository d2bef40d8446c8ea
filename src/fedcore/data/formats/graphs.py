"""FedGraphNN's citation and TU tasks, from their source formats."""

import io
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcore.data.dataset import DATASETS, LABEL, SITE, Dataset, Parts
from fedcore.data.formats.files import one_file_like
from fedcore.data.inputs import Graphs, Nodes
from fedcore.data.samples import Samples
from fedcore.errors import BadData
from fedcore.job import Job
from fedcore.preparation import Preparation
from fedcore.tables import Column, Reading, Table
from fedcore.tables.column import Indices

ROW_LENGTH = 8  # of a node's features; with 1, plain SGD hardly moves
MOST_DEGREE = 32
MOST_NODE_LABELS = 10_000


def _content(file: Path) -> bytes:
    from fedcore.tables.source import opened

    with opened(file) as stream:
        return stream.read()


def _undirected(edges: Indices) -> Indices:
    """Each edge once in either direction, and none from a node to itself."""
    both = np.concatenate([edges, edges[::-1]], axis=1)
    size = both.max(initial=0) + 1
    return np.stack(np.divmod(np.unique((both[0] * size + both[1])[both[0] != both[1]]), size))


@DATASETS.register("citation")
class Citation(Dataset):
    """A citation graph in LINQS's .content and .cites files. Its sites are groups of Louvain communities."""

    clients = 10
    extra = "graph"

    def read(self, path: Path, reading: Reading, job: Job) -> Parts:
        import networkx

        samples, nodes = _read_citations(path)
        graph = networkx.empty_graph(len(samples))
        graph.add_edges_from(nodes.edges.T.tolist())
        community = np.empty(len(samples))
        for number, members in enumerate(networkx.community.louvain_communities(graph, seed=0), start=1):
            community[list(members)] = number
        return {"": Samples(samples.table.adding(Column(SITE, "number", community)), nodes)}

    def read_new(self, path: Path, reading: Reading, preparation: Preparation) -> Samples:
        return _read_citations(path)[0]


def _read_citations(path: Path) -> tuple[Samples, Nodes]:
    content = one_file_like(path, "*.content")
    cites = one_file_like(content.parent, content.name.partition(".content")[0] + ".cites")
    try:
        lines = [line for line in _content(content).decode("utf-8-sig").splitlines() if line.strip()]
        ids, labels = [line.split(None, 1)[0] for line in lines], [line.rsplit(None, 1)[1] for line in lines]
        words = np.loadtxt(
            lines, np.float32, usecols=range(1, len(lines[0].split()) - 1), ndmin=2, comments=None
        )
        place = {paper: index for index, paper in enumerate(ids)}
        ends = [place.get(paper, -1) for paper in _content(cites).decode("utf-8-sig").split()]
        edges = np.array(ends, np.int64).reshape(-1, 2).T
    except (ValueError, IndexError):
        raise BadData(
            f"{content} must have an id, the features and a class on each line, and {cites.name} two ids."
        ) from None
    words *= ROW_LENGTH / np.linalg.norm(words, axis=1, keepdims=True).clip(min=1e-12)
    nodes = Nodes(
        words, _undirected(edges[:, (edges >= 0).all(axis=0)])
    )  # some cited papers are not in the set
    return Samples(
        Table([Column.of_text("paper", ids), Column.of_text(LABEL, labels)], len(ids), str(path)), nodes
    ), nodes


@DATASETS.register("tu")
class Tu(Dataset):
    """One of the TU collection's sets of graphs (Morris et al. 2020), as its zip or its folder."""

    extra = "graph"

    def read(self, path: Path, reading: Reading, job: Job) -> Parts:
        return {"": _read_tu(path)}

    def read_new(self, path: Path, reading: Reading, preparation: Preparation) -> Samples:
        return _read_tu(path)


def _read_tu(path: Path) -> Samples:
    try:
        files = _tu_files(path)

        def numbers(name: str) -> NDArray[Any] | None:
            return (
                np.loadtxt(io.BytesIO(files[name]), delimiter=",", ndmin=2, encoding="utf-8-sig")
                if name in files
                else None
            )

        links, owners = (
            np.loadtxt(io.BytesIO(files[n]), np.int64, delimiter=",", encoding="utf-8-sig") - 1
            for n in ("A", "graph_indicator")
        )
        edges, node_counts = _undirected(links.reshape(-1, 2).T), np.bincount(owners)
        if links.min(initial=0) < 0 or (np.diff(owners) < 0).any() or not node_counts.all():
            raise ValueError("its nodes must count from 1, graph by graph")
        if (owners[edges[0]] != owners[edges[1]]).any():
            raise ValueError("an edge joins two graphs")
        features = _node_features(numbers("node_attributes"), numbers("node_labels"), edges, len(owners))
        targets = numbers("graph_labels" if "graph_labels" in files else "graph_attributes")
        columns = (
            [] if targets is None else [Column(LABEL, "number", targets[:, 0].reshape(len(node_counts)))]
        )
    except KeyError as missing:
        raise BadData(f"{path} has no file NAME_{missing.args[0]}.txt, so it is not a TU set.") from None
    except (OSError, ValueError, IndexError, zipfile.BadZipFile) as error:
        raise BadData(f"{path} is not a sound TU set: {error}.") from None
    edge_owners = owners[edges[0]]
    local = edges - (np.cumsum(node_counts) - node_counts)[edge_owners]
    graphs = Graphs(features, local, node_counts, np.bincount(edge_owners, minlength=len(node_counts)))
    return Samples(Table(columns, len(node_counts), str(path)), graphs)


def _tu_files(path: Path) -> dict[str, bytes]:
    """Each file's content, by what follows the set's name in its own."""
    if path.is_dir() and not any(path.rglob("*_A.txt")):
        path = one_file_like(path, "*.zip")
    if path.is_dir():
        links = one_file_like(path, "*_A.txt")
        found = {file.name: file.read_bytes() for file in links.parent.glob("*.txt")}
    else:
        with zipfile.ZipFile(path) as archive:
            found = {
                Path(name).name: archive.read(name) for name in archive.namelist() if name.endswith(".txt")
            }
    prefix = next(
        (name.removesuffix("A.txt") for name in found if name.endswith("_A.txt") and name[0] != "."), ""
    )
    return {name.removeprefix(prefix).removesuffix(".txt"): content for name, content in found.items()}


def _node_features(
    attributes: NDArray[Any] | None, labels: NDArray[Any] | None, edges: Indices, nodes: int
) -> NDArray[Any]:
    """Any attributes, on a logarithmic scale; then the node's label, or else its degree, one-hot."""
    degrees = np.bincount(edges[0], minlength=nodes).clip(max=MOST_DEGREE)
    kinds = degrees if labels is None else labels[:, 0].astype(np.int64).reshape(nodes)
    if not 0 <= kinds.min() <= kinds.max() < MOST_NODE_LABELS:
        raise ValueError(f"its nodes' labels must lie from 0 to {MOST_NODE_LABELS - 1:,}")
    scaled = [] if attributes is None else [np.sign(attributes) * np.log1p(np.abs(attributes)) / 2]
    return np.hstack([*scaled, kinds[:, None] == np.arange(kinds.max() + 1)]).astype(np.float32)
