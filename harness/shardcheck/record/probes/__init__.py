"""Probes gather the facts from which the judge names a cause."""

from shardcheck.record.probes.bypass import BypassProbe, OutputProbe
from shardcheck.record.probes.casts import CastProbe
from shardcheck.record.probes.checkpointing import CheckpointingProbe
from shardcheck.record.probes.initialisation import OrderProbe, TieProbe, UnfilledProbe
from shardcheck.record.probes.loop import ClippingProbe, OptimizerStateProbe, TokenWeightProbe
from shardcheck.record.probes.optimizers import OptimizerProbe, RoundingProbe, UnfreezeProbe
from shardcheck.record.probes.probe import Probe

IN_FSDP_RUN: tuple[type[Probe], ...] = (
    BypassProbe,
    CheckpointingProbe,
    OptimizerProbe,
    OrderProbe,
    OutputProbe,
    RoundingProbe,
    TieProbe,
    UnfilledProbe,
    UnfreezeProbe,
)
# Following casts sees every operation, which is safer where there is no FSDP to disturb.
IN_REFERENCE: tuple[type[Probe], ...] = (CastProbe, CheckpointingProbe, OptimizerProbe)
# A scenario's loop is ours, and can be run again in another way instead.
IN_SCRIPTS: tuple[type[Probe], ...] = (ClippingProbe, OptimizerStateProbe, TokenWeightProbe)
