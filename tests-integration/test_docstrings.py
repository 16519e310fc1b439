"""Every public name has a docstring, its examples run, and the reference lists it."""

import re

import griffe
import pytest
from docs_pages import ROOT, examples_in, is_shown_by
from docs_reference import PACKAGES
from public_api import load, parameters_of, public_objects

OBJECTS = {package: dict(public_objects(load(package))) for package in PACKAGES}
SECTIONS = griffe.DocstringSectionKind

# An example that joins a process group runs on two ranks.
JOINS_RANKS = re.compile("init_process_group|init_parallel_env")


def sections_of(member, kind):
    parsed = member.docstring.parse("google", warnings=False) if member.docstring else []
    return [section.value for section in parsed if section.kind is kind]


def names_in(member, kind):
    return {entry.name.lstrip("*") for entries in sections_of(member, kind) for entry in entries}


def examples_of(member):
    text = member.docstring.value if member.docstring else ""
    return [example for example in examples_in(text) if example.kind == "python"]


def omissions(path, objects):
    """Yield what the docstring of one public name lacks."""
    member = objects[path]
    owner = objects.get(path.rpartition(".")[0])
    if member.is_attribute:
        listed = names_in(owner, SECTIONS.attributes) | names_in(owner, SECTIONS.parameters)
        if not member.docstring and member.name not in listed:
            yield "a docstring, or an entry under Attributes"
    elif member.name.startswith("__"):
        return  # Python defines what a special method means
    elif not member.docstring:
        yield "a docstring"
    elif member.is_function:
        described = names_in(member, SECTIONS.parameters)
        yield from (
            f"{arg.name} under Args" for arg in parameters_of(member) if arg.name not in described
        )
        has_result = sections_of(member, SECTIONS.returns) or sections_of(member, SECTIONS.yields)
        if str(member.returns) not in ("None", "NoReturn") and not has_result:
            yield "Returns"
        if owner.is_module and not examples_of(member):
            yield "an Example"


@pytest.mark.parametrize("package", PACKAGES, ids=lambda name: name.replace("-", "_"))
def test_every_public_name_is_documented(package):
    objects = OBJECTS[package]
    assert [f"{path} lacks {part}" for path in objects for part in omissions(path, objects)] == []


@pytest.mark.parametrize("package", PACKAGES, ids=lambda name: name.replace("-", "_"))
def test_the_reference_lists_each_exported_name_once(package):
    objects = OBJECTS[package]
    modules = {path: member for path, member in objects.items() if member.is_module}
    exported = [
        f"{path}.{name}" for path, module in modules.items() for name in module.exports or ()
    ]
    listed = re.findall(r"(?m)^::: (.*)", (ROOT / f"docs/reference/{package}.md").read_text())
    assert sorted(listed) == sorted(exported)


def with_examples():
    seen = set()  # a name that two modules export, or that a class inherits, runs once
    for objects in OBJECTS.values():
        for path, member in objects.items():
            if examples_of(member) and member.docstring not in seen:
                seen.add(member.docstring)
                yield pytest.param(path, member, id=path)


@pytest.mark.slow
@pytest.mark.parametrize(("path", "member"), list(with_examples()))
def test_the_example_runs_and_prints_what_is_shown(path, member, runner_for, tmp_path):
    examples = examples_of(member)
    runner = runner_for("paddle" if path.startswith("paddle") else "torch")
    ranks = 2 if any(JOINS_RANKS.search(example.text) for example in examples) else 1
    sources = [(member.docstring.lineno + example.line - 1, example.text) for example in examples]
    for outputs in runner.python(tmp_path, member.filepath, sources, ranks):
        for example, output in zip(examples, outputs, strict=True):
            assert is_shown_by(example.output, output), f"{path} prints\n{output}"
