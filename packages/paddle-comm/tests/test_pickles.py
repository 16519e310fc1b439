"""Pickles that version 0.1.0 wrote still load.

They hold private module paths, for counts, errors, and references to classes and functions.
"""

import pickle
from pathlib import Path

import paddle
import pytest

import paddle_comm
import paddle_comm.nn


@pytest.fixture(scope="module")
def released():
    return pickle.loads((Path(__file__).parent / "fixtures/pickles-v1.pkl").read_bytes())


def test_counts_equal_those_of_the_same_calls_today(released):
    with released["Communicator"]() as communicator:
        communicator.all_reduce(paddle.ones([3]))
    assert released["counts"].items() <= communicator.counts.items()
    assert released["counts"]["all_reduce"].bytes == 12


def test_an_error_is_still_a_comm_error(released):
    with pytest.raises(paddle_comm.CommError, match="rank 1 died"):
        raise released["error"]


def test_references_to_the_layers_and_functions_resolve(released):
    assert len(released["nn"]) == 6
    assert released["nn"] == {name: getattr(paddle_comm.nn, name) for name in released["nn"]}


def test_a_layer_cannot_be_pickled_so_its_private_attributes_are_not_stored():
    with pytest.raises(TypeError, match="cannot pickle"):
        pickle.dumps(paddle_comm.nn.RowParallelLinear(2, 2))


def test_a_state_dict_holds_no_name_of_the_package():
    assert b"paddle_comm" not in pickle.dumps(paddle_comm.nn.RowParallelLinear(2, 2).state_dict())
