"""Runs torch code at any size by leaving out the arithmetic.

Large tensors are plain CPU tensors whose memory is never touched: an operator on them only gets
results of the right shape. Small tensors, such as masks, positions and step counts, are really
computed. Unlike under `FakeTensorMode`, code can therefore branch on them, transformers takes
the path that it takes on a GPU instead of its tracing path, and views cost next to nothing.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from shardcheck.patching import override
from shardcheck.plan.fake import shapes
from shardcheck.plan.fake.distributed import on_local_shards, run_without_data, unsharded_side
from shardcheck.plan.fake.shapes import OpCall, Operator, OutputMeta, aten, traits_of
from shardcheck.plan.fake.storage import Storages, Values
from shardcheck.record.operators import tensors_of

_FLOAT_LIMIT = 2**18
"""The bytes of the largest floating-point tensor that is computed, outside `computing_up_to`."""
_INDEX_LIMIT = 2**25
"""The same for integer and bool tensors, on which shapes and control flow often depend."""
_REAL_LIMIT = 2**31
"""Once this much memory is really in use, `computing_up_to` has no effect."""

_CHOICES = (aten.topk.default, aten.argmax.default, aten.max.dim)
"""The operators with which a router picks among alternatives, such as experts."""
_COPIES = (aten.cat.default, aten._to_copy.default, aten.constant_pad_nd.default)
"""The operators whose result records its inputs in `Block.sources`."""
_GPU_ONLY = (
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_efficient_attention_backward,
)
_FAKE_TENSOR_MODE = torch._C._TorchDispatchModeKey.FAKE


class NeedsValues(Exception):
    """The code cannot go on without numbers that were not computed."""


class FakeTensors(TorchDispatchMode):
    """The dispatch mode that computes small results and only allocates large ones.

    `on_collective` gets each collective's name and unsharded tensors. `on_assumption` is told what
    the run relies on: "choice" when indices are made up, "number" when a made-up scalar is read,
    and "computed" when real values select something. `real_bytes` is as for `computing_up_to`.
    """

    def __init__(
        self,
        storages: Storages,
        on_collective: Callable[[str, list[Tensor]], None],
        on_assumption: Callable[[str], None],
        real_bytes: int = 0,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages, self._on_collective, self._on_assumption = (
            storages,
            on_collective,
            on_assumption,
        )
        self._float_limit = max(real_bytes, _FLOAT_LIMIT)
        for name in ("tolist", "numpy"):
            self._guard_export(name)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and the guard would slow every operator.

    @contextlib.contextmanager
    def computing_up_to(self, nbytes: int) -> Iterator[None]:
        """Within the block, results of up to `nbytes` are really computed."""
        before, self._float_limit = self._float_limit, max(nbytes, self._float_limit)
        try:
            yield
        finally:
            self._float_limit = before

    def __torch_dispatch__(
        self,
        func: Operator,
        types: Sequence[type[Tensor]],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(_FAKE_TENSOR_MODE):  # DTensor is propagating a sharding.
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            # After NotImplemented, a subclass such as DTensor unwraps its tensors and calls again.
            with self:
                return on_local_shards(OpCall(func, args, kwargs))
        if torch.is_inference_mode_enabled():  # Composite operators then arrive undecomposed.
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if func is aten.lift_fresh.default and not args[0].is_meta:  # As in `torch.tensor(...)`.
            self._storages.adopt(args[0], Values.COMPUTED)
        if traits_of(func).is_view or func.namespace == "profiler":
            return func(*args, **kwargs)
        result = self._run(OpCall(func, args, kwargs))
        if "c10d" in func.namespace:
            self._on_collective(func.__name__, unsharded_side(args, result))
        return result

    def _run(self, call: OpCall) -> Any:
        """Runs the real kernel if the inputs' values are known and the result is small."""
        func, args, kwargs = call
        inputs = call.inputs()
        device = kwargs.get("device")
        is_meta = device.type == "meta" if device else any(tensor.is_meta for tensor in inputs)
        if is_meta:
            return func(*args, **kwargs)
        blocks = [self._storages.block(tensor) for tensor in inputs if not tensor.is_meta]
        values = max((block.values for block in blocks), default=Values.COMPUTED)
        written = call.written()
        if _reads_only_shapes(func):
            values = Values.COMPUTED
        if values is not Values.UNKNOWN and self._is_cheap(call, written):
            if values is Values.GUESSED and func is aten._local_scalar_dense.default:
                self._on_assumption("number")
            elif _selects_by_value(func, inputs):
                self._on_assumption("computed")
            result = func(*args, **kwargs)
            for tensor in (*written, *tensors_of(result)):
                self._storages.adopt(tensor, values)
        else:
            result = self._skip(call, written)
        if not written and any(block.on_gpu for block in blocks):
            for tensor in tensors_of(result):
                self._storages.block(tensor).on_gpu = True
        if func in _COPIES:
            block = self._storages.block(result)
            block.sources = tuple(blocks)
            block.cast_of = blocks[0] if func is aten._to_copy.default and blocks else None
        elif func.__name__.startswith("chunk_cat"):  # FSDP2 packs gradients into its last argument.
            blocks[-1].sources = tuple(blocks[:-1])
        return result

    def _is_cheap(self, call: OpCall, written: list[Tensor]) -> bool:
        """Whether the real kernel can run here, and all that it writes is small."""
        if call.func.overloadpacket in _GPU_ONLY:
            return False
        outputs: Sequence[Tensor | OutputMeta] = written
        if not (traits_of(call.func).is_in_place or call.func.namespace == "c10d"):
            try:
                outputs = shapes.meta_result(call).outputs
            except Exception:  # The operator needs values, or its real kernel has a better message.
                return True
        limit = self._float_limit if self._storages.real_bytes < _REAL_LIMIT else _FLOAT_LIMIT
        return all(
            output.nbytes <= (limit if output.dtype.is_floating_point else max(limit, _INDEX_LIMIT))
            for output in outputs
        )

    def _skip(self, call: OpCall, written: list[Tensor]) -> Any:
        """Leaves out the arithmetic, and returns tensors of the right shapes."""
        func, args, _ = call
        if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
            written = args[0]  # `found_inf` keeps its value of 0, so GradScaler skips no step.
        for tensor in written:
            self._storages.block(tensor).values = Values.UNKNOWN
        if func.namespace == "c10d":
            return run_without_data(call)
        if traits_of(func).is_in_place or func.__name__.startswith("wait_tensor"):
            self._guess_scalars(func, written)
            return args[0] if func._schema.returns else None
        if func is aten.embedding.default:
            self._require_rows(*args[:2])
        if func is aten.index.Tensor:
            call = call._replace(args=(args[0], self._masks_as_indices(args[1])))
        result = self._allocate_result(_result_without_values(call), call.inputs())
        if func in _CHOICES:
            self._choose_evenly(func, args, result)
        else:
            self._guess_scalars(func, tensors_of(result))
        return result

    def _allocate_result(self, output: Any, inputs: list[Tensor]) -> Any:
        """Turns each `OutputMeta` in a meta result into a tensor of unknown contents."""
        if isinstance(output, list | tuple):
            return type(output)([self._allocate_result(item, inputs) for item in output])
        if not isinstance(output, OutputMeta):
            return output
        if output.aliased is None:
            target = torch.empty(0, dtype=output.dtype, device="cpu")
        else:
            target = inputs[output.aliased]
            if not output.is_input:
                offset = target.storage_offset() + output.offset
                return target.as_strided(output.shape, output.stride, offset)
            if target.shape == output.shape:
                return target
        # The tensor is new, or it is an input that the operator resizes.
        storage = self._storages.allocate(output.nbytes, output.shape)
        return target.set_(storage, output.offset, output.shape, output.stride)

    def _require_rows(self, table: Tensor, indices: Tensor) -> None:
        """Checks an embedding's indices as the real kernel would, to catch too long a sequence."""
        is_known = self._storages.block(indices).values is Values.COMPUTED and indices.numel()
        if is_known and (row := int(indices.max())) >= len(table):
            raise IndexError(f"an embedding of {len(table):,} rows has no row {row:,}")

    def _masks_as_indices(self, indices: list[Tensor | None]) -> list[Tensor | None]:
        """Replaces boolean masks by indices, since a meta kernel cannot count a mask's Trues."""
        expanded: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype != torch.bool:
                expanded.append(index)
            elif self._storages.block(index).values is Values.UNKNOWN:
                raise NeedsValues("indexing with a mask")
            else:
                expanded.extend(index.nonzero().unbind(1))
        return expanded

    def _guess_scalars(self, func: Operator, results: list[Tensor]) -> None:
        """Makes up the results that have one element, so that code can call `.item()` on them.

        A float, such as a loss or a norm, is 1. `all()` is True and any other bool is False, so
        that sanity checks pass. An integer stays unknown, since it may decide a shape.
        """
        for number in results:
            if number.numel() != 1:
                continue
            block = self._storages.block(number)
            is_count = not (number.is_floating_point() or number.dtype == torch.bool)
            if block.size == number.nbytes and not is_count:
                number.fill_(number.is_floating_point() or func.overloadpacket is aten.all)
                block.values = Values.GUESSED

    def _choose_evenly(self, func: Operator, args: tuple[Any, ...], result: Any) -> None:
        """Fills the indices of a top-k or an argmax round-robin, as a balanced router would."""
        indices = result if isinstance(result, Tensor) else result[1]
        dim_position, default_dim = (2, -1) if func is aten.topk.default else (1, None)
        dim = args[dim_position] if len(args) > dim_position else default_dim
        if dim is None or indices.nbytes > _INDEX_LIMIT:
            return
        rows = indices.movedim(dim, -1) if indices.ndim == args[0].ndim else indices
        rows.copy_(torch.arange(rows.numel()).view(rows.shape) % args[0].shape[dim])
        self._storages.block(indices).values = Values.CHOSEN
        self._on_assumption("choice")

    def _guard_export(self, name: str) -> None:
        """Patches `tolist` or `numpy`, which read a tensor's memory without the dispatcher."""
        export = getattr(Tensor, name)

        def guarded(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta:
                values = self._storages.block(tensor).values
                if values is Values.UNKNOWN:
                    raise NeedsValues(f"{name}()")
                if values is Values.GUESSED:
                    self._on_assumption("number")
            return export(tensor, *args, **kwargs)

        override(Tensor, name, guarded)


def _selects_by_value(func: Operator, inputs: list[Tensor]) -> bool:
    """Whether the call routes by scores or selects by a mask, so other data would differ."""
    if func in _CHOICES:
        return inputs[0].is_floating_point()
    has_mask = any(each.dtype == torch.bool and each.ndim for each in inputs)
    return has_mask and traits_of(func).needs_values


def _reads_only_shapes(func: Operator) -> bool:
    name: str = func.overloadpacket.__name__
    return name.startswith("new_") or name.endswith("_like")


def _result_without_values(call: OpCall) -> Any:
    """The meta kernel's result. Raises `NeedsValues` if only the real kernel could give one."""
    try:
        return shapes.meta_result(call).result
    except Exception as error:
        if traits_of(call.func).needs_values or isinstance(error, NotImplementedError):
            name = call.func.overloadpacket.__name__.replace("_local_scalar_dense", "item")
            raise NeedsValues(f"{name}()") from None
        raise
