"""Runs torch code at any size by leaving out the arithmetic.

Large tensors are plain CPU tensors whose memory is never touched: an operator on them only gets
results of the right shape. Small tensors, such as masks, positions and step counts, are really
computed. Unlike under `FakeTensorMode`, code can therefore branch on those, transformers takes
the path that it takes on a GPU instead of its tracing path, and views cost next to nothing.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from shardcheck.patching import override
from shardcheck.plan.fake.distributed import on_local_shards, run_without_data, whole_side
from shardcheck.plan.fake.shapes import (
    Arguments,
    Keywords,
    Operator,
    Output,
    Prediction,
    Traits,
    aten,
    predict,
    tensors_in,
    traits_of,
)
from shardcheck.plan.fake.storage import Storages, Values

_FLOAT_LIMIT = 2**18
"""The bytes of the largest floating-point tensor that is computed, unless more is asked for."""
_INDEX_LIMIT = 2**25
_REAL_LIMIT = 2**31
"""Once this much memory is really in use, asking for more has no effect."""

_CHOICES = (aten.topk.default, aten.argmax.default, aten.max.dim)
_COPIES = (aten.cat.default, aten._to_copy.default, aten.constant_pad_nd.default)
_GPU_ONLY = (
    aten._scaled_dot_product_efficient_attention,
    aten._scaled_dot_product_efficient_attention_backward,
)
_FAKE_TENSOR_MODE = torch._C._TorchDispatchModeKey.FAKE


class NeedsValues(Exception):
    """The code cannot go on without numbers that were not computed."""


class FakeTensors(TorchDispatchMode):
    """`on_guess` hears what the run rests on: "choice" when indices are made up, "number" when a
    guess is read, and "computed" when real values select something."""

    def __init__(
        self,
        storages: Storages,
        on_transfer: Callable[[str, list[Tensor]], None],
        on_guess: Callable[[str], None],
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages, self._on_transfer, self._on_guess = storages, on_transfer, on_guess
        self._float_limit = _FLOAT_LIMIT
        for name in ("tolist", "numpy"):
            self._guard_export(name)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and the guard would slow every operator.

    @contextlib.contextmanager
    def computing_up_to(self, nbytes: int) -> Iterator[None]:
        before, self._float_limit = self._float_limit, max(nbytes, self._float_limit)
        try:
            yield
        finally:
            self._float_limit = before

    def __torch_dispatch__(
        self,
        func: Operator,
        types: Sequence[type[Tensor]],
        args: Arguments = (),
        kwargs: Keywords | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(_FAKE_TENSOR_MODE):  # DTensor is working out a sharding.
            return func(*args, **kwargs)
        if types and any(
            kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types
        ):
            # Told NotImplemented, a wrapper such as DTensor calls us again with what it wraps.
            with self:
                return on_local_shards(func, args, kwargs)
        if torch.is_inference_mode_enabled():  # Composite operators then arrive whole.
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        traits = traits_of(func)
        if func is aten.lift_fresh.default and not args[0].is_meta:
            self._storages.adopt(args[0], Values.COMPUTED)
        if traits.is_view or func.namespace == "profiler":
            return func(*args, **kwargs)
        result = self._run(func, traits, args, kwargs)
        if traits.is_collective:
            self._on_transfer(func.__name__, whole_side(args, result))
        return result

    def _run(self, func: Operator, traits: Traits, args: Arguments, kwargs: Keywords) -> Any:
        inputs = tensors_in((args, tuple(kwargs.values())))
        device = kwargs.get("device")
        if device.type == "meta" if device else any(tensor.is_meta for tensor in inputs):
            return func(*args, **kwargs)
        blocks = [self._storages.block(tensor) for tensor in inputs if not tensor.is_meta]
        values = max((block.values for block in blocks), default=Values.COMPUTED)
        if func.namespace == "c10d":
            written = tensors_in(args[0])
        else:
            named = (
                args[at] if at < len(args) else kwargs.get(name) for at, name in traits.written
            )
            written = tensors_in(tuple(named))
        if _reads_only_shapes(func):
            values = Values.COMPUTED
        if values is not Values.UNKNOWN and self._is_cheap(func, traits, args, kwargs, written):
            if values is Values.GUESSED and func is aten._local_scalar_dense.default:
                self._on_guess("number")
            elif _selects_by_value(func, traits, inputs):
                self._on_guess("computed")
            result = func(*args, **kwargs)
            for tensor in (*written, *tensors_in(result)):
                self._storages.adopt(tensor, values)
        else:
            result = self._skip(func, traits, args, kwargs, written)
        if func in _COPIES:
            self._storages.block(result).sources = tuple(blocks)
        elif func.__name__.startswith("chunk_cat"):  # FSDP2 packs gradients into its last argument.
            blocks[-1].sources = tuple(blocks[:-1])
        return result

    def _is_cheap(
        self,
        func: Operator,
        traits: Traits,
        args: Arguments,
        kwargs: Keywords,
        written: list[Tensor],
    ) -> bool:
        outputs: Sequence[Tensor | Output] = written
        if func.overloadpacket in _GPU_ONLY:
            return False
        if not (traits.is_in_place or func.namespace == "c10d"):
            try:
                outputs = predict(func, args, kwargs).outputs
            except Exception:  # Either it needs values, or the real kernel has a better message.
                return True
        limit = self._float_limit if self._storages.real_bytes < _REAL_LIMIT else _FLOAT_LIMIT
        return all(
            output.nbytes <= (limit if output.dtype.is_floating_point else max(limit, _INDEX_LIMIT))
            for output in outputs
        )

    def _skip(
        self,
        func: Operator,
        traits: Traits,
        args: Arguments,
        kwargs: Keywords,
        written: list[Tensor],
    ) -> Any:
        if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
            written = args[0]  # The loss scaler's flag stays down: no step overflows.
        for tensor in written:
            self._storages.block(tensor).values = Values.UNKNOWN
        if func.namespace == "c10d":
            return run_without_data(func, args, kwargs)
        if traits.is_in_place or func.__name__.startswith("wait_tensor"):
            self._guess_numbers(func, written)
            return args[0] if func._schema.returns else None
        if func is aten.embedding.default:
            self._require_rows(*args[:2])
        if func is aten.index.Tensor:
            args = (args[0], self._masks_as_indices(args[1]))
        inputs = tensors_in((args, tuple(kwargs.values())))
        result = self._make(_predict_blindly(func, traits, args, kwargs).result, inputs)
        if func in _CHOICES:
            self._choose_evenly(func, args, result)
        else:
            self._guess_numbers(func, tensors_in(result))
        return result

    def _make(self, output: Any, inputs: list[Tensor]) -> Any:
        if isinstance(output, list | tuple):
            return type(output)([self._make(item, inputs) for item in output])
        if not isinstance(output, Output):
            return output
        if output.aliased is None:
            target = torch.empty(0, dtype=output.dtype, device="cpu")
        elif (target := inputs[output.aliased]).shape == output.shape and output.is_input:
            return target
        elif not output.is_input:
            offset = target.storage_offset() + output.offset
            return target.as_strided(output.shape, output.stride, offset)
        storage = self._storages.allocate(output.nbytes, output.shape)
        return target.set_(storage, output.offset, output.shape, output.stride)

    def _require_rows(self, table: Tensor, indices: Tensor) -> None:
        """The real kernel would refuse, say, a sequence longer than the table of positions."""
        is_known = self._storages.block(indices).values is Values.COMPUTED and indices.numel()
        if is_known and (row := int(indices.max())) >= len(table):
            raise IndexError(f"an embedding of {len(table):,} rows has no row {row:,}")

    def _masks_as_indices(self, indices: list[Tensor | None]) -> list[Tensor | None]:
        expanded: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype != torch.bool:
                expanded.append(index)
            elif self._storages.block(index).values is Values.UNKNOWN:
                raise NeedsValues("indexing with a mask")
            else:
                expanded.extend(index.nonzero().unbind(1))
        return expanded

    def _guess_numbers(self, func: Operator, results: list[Tensor]) -> None:
        """A loss or a norm is 1, every check holds, and nothing is found. A count stays unknown."""
        for number in (each for each in results if each.numel() == 1):
            block = self._storages.block(number)
            is_count = not (number.is_floating_point() or number.dtype == torch.bool)
            if block.size == number.nbytes and not is_count:
                number.fill_(number.is_floating_point() or func.overloadpacket is aten.all)
                block.values = Values.GUESSED

    def _choose_evenly(self, func: Operator, args: Arguments, result: Any) -> None:
        """Makes the rows take the alternatives in turn, as a balanced router would."""
        indices = result if isinstance(result, Tensor) else result[1]
        position = 2 if func is aten.topk.default else 1
        dim = args[position] if len(args) > position else -1 if position == 2 else None
        if dim is None or indices.nbytes > _INDEX_LIMIT:
            return
        rows = indices.movedim(dim, -1) if indices.ndim == args[0].ndim else indices
        rows.copy_(torch.arange(rows.numel()).view(rows.shape) % args[0].shape[dim])
        self._storages.block(indices).values = Values.CHOSEN
        self._on_guess("choice")

    def _guard_export(self, name: str) -> None:
        """These methods read a tensor's memory without passing through the dispatcher."""
        export = getattr(Tensor, name)

        def guarded(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_meta:
                values = self._storages.block(tensor).values
                if values is Values.UNKNOWN:
                    raise NeedsValues(f"{name}()")
                if values is Values.GUESSED:
                    self._on_guess("number")
            return export(tensor, *args, **kwargs)

        override(Tensor, name, guarded)


def _selects_by_value(func: Operator, traits: Traits, inputs: list[Tensor]) -> bool:
    if func in _CHOICES:
        return inputs[0].is_floating_point()
    return traits.needs_values and any(each.dtype == torch.bool and each.ndim for each in inputs)


def _reads_only_shapes(func: Operator) -> bool:
    name: str = func.overloadpacket.__name__
    return name.startswith("new_") or name.endswith("_like")


def _predict_blindly(
    func: Operator, traits: Traits, args: Arguments, kwargs: Keywords
) -> Prediction:
    try:
        return predict(func, args, kwargs)
    except Exception as error:
        if traits.needs_values or isinstance(error, NotImplementedError):
            name = func.overloadpacket.__name__.replace("_local_scalar_dense", "item")
            raise NeedsValues(f"{name}()") from None
        raise
