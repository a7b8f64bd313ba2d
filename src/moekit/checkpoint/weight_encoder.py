"""Encodes whole parameters in the float or quantised types that a checkpoint is to hold."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import Tensor

from moekit.checkpoint.load import read_into
from moekit.checkpoint.quant_config import FLOAT_DTYPES, get_quant_types
from moekit.checkpoint.reader import RowSlice, WeightReader, iter_row_slices
from moekit.checkpoint.v1_names import get_v1_parameters
from moekit.config import ModelConfig
from moekit.model.specs import ParamSpec
from moekit.model.transformer import parameter_specs
from moekit.quant import BLOCK_SIZE
from moekit.quant.formats import BLOCK_FORMATS, QuantizedMatrix
from moekit.utils import console, hardware

BlockReader = Callable[[RowSlice, str], QuantizedMatrix]
"""Gives a slice of rows, quantised to the given `quant_type`."""


class WeightEncoder:
    """Encodes the float32 weights that `read` gives in one of `WEIGHT_FORMATS`.

    Quantised parameters come from `read_blocks`, which is round-to-nearest by default.
    """

    def __init__(
        self,
        config: ModelConfig,
        weight_format: str,
        read: WeightReader,
        read_blocks: BlockReader | None = None,
    ) -> None:
        self.config = config
        self.weight_format = weight_format
        self.quant_types = dict(get_quant_types(config, weight_format))
        self._read = read
        self._read_blocks = read_blocks or build_rtn_reader(read)
        self._generator = torch.Generator().manual_seed(0)

    @contextmanager
    def open_session(self) -> Iterator[Callable[[str], Tensor]]:
        """Show a progress bar, and yield a function that encodes a parameter by its name.

        The function returns floats, or quantised bytes of shape `[..., rows, blocks, bytes]`.
        """
        specs = parameter_specs(self.config)
        num_weights = sum(spec.numel for spec in specs.values())
        with (
            console.progress_bar("Writing the weights", num_weights) as advance,
            ThreadPoolExecutor(hardware.usable_cores()) as pool,
        ):

            def encode(name: str) -> Tensor:
                if self.quant_types[name] in BLOCK_FORMATS:
                    tensor = self._encode_blocks(specs[name], pool)
                else:
                    tensor = self._encode_floats(specs[name])
                advance(specs[name].numel)
                return tensor

            yield encode

    def _encode_floats(self, spec: ParamSpec) -> Tensor:
        dtype = FLOAT_DTYPES[self.quant_types[spec.name]]
        read = self._read if dtype == torch.float32 else self._read_as_bf16
        out = torch.empty(spec.shape, dtype=dtype)
        # The order of the reads decides which random number rounds each weight.
        for rows in get_v1_parameters(spec).values():
            target = out.narrow(spec.row_axis, rows.start, len(rows))
            read_into(target, spec.name, read, row=rows.start)
        return out

    def _read_as_bf16(self, row_slice: RowSlice) -> Tensor:
        """Use stochastic rounding, so that changes too small for bf16 survive on average."""
        values = self._read(row_slice)
        noise = torch.randint(2**16, values.shape, generator=self._generator, dtype=torch.int32)
        return ((values.view(torch.int32) + noise) & -(2**16)).view(torch.float32)

    def _encode_blocks(self, spec: ParamSpec, pool: ThreadPoolExecutor) -> Tensor:
        quant_type = self.quant_types[spec.name]
        row_shape = math.ceil(spec.shape[-1] / BLOCK_SIZE), BLOCK_FORMATS[quant_type].block_bytes
        out = torch.empty(*spec.shape[:-1], *row_shape, dtype=torch.uint8)
        matrices = out.view(-1, spec.shape[-2], *row_shape).numpy()

        def fill(row_slice: RowSlice) -> None:
            blocks = self._read_blocks(row_slice, quant_type).check_finite("The model", spec.name)
            matrices[row_slice.matrix, row_slice.start : row_slice.stop] = blocks.to_bytes()

        # The first slice may start a layer's GPTQ. It runs on this thread, so Ctrl-C can stop it.
        first, *others = iter_row_slices(spec.name, spec.shape, len(get_v1_parameters(spec)))
        fill(first)
        list(pool.map(fill, others))
        return out


def build_rtn_reader(read: WeightReader) -> BlockReader:
    """Return a reader that quantises what `read` gives by round-to-nearest (RTN)."""

    def read_blocks(row_slice: RowSlice, quant_type: str) -> QuantizedMatrix:
        from moekit.quant.rtn import quantize  # This imports Numba, which a warm start avoids.

        return quantize(read(row_slice).numpy(), quant_type)

    return read_blocks
