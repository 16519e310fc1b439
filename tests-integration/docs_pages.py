"""Reads the examples, links and headings of the manual and the READMEs."""

import ast
import io
import re
import shlex
import tokenize
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
_FENCED = re.compile(r"^( *)(`{3,}|~{3,}) *(\w*).*\n((?s:.*?))^ *\2 *$", re.MULTILINE)


@dataclass(frozen=True)
class Example:
    """A block, or one line of a block of commands."""

    kind: str  # "command", or the block's language
    line: int
    text: str
    output: str | None = None  # None if the page does not say

    @property
    def words(self):
        return shlex.split(self.text, comments=True)


class Page:
    def __init__(self, path):
        self.path, self.name = path, path.relative_to(ROOT).as_posix()
        self.text = path.read_text()
        self.prose = _FENCED.sub("", self.text)
        self.examples = examples_in(self.text)
        self.spans = [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", self.prose)]
        self.links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]+`", "", self.prose))
        headings = re.findall(r"(?m)^#+ (.*)", self.prose)
        self.anchors = {
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        }


def examples_in(text):
    return [example for match in _FENCED.finditer(text) for example in _examples(match)]


def find_pages():
    patterns = "*.md", "packages/*/README.md", "docs/**/*.md"
    return [Page(path) for pattern in patterns for path in sorted(ROOT.glob(pattern))]


def is_shown_by(shown, printed):
    """White space does not count, and `...` stands for any text."""
    parts = (re.escape(" ".join(part.split())) for part in shown.split("..."))
    return bool(re.fullmatch(".*".join(parts), " ".join(printed.split())))


def _examples(match):
    indent, _, language, body = match.groups()
    body = re.sub(rf"(?m)^{indent}", "", body)
    line = match.string.count("\n", 0, match.start()) + 2
    if language == "python":
        yield Example(language, line, body, _printed(body))
    elif language == "sh":
        for command in re.finditer(r"(?m)^[^#\n](?:\\\n|.)*", body):
            at = line + body.count("\n", 0, command.start())
            yield Example("command", at, command[0].replace("\\\n", ""))
    elif language in ("console", "text") and body.startswith("$ "):
        for command in re.finditer(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", body):
            yield Example("command", line + body.count("\n", 0, command.start()), *command.groups())
    else:
        yield Example(language, line, body)


def _printed(source):
    """The comments on the last line of each statement that prints, and on the lines below it."""
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    comments = {
        token.start[0]: token.string[1:] for token in tokens if token.type == tokenize.COMMENT
    }
    lines, shown = ["", *source.splitlines(), ""], {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "print":
            at = node.end_lineno
            shown[at] = comments.get(at, "")
            while lines[at := at + 1].lstrip().startswith("#"):
                shown[at] = comments[at]
    return "\n".join(shown[at] for at in sorted(shown))
