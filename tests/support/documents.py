"""The project's Markdown pages, taken apart into samples, commands, links and anchors."""

import re
import shlex
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import pairwise, takewhile
from pathlib import Path

from markdown_it import MarkdownIt

from rftkit.config.schema import Config
from tests.support import ROOT

PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/**/*.md")),
    *sorted(ROOT.glob("examples/*/README.md")),
]
SHELLS = ("sh", "bash", "shell", "console")


@dataclass(frozen=True)
class Sample:
    """`excused` is true after a comment of the form `<!-- not run: the reason -->`."""

    page: Path
    line: int
    text: str
    excused: bool = False

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"


@cache
def _tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def _inline(page):
    return [(token, child) for token in _tokens(page) for child in token.children or ()]


def blocks(*languages, pages=PAGES):
    return [
        Sample(page, token.map[0] + 1, token.content, before.content.startswith("<!-- not run: "))
        for page in pages
        for before, token in pairwise(_tokens(page))
        if token.type == "fence" and token.info in languages
    ]


def commands(sample):
    """The arguments of each `rftkit` command in a shell block."""
    found = []
    for line in sample.text.replace("\\\n", " ").splitlines():
        if start := re.search(r"(?:^|[;&|] *)(?:\$ )?(?:\w+=\S+ +)*(?:\S*/)?rftkit (.*)", line):
            words = shlex.shlex(start[1], posix=True, punctuation_chars=True)
            words.whitespace_split = True
            found.append(list(takewhile(lambda word: word[:1] not in ";&|<>", words)))
    return found


def code_spans(page):
    return [child.content for _, child in _inline(page) if child.type == "code_inline"]


def mentions(page):
    """Commands named in running text, which may leave arguments out."""
    return [text for text in code_spans(page) if re.match(r"rftkit [a-z-]", text)]


def links(page):
    targets = [child.attrs.get("href") or child.attrs.get("src") for _, child in _inline(page)]
    return [target for target in targets if target and not re.match(r"[a-z]+:", target)]


def anchors(page):
    """As GitHub makes them."""
    seen, found = Counter(), set()
    for opening, heading in pairwise(_tokens(page)):
        if opening.type == "heading_open":
            title = "".join(child.content for child in heading.children)
            slug = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
            seen[slug] += 1
    return found


def table_rows(page, heading):
    """The cells of each table row under a heading and its subheadings, as Markdown."""
    level = heading.partition(" ")[0]
    text = re.split(rf"\n{level} ", page.read_text().partition(f"\n{heading}\n")[2])[0]
    rows = re.findall(r"^\| (.*) \|\n(?!\|---)", text, re.MULTILINE)
    return [row.split(" | ") for row in rows]


@cache
def config_keys():
    """Each key as the docs write it, such as `train.steps`, with its JSON schema."""
    schema = Config.model_json_schema()

    def keys_of(table, prefix=""):
        for name, field in table["properties"].items():
            if reference := field.get("anyOf", [field])[0].get("$ref"):
                yield from keys_of(
                    schema["$defs"][reference.rpartition("/")[2]], f"{prefix}{name}."
                )
            else:
                yield prefix + name, field

    return dict(keys_of(schema))
