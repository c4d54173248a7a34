"""Every cause, by id.

Findings of equal severity are listed in the order of this table: by module as below, and within a
module in the order of definition.
"""

from shardcheck.judge.cause import Cause
from shardcheck.judge.causes import (
    checkpointing,
    coordination,
    forward,
    gradients,
    initialisation,
    optimizers,
    static,
    wrapping,
)

CAUSES: dict[str, Cause] = {}
for _module in (
    checkpointing,
    coordination,
    forward,
    gradients,
    initialisation,
    optimizers,
    wrapping,
    static,
):
    for _value in vars(_module).values():
        if isinstance(_value, Cause):
            CAUSES[_value.id] = _value
