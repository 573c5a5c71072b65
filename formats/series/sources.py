"""Opens a text file or a workbook as a table."""

import io
import logging
import warnings
from collections.abc import Collection
from functools import partial

import pandas as pd

from ...errors import CupressoError
from ...extras import import_optional
from ...files import StrPath, read_head
from .delimited import DelimitedTable
from .table import Table

log = logging.getLogger(__name__)

_SAMPLED_BYTES = 1 << 20
_NOT_ASCII = bytes(range(128, 256))


def open_text(path: StrPath, encoding: str, markers: Collection[str]) -> Table:
    if not encoding:
        head = read_head(path, _SAMPLED_BYTES)
        if len(head) == _SAMPLED_BYTES:
            head = head.rstrip(_NOT_ASCII)  # The cut may have split a character.
        bs4 = import_optional("bs4", "search", "Reading a table")
        encoding = bs4.UnicodeDammit(head, user_encodings=["utf-8", "cp1252"]).original_encoding
        if encoding == "cp1252":
            log.info("%s is read as cp1252. If names look wrong, give its --encoding.", path)
    return DelimitedTable(lambda: open(path, "rb"), encoding or "utf-8", str(path), markers)


def open_workbook(path: StrPath, markers: Collection[str]) -> Table:
    """Open the largest sheet. It goes the way of text, since it has the same titles and gaps."""
    import_optional("openpyxl", "search", "Reading an .xlsx")
    try:
        with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
            sheets = pd.read_excel(
                file, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
            )
        title = max(sheets, key=lambda title: sheets[title].size)
    except Exception as error:  # openpyxl passes on whatever its parsers raise.
        raise CupressoError(f"{path}: cannot be read as an .xlsx: {error}") from error
    if sum(not sheet.empty for sheet in sheets.values()) > 1:
        log.warning('%s: only its largest sheet, "%s", is read.', path, title)
    content = sheets[title].to_csv(sep="\t", header=False, index=False).encode()
    return DelimitedTable(partial(io.BytesIO, content), "utf-8", str(path), markers)
