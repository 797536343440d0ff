"""On four devices, the shards of 288 and of 320 rows would start at different tokens."""

import padding_rows
import pytest
from padding_rows import FEW, MANY


@pytest.mark.usefixtures("one_bucket")
@pytest.mark.parametrize(("target_rows", "method"), [(MANY, "coupled"), (FEW, "probabilistic")])
def test_a_draft_model_with_other_padding_rows(tmp_path, target_rows, method):
    padding_rows.check_drafts(tmp_path, target_rows, method, devices=4)
