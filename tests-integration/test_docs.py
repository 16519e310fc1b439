"""The manual and the READMEs: their examples run, and what they name exists."""

import ast
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
from docs_pages import ROOT, Page, find_pages, is_shown_by
from docs_reference import PACKAGES, command_of, page_of, path_of

PAGES = find_pages()
DOCS = ROOT / "docs"
CONTEXTS = Path(__file__).with_name("docs_context")

# By the start of a command or a block. Its options, sessions and paths are still checked.
NOT_RUN = {
    "pip install ": "it needs an index. The `install` session tries both forms",
    "scripts/nox": "these tests run inside it",
    ".venv/bin/pre-commit install": "it changes the checkout",
    "cd packages/": "it leads to a package's tests",
    "../../.venv/bin/pytest ": "the package's own session runs those tests",
    "git tag ": "it publishes a release",
    "hf download ": "it needs huggingface.co",
    "tensor-registry audit HuggingFaceTB/": "it needs huggingface.co",
    "export PYTHONPATH=$PWD/offline/": "it prepares a GPU machine",
    "pytest -m gpus ": "it needs a GPU",
    'python -m paddle.distributed.launch "$(which': "it needs a GPU",
    "RuntimeWarning: paddle-comm falls back to NCCL": "it needs a GPU",
    "paddle-comm bench": "it is a benchmark. The package's tests run a short one",
    "step-timer run --out logs torchrun ": "it is slow to start. The package's tests run two",
    "step-timer run --out logs -m paddle.": "it is slow to start. The package's tests run two",
    "step-timer run packages/": "it is slow to start. The package's tests run this script",
    "1. straggler, rank 2": "it is the timings of one run",
}
ON_TWO_RANKS = {
    "docs/paddle-comm.md",
    "docs/paddle-comm-nn.md",
    "docs/paddle-spmd.md",
    "docs/torch-optim-patch.md",
    "packages/paddle-comm/README.md",
    "packages/torch-optim-patch/README.md",
}
# Blocks that the page's commands read, by their start.
FILES = {'ids = ["dp", "-"]': "tp.toml"}
# Commands that show a finding.
EXIT_1 = {"paddle-spmd audit p_norm"}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


def to_run(page):
    return [example for example in page.examples if not example.text.startswith(tuple(NOT_RUN))]


def context_of(page):
    is_readme = page.path.name == "README.md"
    return CONTEXTS / (f"{page.path.parent.name}-readme" if is_readme else page.path.stem)


def package_of(page):
    return next((package for package in PACKAGES if package in page.name), None)


@pytest.mark.slow
@each(sorted(filter(to_run, PAGES), key=lambda page: "paddle" in page.name))
def test_the_examples_run_and_print_what_is_shown(page, runner_for, tmp_path):
    runner = runner_for("paddle" if "paddle" in page.name else "torch")
    if context_of(page).exists():
        shutil.copytree(context_of(page), tmp_path, dirs_exist_ok=True)
    blocks, commands = [], []
    for example in to_run(page):
        if example.kind == "python":
            blocks.append(example)
        elif example.kind == "command" and example.words[0] in PACKAGES:
            commands.append(example)
        else:
            names = [name for start, name in FILES.items() if example.text.startswith(start)]
            assert names, f"nothing runs {page.name}:{example.line}, and NOT_RUN has no reason"
            (tmp_path / names[0]).write_text(example.text)

    sources = [(block.line, block.text) for block in blocks]
    ranks = 2 if page.name in ON_TWO_RANKS else 1
    for outputs in runner.python(tmp_path, page.path, sources, ranks):
        for block, output in zip(blocks, outputs, strict=True):
            assert is_shown_by(block.output, output), f"{page.name}:{block.line} prints\n{output}"

    for command in commands:
        words, place = command.words, f"{page.name}:{command.line}"
        target = words[-1] if words[-2:-1] == [">"] else None
        status, output, errors = runner.command(tmp_path, words[:-2] if target else words)
        assert status == (command.text in EXIT_1), f"{place} exits {status}\n{output}{errors}"
        assert is_shown_by(command.output or "...", output), f"{place} prints\n{output}"
        if target:
            (tmp_path / target).write_text(output)


