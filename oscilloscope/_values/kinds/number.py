"""Python's floats, integers and booleans."""

import math

from oscilloscope._values.kinds.contract import Json, Kind


class NumberKind(Kind):
    host_type = int | float
    tag = "$float"

    def check(self, name: str, value: float) -> float:
        if isinstance(value, float):
            return float(value)
        if not -(2**63) <= value < 2**64:
            raise ValueError(f"The value of {name!r} does not fit in 64 bits. Report it as a float.")
        return value if isinstance(value, bool) else int(value)

    def encode(self, value: float) -> Json:
        return value if isinstance(value, int) or math.isfinite(value) else {self.tag: spell_nonfinite(value)}

    def decode(self, data: dict[str, Json]) -> float:
        return float(data[self.tag])

    def summarize(self, value: float) -> dict[str, float]:
        return {"": float(value)}


def spell_nonfinite(number: float) -> str:
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


NUMBER = NumberKind()
