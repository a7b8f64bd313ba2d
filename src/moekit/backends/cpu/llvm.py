"""Compiles LLVM IR to object code, and loads object code into this process."""

from collections.abc import Mapping
from typing import NamedTuple

from llvmlite import binding
from numpy._core._multiarray_umath import __cpu_features__

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
binding.initialize_native_asmparser()


class CpuTarget(NamedTuple):
    """A processor as LLVM names it. `features` is a list such as `+avx2,+fma`."""

    triple: str
    cpu: str
    features: str

    @classmethod
    def from_features(
        cls, triple: str, cpu: str, llvm_features: str, numpy_features: Mapping[str, bool]
    ) -> "CpuTarget":
        """Take Arm's `dotprod` from NumPy, as llvmlite reports it on neither Linux nor macOS."""
        dot_product = ["+dotprod"] if numpy_features.get("ASIMDDP") else []
        return cls(triple, cpu, ",".join(filter(None, [llvm_features, *dot_product])))

    def create_machine(self) -> binding.TargetMachine:
        target = binding.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=3, reloc="pic", jit=True)


HOST_TARGET = CpuTarget.from_features(
    binding.get_process_triple(),
    binding.get_host_cpu_name(),
    binding.get_host_cpu_features().flatten(),
    __cpu_features__,
)


def optimize_module(module: binding.ModuleRef, machine: binding.TargetMachine) -> binding.ModuleRef:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_unrolling = False  # The hot loops are already unrolled in the source.
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def compile_module(module: binding.ModuleRef, target: CpuTarget = HOST_TARGET) -> bytes:
    machine = target.create_machine()
    return machine.emit_object(optimize_module(module, machine))


class JitLibrary:
    """Maps symbols to addresses in object code, which stays loaded until the process exits."""

    def __init__(self, code: bytes) -> None:
        self._engine = binding.create_mcjit_compiler(
            binding.parse_assembly(""), HOST_TARGET.create_machine()
        )
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        # Threads may still be running this code while the interpreter shuts down.
        self._engine._dispose = lambda: None

    def __getitem__(self, symbol: str) -> int:
        address: int = self._engine.get_function_address(symbol)
        if not address:
            raise KeyError(symbol)
        return address