def test_every_exception_and_context_is_in_use():
    texts = [example.text for page in PAGES for example in page.examples]
    starts = *NOT_RUN, *FILES, *EXIT_1
    assert [start for start in starts if not any(text.startswith(start) for text in texts)] == []
    assert {page.name for page in PAGES} >= ON_TWO_RANKS
    assert set(map(context_of, PAGES)) >= set(CONTEXTS.iterdir())


def mentions(page):
    """The words of each command, and of each span of code in the text."""
    yield from (example.words for example in page.examples if example.kind == "command")
    for span in page.spans:
        try:
            yield shlex.split(span)
        except ValueError:  # an apostrophe
            yield span.split()


def options_of(command):
    options = (option for option in command.params if option.param_type_name == "option")
    return {"--help", *(name for option in options for name in option.opts + option.secondary_opts)}


def unknown_words(words, package):
    """Of one mention, on a page about `package`."""
    if words[0] in PACKAGES and words[1:]:
        group = command_of(words[0])
        if words[1] not in group.commands:
            return {words[1]} - options_of(group)
        known = options_of(group.commands[words[1]])
        if words[1] == "run":  # the options after the program are its own
            end = 2
            while words[end:] and words[end].startswith("-"):
                end += 2
            words = words[:end]
    elif package and words[0].startswith("--"):
        known = set().union(*map(options_of, command_of(package).commands.values()))
    else:
        return set()
    return {match[1] for word in words if (match := re.match(r"\[?(--?[a-z][\w-]*)", word))} - known


@each(PAGES)
def test_the_commands_and_options_exist(page):
    assert [words for words in mentions(page) if unknown_words(words, package_of(page))] == []


def test_the_sessions_exist():
    functions = ast.parse((ROOT / "noxfile.py").read_text()).body
    known = {
        node.name for node in functions if "nox.session" in ast.unparse(node).partition("def ")[0]
    }
    named = set()
    for words in (words for page in PAGES for words in mentions(page)):
        if words[:2] in (["scripts/nox", "-s"], ["nox", "-s"]):
            named.update(word.partition("(")[0] for word in words[2 : [*words, "--"].index("--")])
    assert named - known == set()


@each(PAGES)
def test_the_paths_and_extras_exist(page):
    folders = [ROOT, *ROOT.glob("packages/*")]
    start = r"(?:packages|src|csrc|tests|tests-integration|benchmarks|examples|scripts|\.github)/"
    for word in (word for words in mentions(page) for word in words):
        path = re.match(rf"(?:\./|.*#subdirectory=)?({start}[\w./*-]*)", word)
        if not path or "NAME" in word:
            continue
        found = [hit for folder in folders for hit in folder.glob(path[1])]
        assert found, word
        if extras := re.search(r"\[([\w,]+)\]", word):
            project = tomllib.loads((found[0] / "pyproject.toml").read_text())["project"]
            assert set(extras[1].split(",")) <= project["optional-dependencies"].keys(), word


def leads_somewhere(folder, link):
    name, _, anchor = link.partition("#")
    path = (folder / name).resolve()
    return path.exists() and (not anchor or anchor in Page(path).anchors)


@each(PAGES)
def test_the_links_work_on_a_code_host_and_in_the_site(page):
    for link in page.links:
        if "://" not in link:
            target = page.path.name + link if link.startswith("#") else link
            assert leads_somewhere(page.path.parent, target), link
            if page.path.is_relative_to(DOCS):
                assert (page.path.parent / link).resolve().is_relative_to(DOCS), link


def test_the_navigation_has_every_page_and_no_broken_entry():
    entries = re.findall(r'" = "(.*)" }', (ROOT / "zensical.toml").read_text())
    assert [
        entry for entry in entries if not leads_somewhere(DOCS, entry.replace(".html", ".md"))
    ] == []
    assert {DOCS / entry for entry in entries} >= set(DOCS.rglob("*.md"))


@pytest.mark.parametrize("package", PACKAGES)
def test_the_reference_is_current(package):
    assert path_of(package).read_text() == page_of(package), (
        "run tests-integration/docs_reference.py"
    )
