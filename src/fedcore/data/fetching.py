"""Downloading the public sets. A file appears under its name only once its checksum is right."""

import hashlib
import http.client
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fedcore.errors import FedcoreError
from fedcore.files import replacing

BLOCK_BYTES = 2**16
MOST_BYTES = 2**30
TIMEOUT_SECONDS = 60


class Download(NamedTuple):
    url: str
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2].partition("?")[0]


class Source(NamedTuple):
    """A set has either downloads or directions."""

    format: str
    credit: str
    downloads: tuple[Download, ...] = ()
    directions: str = ""


_UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases/heart-disease/processed."
_GITHUB = "https://raw.githubusercontent.com/"
_FLAMBY = f"{_GITHUB}owkin/FLamby/edacf54d5211520583b0133d55ac39b6fda8324b/flamby/datasets/fed_tcga_brca/"
_TU = f"{_GITHUB}bknyaz/graph_nn/72eaa1c6bd70a90fde772ad4a21049ccd6bc97a2/data/"
_MOLECULE_NET = "Wu et al., MoleculeNet"

SOURCES = {
    "heart": Source(
        "heart",
        "Janosi, Steinbrunn, Pfisterer and Detrano; UCI; CC BY 4.0",
        (
            Download(
                f"{_UCI}cleveland.data", "a74b7efa387bc9d108d7d0115d831fe9b414b29ae7124f331b622b4efa0427c8"
            ),
            Download(
                f"{_UCI}hungarian.data", "d1ad108f785768cd3d7e82dc522e6f5a61eea93cccfb3a46ee8076f73fc3d796"
            ),
            Download(
                f"{_UCI}switzerland.data", "834a405ccf5b66ab4056bb77794adc8df0b7125186454c0a1d002d33c6c3b314"
            ),
            Download(f"{_UCI}va.data", "e7c93d8d0d2acdadfa4c5e8de768e2191e7f618b952e29623f1f0d5949ff6b8f"),
        ),
    ),
    "tcga": Source(
        "tcga",
        "TCGA, as prepared by Andreux et al. for FLamby; GDC open-access terms",
        (
            Download(
                f"{_FLAMBY}brca.csv", "07cb53423f7d579d33cfdbf2cba57b2aee75318b85866c68ce39a75b1f1ba020"
            ),
            Download(
                f"{_FLAMBY}dataset_creation_scripts/train_test_split.csv",
                "1249c6543a4060ff0fdaf8510fc37017755836db6c9fc5e6af96057c36510990",
            ),
        ),
    ),
    "breastmnist": Source(
        "medmnist",
        "Yang et al., MedMNIST; CC BY 4.0",
        (
            Download(
                "https://zenodo.org/records/10519652/files/breastmnist.npz?download=1",
                "3a22d2a4625e7dd8903f0f59030e81a3d0c222bece2e5e10927456cb50efdec1",
            ),
        ),
    ),
    "mutag": Source(
        "tu",
        "Morris et al., TUDataset",
        (Download(f"{_TU}MUTAG.zip", "20f52db82d6d85d5f67d2fa42c3fb705d05934be44329314ab17b05d0c012f7e"),),
    ),
    "proteins": Source(
        "tu",
        "Morris et al., TUDataset",
        (Download(f"{_TU}PROTEINS.zip", "fe9d19741637486ea1fd285bf669fce0b117e10b03cdd379f6a5e6197fc830ae"),),
    ),
    "bbbp": Source(
        "molecules",
        _MOLECULE_NET,
        (
            Download(
                f"{_GITHUB}mcsorkun/Genetic-Selection-Cheminformatics/"
                "6f85cd26ffc0aa00b8c34c6d482a2a5f4de149ae/data/BBBP.csv",
                "21c46d1637ba49d371ec233454a3833bc7123a98f76204841e1674b5767a23a8",
            ),
        ),
    ),
    "esol": Source(
        "molecules",
        _MOLECULE_NET,
        (
            Download(
                f"{_GITHUB}OpenDrugAI/AttentiveFP/dda6708342ffe255ded73c459ad64214a4615542/data/"
                "delaney-processed.csv",
                "8c06a76f0c6487d29ab0f903e6a7a7139f189ab3c1178f159c8be8964602f189",
            ),
        ),
    ),
    "penguins": Source(
        "table",
        "Gorman and Palmer Station LTER; CC0",
        (
            Download(
                f"{_GITHUB}allisonhorst/palmerpenguins/8957207b78d6ccd1b4654a9dd9c9041b657478ab/inst/extdata/"
                "penguins_raw.csv",
                "144f623143c9360fd77322a4f86acb06dc198814dbd2669724c63e6457b907bd",
            ),
        ),
    ),
    "femnist": Source(
        "femnist",
        "Caldas et al., LEAF; NIST Special Database 19",
        directions="LEAF builds it from NIST's scans. Clone https://github.com/TalwalkarLab/leaf, and in "
        "data/femnist run `./preprocess.sh -s niid --sf 1.0 -k 0 -t sample`. The set is then in data/.",
    ),
    "cicids": Source(
        "cicids",
        "Sharafaldin, Lashkari and Ghorbani; for research",
        directions="Its publisher asks you to register, at https://www.unb.ca/cic/datasets/ids-2017.html. "
        "Download MachineLearningCSV.zip and unpack its eight files into a folder.",
    ),
    "isic": Source(
        "images",
        "ISIC 2019; CC BY-NC 4.0",
        directions="You must accept its licence, at https://challenge.isic-archive.com/data. Put the "
        "pictures in a folder, with FLamby's fed_isic2019 file train_test_split saved there as split.csv.",
    ),
    **{
        name: Source(
            "citation",
            "Sen et al., LINQS",
            directions=f"We have no checksum of the publisher's archive. Get {name}.tgz from "
            "https://linqs.org/datasets/ and unpack it.",
        )
        for name in ("cora", "citeseer")
    },
}


def fetch(
    download: Download, folder: Path, mirror: str | None, advance: Callable[[int, int | None], None]
) -> Path:
    """`advance` is told the bytes so far, and in all."""
    path, url = folder / download.name, f"{mirror.rstrip('/')}/{download.name}" if mirror else download.url
    try:
        if path.exists():
            if hashlib.sha256(path.read_bytes()).hexdigest() != download.sha256:
                raise FedcoreError(
                    f"{path} is there already, and is another file. Move it, or choose another --out."
                )
            return path
        folder.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response, replacing(path) as draft:
            digest, size = hashlib.sha256(), getattr(response, "length", None)
            with draft.open("wb") as file:
                while file.tell() < MOST_BYTES and (block := response.read(BLOCK_BYTES)):
                    digest.update(block)
                    file.write(block)
                    advance(file.tell(), size)
            if digest.hexdigest() != download.sha256:
                raise FedcoreError(
                    f"{url} has the wrong checksum, so it was not kept. Try again, or use --mirror."
                )
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise FedcoreError(
            f"Cannot fetch {url}: {getattr(error, 'reason', error)}. Try again, or save it as {path}."
        ) from None
    return path
