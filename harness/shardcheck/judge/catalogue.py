"""Every cause, by id.

Findings of equal severity are listed in the order of this table: by module as below, and within a
module in the order of definition.
"""

import importlib

from shardcheck.judge.cause import Cause

# The modules of `causes/`, in the order in which their findings are listed.
_MODULES = (
    "checkpointing coordination resuming gathering forward gradients weighting initialisation "
    "optimizers schedule parallelism tensor_parallel wrapping saving state data static"
)

CAUSES: dict[str, Cause] = {}
for _name in _MODULES.split():
    for _value in vars(importlib.import_module(f"{__package__}.causes.{_name}")).values():
        if isinstance(_value, Cause):
            CAUSES[_value.id] = _value
