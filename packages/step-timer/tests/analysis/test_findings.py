import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from step_timer import report

from ..support.simulation import STEP, lockstep, noisy, record


def only_finding(out):
    (finding,) = report(out)["findings"]
    assert finding["advice"]
    return (
        finding["kind"],
        finding["rank"],
        finding["phase"],
        pytest.approx(finding["seconds"], rel=0.1),
    )


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.integers(1, 6), st.sampled_from([0.05, 0.3]), st.integers(3, 400))
def test_a_healthy_run_gets_no_alarm(tmp_path_factory, seed, ranks, spread, steps):
    out = lockstep(tmp_path_factory.mktemp("logs"), ranks, noisy(seed, spread), steps=steps)
    assert report(out)["findings"] == []


@pytest.mark.parametrize(("ranks", "slow"), [(2, {0}), (2, {1}), (4, {2, 3}), (5, {3})], ids=str)
@pytest.mark.parametrize(
    ("phase", "meets_in"),
    [
        *((phase, "backward") for phase in ("fetch", "forward", "optimizer", "other")),
        ("backward", "optimizer"),
        ("optimizer", "forward"),  # as FSDP gathers
        ("forward", "other"),
    ],
)
def test_the_straggler_is_named_and_not_those_that_wait(tmp_path, ranks, slow, phase, meets_in):
    usual = noisy(0, 0.05)

    def own_time(rank, step):
        times = usual()
        if rank in slow:
            times[phase] += 0.025
        return times

    kind, rank, found, seconds = only_finding(lockstep(tmp_path, ranks, own_time, meets_in))
    assert (kind, rank in slow, found, seconds) == ("straggler", True, phase, 2.5)


@pytest.mark.parametrize("skew", [-3, 0, 3])
def test_a_host_whose_clock_is_off_is_not_blamed(tmp_path, skew):
    hosts = [{"host": "a", "epoch": 1.7e9}, {"host": "b", "epoch": 1.7e9 + skew}]
    lockstep(tmp_path, 2, lambda rank, _: STEP | {"forward": 0.01 + 0.025 * rank}, hosts=hosts)
    assert only_finding(tmp_path) == ("straggler", 1, "forward", 2.5)


def test_ranks_that_wait_for_a_checkpoint_raise_no_second_alarm(tmp_path):
    def own_time(rank, step):
        return {"checkpoint": 0.5 if rank == 0 and step % 20 == 19 else 0} | STEP

    assert only_finding(lockstep(tmp_path, 3, own_time)) == ("checkpoint", 0, "checkpoint", 2.5)
    assert "5 times, every 20 steps" in report(tmp_path)["findings"][0]["summary"]


@pytest.mark.parametrize("meets_in", ["backward", "optimizer"])
def test_a_checkpoint_on_one_rank_hides_no_straggler_on_another(tmp_path, meets_in):
    def own_time(rank, step):
        saves = rank == 0 and step % 20 == 19
        return {"checkpoint": 0.5 if saves else 0} | STEP | {"forward": 0.01 + 0.03 * rank}

    findings = report(lockstep(tmp_path, 2, own_time, meets_in))["findings"]
    assert [(f["kind"], f["rank"], round(f["seconds"], 1)) for f in findings] == [
        ("straggler", 1, 3.0),
        ("checkpoint", 0, 2.5),
    ]


@pytest.mark.parametrize(
    ("phase", "extra", "kind"),
    [
        ("other", lambda step: 0.4 if step % 50 == 7 else 0, "stall"),
        ("backward", lambda step: 4 if step == 123 else 0, "stall"),
        ("backward", lambda step: 1e-4 * step, "slowdown"),
        ("forward", lambda step: 0.02 if step > 200 else 0, "slowdown"),
        ("fetch", lambda step: 0.8 if step % 100 == 99 else 0, "input"),
    ],
    ids=["periodic", "once", "gradual", "sudden", "each epoch"],
)
def test_patterns(tmp_path, phase, extra, kind):
    steps = [noisy(step)() for step in range(400)]
    for step, times in enumerate(steps):
        times[phase] += extra(step)
    planted = sum(map(extra, range(400)))
    if kind == "input":  # that finding has all the waiting, and not just the excess
        planted += 400 * STEP["fetch"]
    assert only_finding(record(tmp_path, steps)) == (kind, None, phase, planted)


def test_time_in_no_phase_before_the_model_is_found(tmp_path):
    steps = [[("other", 0.03), ("forward", 0.01), ("backward", 0.02)]] * 100
    assert only_finding(record(tmp_path, steps)) == ("other", None, "other", 3.0)


def test_findings_come_largest_first(tmp_path):
    steps = [
        STEP | {"fetch": 0.02, "evaluation": 3 if step % 50 == 49 else 0} for step in range(200)
    ]
    assert [f["kind"] for f in report(record(tmp_path, steps))["findings"]] == [
        "evaluation",
        "input",
    ]
