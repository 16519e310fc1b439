"""The classifier, on tables of calls. No framework and no clock is involved."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from step_timer._analysis.classify import COUNTS, PHASE_BITS, Role, State, classify, classify_step
from step_timer._events import facts
from step_timer._events.log_format import STEP


def _fetches(slot, letter):
    ends = {"new": facts.ITERATOR, "": facts.BATCH, "end": facts.EXHAUSTED}
    return {f"{word}{letter}": [facts.FETCH_BEGIN, kind + slot] for word, kind in ends.items()}


def _model(slot, flags):
    return [facts.FORWARD_BEGIN + slot + flags, facts.COUNTED_FORWARD_END]


CALLS = {
    **_fetches(0, "T"),  # the training loader: `newT`, a batch `T`, and `endT`
    **_fetches(1, "V"),  # another loader
    "M": _model(0, facts.HAS_GRAD + facts.IS_TRAINING),
    "Me": _model(0, facts.HAS_GRAD),  # in eval mode
    "m": _model(0, facts.IS_TRAINING),  # without gradients
    "me": _model(0, 0),
    "teacher": _model(1, 0),
    "generate": [facts.GENERATE_BEGIN, facts.FORWARD_END],
    "eval": [facts.EVAL_MODE],
    "train": [facts.TRAIN_MODE],
    "B": [facts.BACKWARD_BEGIN, facts.BACKWARD_END],
    "save": [facts.CHECKPOINT_BEGIN, facts.SECTION_END],
    "update": [facts.UPDATE_BEGIN, facts.UPDATE_END],
    "step": [facts.UPDATE_BEGIN, STEP],
}
LETTERS = dict(zip(Role, "osfFBWOCEGI", strict=True))
FIRST_STEP = "newT T M B step "


def roles_of(program, before=FIRST_STEP):
    """Return the role of the interval that ends each of the program's calls."""
    calls = [CALLS[word] for word in (before + program).split()]
    roles = iter(classify(bytes(kind for call in calls for kind in call)))
    return [[next(roles) for _ in call][-1] for call in calls][len(before.split()) :]


TABLE = {
    "plain": ("T M B step", "fFBO"),
    "accumulation": ("T M B T M B step", "fFBfFBO"),
    "batches fetched ahead": ("T T M B M B step", "ffFBFBO"),
    "a teacher": ("T teacher M B step", "fFFBO"),
    "a teacher between two loaders": ("T teacher newV V M B step", "fFffFBO"),
    "one call without gradients": ("T m M B step", "fFFBO"),
    "trained in eval mode": ("T Me B step", "fFBO"),
    "a sum over the whole loader": ("newT T M T M endT B step", "ffFfFfBO"),
    "an epoch of one batch, read ahead": ("newT T endT M B step", "fffFBO"),
    "evaluation": ("eval newV V me V me endV train T M B step", "oEEEEEEEfFBO"),
    "evaluation with no sign": ("newV V M V M endV T M B step", "EEEEEEfFBO"),
    "evaluation cut short": ("newV V m V m T M B step", "EEEEEfFBO"),
    "evaluation of one batch": ("newV V me T M B step", "EEEfFBO"),
    "evaluation after the fetch": ("T newV V me V me M B step", "fEEEEEFBO"),
    "evaluation at the end": ("newV V me V me endV", "EEEEEE"),
    "train() after the fetch": ("eval newV V me endV T train M B step", "oEEEEfoFBO"),
    "a checkpoint in evaluation": ("newV V me save V me endV T M B step", "EEECEEEfFBO"),
    "a pass for statistics": ("newV V V endV T M B step", "EEEEfFBO"),
    "generating to evaluate": ("newV V generate V generate endV T M B step", "EEEEEEfFBO"),
    "generating from prompts": ("T generate m M B step", "fGGFBO"),
    "rollouts": ("m m m m M B step", "GGGGFBO"),
    "eval mode with no loader": ("eval me me train M B step", "oIIIFBO"),
}


@pytest.mark.parametrize("case", TABLE)
def test_phases(case):
    program, expected = TABLE[case]
    assert "".join(LETTERS[role & PHASE_BITS] for role in roles_of(program)) == expected


@pytest.mark.parametrize(
    ("program", "counted"),
    [
        ("T M B step", ["T", "M"]),
        ("newV V me endV T M B step", ["T", "M"]),
        ("M B M B step", ["M", "M"]),
        ("M B update M B update M B step", ["M"]),  # SAC: three optimizers learn from one batch
    ],
)
def test_which_batches_count(program, counted):
    pairs = zip(program.split(), roles_of(program), strict=True)
    assert [word for word, role in pairs if role & COUNTS] == counted


def test_a_model_that_is_loaded_in_eval_mode_is_not_evaluated():
    roles = roles_of("eval newT train T M B step", before="")
    assert Role.EVALUATION not in roles
    assert Role.INFERENCE not in roles


def test_the_work_of_a_closure_is_not_the_optimizers():
    kinds = [facts.UPDATE_BEGIN, *CALLS["M"], *CALLS["B"], STEP]
    roles = classify_step(bytes(kinds), State(has_started=True))[0]
    assert "".join(LETTERS[role & PHASE_BITS] for role in roles) == "ooFFBO"


@given(st.lists(st.integers(0, 127).filter(lambda kind: kind != 1), max_size=60), st.integers(1, 4))
def test_any_events_get_a_role_each_and_the_cache_changes_nothing(kinds, repeats):
    kinds, state, expected = bytes(kinds) * repeats, State(), b""
    *steps, rest = kinds.split(bytes([STEP]))
    for step in [*(step + bytes([STEP]) for step in steps), rest]:
        roles, state = classify_step(step, state)
        expected += roles
    assert classify(kinds) == expected
    assert len(expected) == len(kinds)
