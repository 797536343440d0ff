"""Telling a lookup in a quantised table from a copy of it."""

import pytest

from specjax.bench.hlo_counts import of_text

MODULE = """
%body (a: s8[32768,256], b: f16[32768,8]) -> bf16[ROWS,256] {
  ROOT %rows = bf16[ROWS,256]{1,0} OP(%a, %b), metadata={}
}
ENTRY %main (data: s8[32768,256], scales: f16[32768,8]) -> bf16[ROWS,256] {
  %data = s8[32768,256]{1,0} parameter(0), metadata={op_name="weights[0]"}
  %scales = f16[32768,8]{1,0} parameter(1), metadata={op_name="weights[1]"}
  ROOT %out = bf16[ROWS,256]{1,0} fusion(%data, %scales), kind=kLoop, calls=%body
}
"""


@pytest.mark.parametrize(
    ("op", "rows", "copies"), [("gather", 512, 0), ("gather", 16384, 1), ("slice", 512, 1)]
)
def test_looking_up_a_prompts_rows_is_no_copy(op, rows, copies):
    assert len(of_text(MODULE.replace("OP", op).replace("ROWS", str(rows))).copies) == copies
