"""Damaged files of `torch.save`, and pickles that name things other than tensors."""

import pickle
import zipfile

import numpy as np
import pytest
import torch

from specjax.checkpoint.pickled import list_pickled
from specjax.errors import CheckpointError


def zipped(path, content):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a/data.pkl", content)
    return path


@pytest.mark.parametrize("protocol", [2, 4])
def test_any_other_name_is_refused(tmp_path, protocol):
    with pytest.raises(CheckpointError, match=r"it would call 'zipfile\.ZipInfo'"):
        list_pickled(zipped(tmp_path / "a.bin", pickle.dumps({"a": zipfile.ZipInfo}, protocol)))


def test_a_pickle_that_is_cut_anywhere_is_refused(tmp_path):
    torch.save({"a": torch.arange(3)}, tmp_path / "whole.bin")
    np.testing.assert_array_equal(list_pickled(tmp_path / "whole.bin")["a"].read(), [0, 1, 2])
    with zipfile.ZipFile(tmp_path / "whole.bin") as archive:
        content = archive.read("whole/data.pkl")
    for size in range(len(content)):
        with pytest.raises(CheckpointError, match="as plain tensors"):
            list_pickled(zipped(tmp_path / "cut.bin", content[:size]))
