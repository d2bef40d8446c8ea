import re

from fedcore.errors import BadData, FedcoreError
from fedcore.text import summarise

_VALUES = re.compile(
    r"""(?<!\w)b?['"].*  # from the first quote on, since quotes may nest or never close
      | [\[({].*         # likewise lists, tuples and dicts
      | (?<![\w-])-?\d[\d.,:/eE+-]*(?!\w)""",
    re.VERBOSE,
)


def for_the_server(error: BaseException) -> str:
    """Why a task failed. Libraries quote the values that they choke on, and those stay at the site."""
    if isinstance(error, BadData):
        return error.told
    if isinstance(error, FedcoreError):
        return str(error)[:300]
    return _VALUES.sub("...", summarise(error)[:300])
