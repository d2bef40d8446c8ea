"""Regenerates the tables in docs/benchmarks.md.

    .venv/bin/python benchmarks/figures.py DATA_FOLDER [SCRIPT ...]

A paragraph there that begins with a command owns the tables up to the next such paragraph. The page is saved
after each command. All of them take hours. The sentences around the tables are yours to reread.
"""

import argparse
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COMMAND = re.compile(r"^`(benchmarks/.*?)`", re.MULTILINE)
TABLE = re.compile(r"(?:^\|.*\n)+", re.MULTILINE)


def with_tables(section, printed):
    tables, places = TABLE.findall(printed), len(TABLE.findall(section))
    if len(tables) != places:
        raise SystemExit(f"The page has {places} tables for this command, which printed:\n{printed}")
    return TABLE.sub(lambda _: tables.pop(0), section)


def regenerate(page, folder, scripts):
    sections = re.split(r"(?m)^(?=`benchmarks/)", page.read_text())
    for place, section in enumerate(sections[1:], 1):
        script, *words = shlex.split(COMMAND.match(section)[1])
        if TABLE.search(section) and (not scripts or Path(script).stem in scripts):
            print(script, *words, flush=True)
            command = [sys.executable, script, *(word.replace("FOLDER", str(folder)) for word in words)]
            printed = subprocess.check_output(command, cwd=page.parents[1], text=True)
            sections[place] = with_tables(section, printed) if printed else section
            page.write_text("".join(sections))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("scripts", nargs="*", help="such as rounds or personal; by default all")
    options = parser.parse_args()
    regenerate(ROOT / "docs/benchmarks.md", options.folder.resolve(), options.scripts)
