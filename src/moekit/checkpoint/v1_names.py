"""The parameter names of format 1, in which the gate and up projections were two parameters."""

from moekit.model.specs import ParamSpec


def get_v1_parameters(spec: ParamSpec) -> dict[str, range]:
    """Return the parameters that this one was in format 1, with the rows of each.

    Stored checksums, stored training states, seeded initial weights, the stochastic rounding of
    exports and the cuts between their shards are all defined by them.
    """
    if not spec.gated:
        return {spec.name: range(spec.shape[spec.row_axis])}
    module = spec.name.rpartition(".")[0]
    return {f"{module}.{part.name}": part.rows for part in spec.parts}
