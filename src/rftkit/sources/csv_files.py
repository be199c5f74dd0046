"""Reads CSV and TSV, keeping each cell as it was typed."""

import csv
import re
from collections.abc import Iterator

from rftkit.sources.report import SourceReport
from rftkit.sources.rows import MAX_ROW_BYTES, Parsed
from rftkit.sources.tables import Header, Record, find_header, table_rows

# A table of one column has no delimiter, so its commas belong to the text.
_ONE_COLUMN = "\x1f"
_SAMPLE_LINES, _SNIFFED_CHARACTERS = 1500, 8192


def read_csv(text: str, report: SourceReport, prompt_column: str) -> Parsed:
    # Rows have their own limit. The module's would make a large cell look like a stray quote.
    csv.field_size_limit(2**31 - 1)
    lines, delimiters = [line + "\n" for line in text.split("\n")], ",;\t|"
    if hint := re.fullmatch(r'"?sep=(.)"?[,;\t]*\n', lines[0]):
        lines[0], delimiters = "\n", hint[1]
    headers = {}
    for delimiter in delimiters + _ONE_COLUMN:
        header = find_header(
            _records(lines[:_SAMPLE_LINES], delimiter, SourceReport("")), prompt_column
        )
        if header and (len(header.cells) > 1 or delimiter == _ONE_COLUMN):
            headers[delimiter] = header
    if not headers:
        return []
    header = headers[delimiter := _choose_delimiter(headers, lines)]
    return table_rows(header, _records(lines, delimiter, report, header), report)


def _choose_delimiter(headers: dict[str, Header], lines: list[str]) -> str:
    """Let `csv.Sniffer` choose among the delimiters that give the likeliest and widest header.

    Left to choose among all, it splits a column of prompts at its commas, and fails on a title.
    """
    ranks = {delimiter: (each.certainty, len(each.cells)) for delimiter, each in headers.items()}
    best = [delimiter for delimiter in ranks if ranks[delimiter] == max(ranks.values())]
    start = max(headers[delimiter].line for delimiter in best) - 1
    sample = "".join(lines[start:_SAMPLE_LINES])[:_SNIFFED_CHARACTERS]
    try:
        return csv.Sniffer().sniff(sample, "".join(best)).delimiter
    except csv.Error:  # There is one column, or the rows are ragged.
        return best[0]


def _records(
    lines: list[str], delimiter: str, report: SourceReport, header: Header | None = None
) -> Iterator[Record]:
    """Parse the lines, from the header on if it is known.

    After a stray quote, parsing starts again on the next line, so that no row is swallowed.
    """
    start, names = (header.line - 1, header.cells) if header else (0, [])
    padded = {name[0] for name in names[1:] if name} == {" "}
    # A comma with a space after it is likelier to be prose.
    boundary = re.compile(rf"(?![,;]\s){re.escape(delimiter)}")
    reread = 0
    while start < len(lines):
        rest = map(lines.__getitem__, range(start, len(lines)))
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=padded, strict=True)
        line = start + 1
        try:
            for cells in reader:
                end = start + reader.line_num
                spans_lines = end > line and sum(map(len, cells)) <= MAX_ROW_BYTES
                if spans_lines and all(
                    len(boundary.split(lines[n - 1])) == len(names) > 1 for n in (line, end)
                ):
                    report.note(
                        line,
                        "a quote opens here and closes on a later line, so the lines are read as "
                        "one row, though they look like several. If they are, quote those cells "
                        'and write their own " as "".',
                    )
                if "".join(cells).strip():
                    yield line, cells
                line = end + 1
            return
        except csv.Error:
            # If row after row runs on to the end of the file, going back would take for ever.
            reread += start + reader.line_num - line
            if reread > 10 * len(lines) + 100_000:
                if header is None:  # The delimiter is only being tried, and may be the wrong one.
                    return
                problem = "too many quotes do not match. Export the file again."
                raise report.error(line, problem) from None
            if delimiter in ("\t", _ONE_COLUMN):  # Cells need no quoting, so the quote is text.
                yield line, lines[line - 1][:-1].split(delimiter)
            else:
                report.skip(line, 'its quotes do not match (inside a quoted cell, write " as "")')
            start = line
