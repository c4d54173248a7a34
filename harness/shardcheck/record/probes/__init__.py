"""Probes gather the facts from which the judge names a cause."""

from shardcheck.record.probes.blank_optimizer import OptimizerStateProbe
from shardcheck.record.probes.buffers import BufferUseProbe, ChangingBufferProbe
from shardcheck.record.probes.bypass import BypassProbe, OutputProbe
from shardcheck.record.probes.casts import CastProbe
from shardcheck.record.probes.checkpointing import CheckpointingProbe
from shardcheck.record.probes.clearing import ClearingProbe
from shardcheck.record.probes.clipping import ClippingProbe, OverflowProbe
from shardcheck.record.probes.copies import CopyProbe
from shardcheck.record.probes.declared import DeclaredProbe
from shardcheck.record.probes.evaluation import EvaluationOutputProbe, EvaluationProbe
from shardcheck.record.probes.gathering import StaleGatherProbe
from shardcheck.record.probes.initialisation import (
    BufferProbe,
    FlatteningProbe,
    OrderProbe,
    TieProbe,
    UnfilledProbe,
)
from shardcheck.record.probes.loose import LooseProbe
from shardcheck.record.probes.meshes import MeshProbe
from shardcheck.record.probes.noise import NoiseProbe
from shardcheck.record.probes.optimizers import OptimizerProbe, RoundingProbe, UnfreezeProbe
from shardcheck.record.probes.probe import Probe
from shardcheck.record.probes.samples import SamplesProbe
from shardcheck.record.probes.schedule import RateProbe, SchedulerProbe
from shardcheck.record.probes.shares import ShareProbe
from shardcheck.record.probes.training_state import TrainingStateProbe

IN_FSDP_RUN: tuple[type[Probe], ...] = (
    BufferProbe,
    BypassProbe,
    ChangingBufferProbe,
    CheckpointingProbe,
    ClearingProbe,
    ClippingProbe,
    CopyProbe,
    EvaluationOutputProbe,
    FlatteningProbe,
    LooseProbe,
    MeshProbe,
    DeclaredProbe,
    OptimizerProbe,
    OrderProbe,
    OutputProbe,
    OverflowProbe,
    RateProbe,
    RoundingProbe,
    SchedulerProbe,
    ShareProbe,
    StaleGatherProbe,
    TieProbe,
    UnfilledProbe,
    UnfreezeProbe,
)
# `CastProbe` intercepts every torch function, which is safer where there is no FSDP to disturb.
IN_REFERENCE: tuple[type[Probe], ...] = (
    BufferUseProbe,
    CopyProbe,
    CastProbe,
    CheckpointingProbe,
    ClearingProbe,
    EvaluationOutputProbe,
    NoiseProbe,
    OptimizerProbe,
)
# Only scripts need these probes. A scenario's loop and batches are shardcheck's own.
IN_SCRIPTS: tuple[type[Probe], ...] = (
    EvaluationProbe,
    OptimizerStateProbe,
    SamplesProbe,
    TrainingStateProbe,
)
