"""Whole parameters in the types that a file is to hold."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import Tensor

from moekit.checkpoint import quant_config
from moekit.checkpoint.load import read_into
from moekit.checkpoint.reader import RowSlice, WeightReader, iter_row_slices
from moekit.config import ModelConfig
from moekit.model.transformer import parameter_specs
from moekit.quant import BLOCK_SIZE
from moekit.quant.formats import BLOCK_FORMATS, QuantizedMatrix
from moekit.utils import console, hardware

BlockReader = Callable[[RowSlice, str], QuantizedMatrix]
"""Gives a band in blocks of some kind."""


class WeightEncoder:
    """`read` gives float32, which is rounded plainly unless there is a reader of `blocks`."""

    def __init__(
        self,
        config: ModelConfig,
        weights: str,
        read: WeightReader,
        blocks: BlockReader | None = None,
    ) -> None:
        self.config, self.weights = config, weights
        self.quant_types = dict(quant_config.get_quant_types(config, weights))
        self._read, self._blocks = read, blocks or build_rtn_reader(read)
        self._generator = torch.Generator().manual_seed(0)

    @contextmanager
    def open_session(self) -> Iterator[Callable[[str], Tensor]]:
        """Yields what makes a parameter: floats, or the bytes of `[..., rows, blocks, bytes]`."""
        specs = parameter_specs(self.config)
        with (
            console.progress_bar(
                "Writing the weights", sum(spec.numel for spec in specs.values())
            ) as advance,
            ThreadPoolExecutor(hardware.usable_cores()) as pool,
        ):

            def whole(name: str) -> Tensor:
                in_blocks = self.quant_types[name] in BLOCK_FORMATS
                tensor = self._in_blocks(name, pool) if in_blocks else self._in_floats(name)
                advance(specs[name].numel)
                return tensor

            yield whole

    def _in_floats(self, name: str) -> Tensor:
        dtype = quant_config.FLOAT_DTYPES[self.quant_types[name]]
        out = torch.empty(parameter_specs(self.config)[name].shape, dtype=dtype)
        return read_into(out, name, self._read if dtype == torch.float32 else self._dithered)

    def _dithered(self, band: RowSlice) -> Tensor:
        """To bf16, at random between the neighbours, so that small changes survive on average."""
        values = self._read(band)
        noise = torch.randint(2**16, values.shape, generator=self._generator, dtype=torch.int32)
        return ((values.view(torch.int32) + noise) & -(2**16)).view(torch.float32)

    def _in_blocks(self, name: str, pool: ThreadPoolExecutor) -> Tensor:
        shape, kind = parameter_specs(self.config)[name].shape, self.quant_types[name]
        row = -(-shape[-1] // BLOCK_SIZE), BLOCK_FORMATS[kind].block_bytes
        out = torch.empty(*shape[:-1], *row, dtype=torch.uint8)
        matrices = out.view(-1, shape[-2], *row).numpy()

        def fill(band: RowSlice) -> None:
            blocks = self._blocks(band, kind).check_finite("The model", name)
            matrices[band.matrix, band.start : band.stop] = blocks.to_bytes()

        # The first band may set off a layer's calibration, which Ctrl-C should be able to stop.
        first, *others = iter_row_slices(name, shape)
        fill(first)
        list(pool.map(fill, others))
        return out


def build_rtn_reader(read: WeightReader) -> BlockReader:
    def blocks(band: RowSlice, kind: str) -> QuantizedMatrix:
        from moekit.quant.rtn import quantize

        return quantize(read(band).numpy(), kind)

    return blocks
