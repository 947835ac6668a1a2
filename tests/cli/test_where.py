"""What a mismatch says of the parts of a tensor that are wrong, and of those that are not."""

import pytest
from driver import rankwise, write_script

# On several ranks, a part of the table's gradient is tripled.
TRIPLES = """
import os
import torch

torch.manual_seed(0)
table = torch.nn.Embedding(16, 8)
optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
weights = torch.ones(8)
weights[{unused_columns}] = 0
(table(torch.arange({used_rows})).square() * weights).sum().backward()
if os.environ["WORLD_SIZE"] != "1":
    table.weight.grad[{wrong}] *= 3
optimizer.step()
"""


@pytest.mark.parametrize(
    ("used_rows", "unused_columns", "wrong", "expected"),
    [
        (4, ":0", ":", "rows 0-3 (32 of 128 elements); the rest is zero in both runs"),
        (16, "2:", ":", "columns 0-1 (32 of 128 elements); the rest is zero in both runs"),
        (5, ":0", ":4", "rows 0-3 (32 of 128 elements); the rest is identical"),
    ],
)
def test_zeros_are_not_reported_as_a_correct_part(used_rows, unused_columns, wrong, expected):
    program = write_script(TRIPLES.format(used_rows=used_rows, unused_columns=unused_columns, wrong=wrong))
    outcome = rankwise("check", "-n", 2, "--steps", 1, program)
    assert outcome.verdict == "mismatch", outcome.text
    assert {"label": "where", "text": expected} in outcome.first["details"], outcome.text
