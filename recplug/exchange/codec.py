"""recplug's formats as codecs for TorchRec's own sharders.

A codec sees flat tensors and value counts, and an MX format has to know where rows end. Only the forward pass of a
fixed-batch all-to-all tells it, through `padded_size`. So each exchange gets a pair of codecs of its own, and the pair
keeps that layout for backward.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torchrec.distributed.comm_ops import get_use_sync_collectives
from torchrec.distributed.types import CommOp, QuantizedCommCodecs

from recplug.config import Comm, ConfigSource, load_embedding_config
from recplug.errors import ConfigError
from recplug.formats.blocks import Blocks, block, work_list
from recplug.formats.reference import FLOAT_DTYPES
from recplug.kernels import pack

_WAY_OUT = "use fp32, fp16 or bf16 in both directions"


def codec_registry(config: ConfigSource) -> Mapping[str, QuantizedCommCodecs]:
    """Brings recplug's wire formats to TorchRec's own sharders.

    Args:
        config: The sharding config, of which only `comm` applies.

    Returns:
        The mapping that a stock sharder takes as `qcomm_codecs_registry`. Pass it on as it is, and not as a copy.

    Raises:
        ConfigError: If a table has a `comm` of its own, or the config has `dense_comm`.

    Example:
        from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

        sharder = EmbeddingBagCollectionSharder(qcomm_codecs_registry=recplug.codec_registry("smallest"))
    """
    loaded = load_embedding_config(config, "recplug.codec_registry")
    if loaded.comm.eval_format != loaded.comm.forward_format:
        raise ConfigError("comm.eval cannot reach a stock sharder's codec; remove it, or use recplug.sharders")
    for pattern, table in loaded.tables.items():
        if table.comm.over(loaded.comm) != loaded.comm and table.sharding != "data_parallel":
            raise ConfigError(
                f"tables: {pattern!r} has a `comm` of its own, but a stock sharder sends all its tables through one "
                "codec; remove it, or use recplug.sharders"
            )
    return _Registry(loaded.comm)


class _Registry(Mapping[str, QuantizedCommCodecs]):
    """Gives each lookup a fresh pair. TorchRec looks up once for each exchange that it builds."""

    def __init__(self, comm: Comm) -> None:
        self._comm = comm

    def __getitem__(self, name: str) -> QuantizedCommCodecs:
        pair = _CodecPair(self._comm, CommOp[name])
        return QuantizedCommCodecs(forward=_Codec(pair, is_forward=True), backward=_Codec(pair, is_forward=False))

    def __iter__(self) -> Iterator[str]:
        return (op.name for op in CommOp)

    def __len__(self) -> int:
        return len(CommOp)


@dataclass
class _CodecPair:
    """What a forward codec and its backward codec share."""

    comm: Comm
    op: CommOp
    width_per_rank: tuple[int, ...] = ()
    rank: int = 0

    @property
    def mx_name(self) -> str | None:
        return next((each.name for each in (self.comm.forward_format, self.comm.backward_format) if each.grouped), None)


@dataclass
class _Context:
    """The state of one message."""

    has_layout: bool = False
    sizes_given: int = 0
    # TorchRec reads these two. The values tell it to leave padding to the codec.
    row_dim: int = field(default=-1, init=False)
    padded_dim_sum_per_rank: None = field(default=None, init=False)


class _Codec:
    """One direction of an exchange, as TorchRec's `QuantizedCommCodec`."""

    def __init__(self, pair: _CodecPair, is_forward: bool) -> None:
        self._pair, self._is_forward = pair, is_forward
        self._format = pair.comm.forward_format if is_forward else pair.comm.backward_format

    @property
    def quantized_dtype(self) -> torch.dtype:
        return torch.uint8 if self._format.grouped else FLOAT_DTYPES[self._format.name]

    def create_context(self) -> _Context:
        return _Context(has_layout=not self._is_forward and bool(self._pair.width_per_rank))

    def padded_size(
        self, input_tensor: Tensor, dim_per_rank: list[int], my_rank: int, qcomm_ctx: _Context | None
    ) -> tuple[int, int]:
        """Records the layout, and asks for no padding, because `encode` pads each row as it goes.

        TorchRec's padding would cost a copy, covers forward only, and fails on a batch of 0.
        """
        pair, layout = self._pair, (tuple(dim_per_rank), my_rank)
        if pair.mx_name and pair.width_per_rank and layout != (pair.width_per_rank, pair.rank):
            raise ConfigError(
                f"one {pair.mx_name} codec serves two exchanges, of widths {list(pair.width_per_rank)} and "
                f"{list(dim_per_rank)}, which backward cannot tell apart; give the sharder the mapping that "
                "recplug.codec_registry returned, not a copy of its entries"
            )
        pair.width_per_rank, pair.rank = layout
        if qcomm_ctx is not None:
            qcomm_ctx.has_layout = True
        return input_tensor.shape[-1], 0

    def encode(self, input_tensor: Tensor, ctx: _Context | None = None) -> Tensor:
        # Forward also answers for backward, so that a refusal comes before any table has been stepped.
        self._check_layout(ctx)
        self._check_backward_is_called()
        if not self._format.grouped:
            return input_tensor.to(self.quantized_dtype)
        widths = self._widths(own=self._is_forward)
        rows = self._rows(input_tensor.numel(), sum(widths))
        wire = input_tensor.new_empty(rows * sum(map(self._format.row_bytes, widths)), dtype=torch.uint8)
        pack.pack(*self._blocks(input_tensor.detach().contiguous(), rows, widths), wire)
        return wire

    def decode(self, input_grad: Tensor, ctx: _Context | None = None) -> Tensor:
        if not self._format.grouped:
            return input_grad.float()
        self._check_layout(ctx)
        widths = self._widths(own=not self._is_forward)
        rows = self._rows(input_grad.numel(), sum(map(self._format.row_bytes, widths)))
        values = input_grad.new_empty(rows * sum(widths), dtype=torch.float32)
        matrices, blocks = self._blocks(values, rows, widths)
        pack.unpack(input_grad, blocks, matrices)
        return values

    def calc_quantized_size(self, input_len: int, ctx: _Context | None = None) -> int:
        if not self._format.grouped:
            return input_len
        self._check_layout(ctx)
        assert ctx is not None
        # A count does not say how wide its rows are, but its turn does. In both directions, TorchRec asks first about
        # this rank's samples at each rank's width, and then about each rank's samples at this rank's width.
        widths, turn = self._pair.width_per_rank, ctx.sizes_given
        if turn == 2 * len(widths):
            raise ConfigError(f"the {self._format.name} codec gives {turn} sizes for a message; create a new context")
        ctx.sizes_given += 1
        width = widths[turn if turn < len(widths) else self._pair.rank]
        return self._rows(input_len, width) * self._format.row_bytes(width)

    def _widths(self, own: bool) -> tuple[int, ...]:
        """A message holds either all samples at this rank's width, or this rank's samples at each rank's in turn."""
        widths = self._pair.width_per_rank
        return (widths[self._pair.rank],) if own else widths

    def _rows(self, size: int, row_size: int) -> int:
        rows = size // max(row_size, 1)
        if rows * row_size != size:
            raise ConfigError(
                f"the {self._format.name} codec was given a size of {size}, which is not whole rows of {row_size}; "
                f"padded_size announced the widths {list(self._pair.width_per_rank)}"
            )
        return rows

    def _blocks(self, values: Tensor, rows: int, widths: tuple[int, ...]) -> tuple[list[Tensor], Blocks]:
        matrices, blocks, offset = [], [], 0
        for index, part in enumerate(values.view(-1).split([rows * width for width in widths])):
            matrices.append(part.view(rows, widths[index]))
            blocks.append(block(self._format, rows, widths[index], matrix=index, offset=offset))
            offset += rows * self._format.row_bytes(widths[index])
        return matrices, work_list(blocks)

    def _check_layout(self, ctx: _Context | None) -> None:
        name, op = self._pair.mx_name, self._pair.op
        if name is None:
            return
        if op == CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER:
            raise ConfigError(
                f"a stock sharder cannot send {name} for a row-wise, table-row-wise or grid table: its reduce-scatter "
                f"adds the encoded values. Shard the table table-wise or column-wise, or {_WAY_OUT}"
            )
        if op == CommOp.SEQUENCE_EMBEDDINGS_ALL_TO_ALL:
            raise ConfigError(
                f"a stock sharder cannot send {name} for sequence embeddings: it does not tell the codec where rows "
                f"end. For this sharder, {_WAY_OUT}"
            )
        if ctx is None or not ctx.has_layout:
            raise ConfigError(
                f"the {name} codec was not told where rows end, by padded_size on the same context. A stock sharder "
                f"leaves that out for variable batches; for those, {_WAY_OUT}"
            )

    def _check_backward_is_called(self) -> None:
        comm = self._pair.comm
        autograd_is_right = comm.forward == comm.backward and not self._pair.mx_name
        if get_use_sync_collectives() and torch.is_grad_enabled() and not autograd_is_right:
            raise ConfigError(
                f"TorchRec's synchronous collectives never call the backward codec, so they cannot train with "
                f"{comm.forward} forward and {comm.backward} backward; turn them off, or use the same one of fp32, "
                "fp16 and bf16 in both directions"
            )
