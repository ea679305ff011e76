"""What verify found."""

from dataclasses import dataclass

_LISTED = 12


@dataclass(frozen=True)
class Difference:
    name: str
    """A parameter's or a module's, as the whole model has it."""
    what: str
    """One of weight, input, output, loss, gradient and input gradient."""
    cause: str | None
    axis: str | None
    error: float
    """As a share of the right value's size."""
    allowed: float

    @property
    def subject(self) -> str:
        return f"the {self.what} {'' if self.what == 'weight' else 'of '}{self.name}"

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause or f'off by {self.error:.2g}'}"


@dataclass(frozen=True, repr=False)
class Report:
    """The same on every rank. It is true if the models agree: `assert report, report`."""

    differences: tuple[Difference, ...]
    """In the order in which they arise, so the later ones may only follow from the first."""
    compared: str
    notes: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    """The trainable parameters, or `stack[3]` for one of a stack, whose gradients are too near zero to show a fault."""

    @property
    def ok(self) -> bool:
        return not self.differences

    @property
    def first(self) -> Difference | None:
        return next(iter(self.differences), None)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = self._failure() if self.differences else [f"ok: the models agree in {self.compared}"]
        return "\n  ".join(lines + [f"note: {note}" for note in self.notes])

    def _failure(self) -> list[str]:
        first, *others = self.differences
        lines = [f"{first.subject} is the first that differs from the whole model's"]
        if first.cause:
            lines.append(f"likely cause: {first.cause}")
        if first.error:
            lines.append(f"off by: {first.error:.2g} of its size, where rounding explains {first.allowed:.2g}")
        if others:
            # One with a cause of its own may be another fault. The rest are what any fault leaves behind it.
            listed = [one for one in others if one.cause][:_LISTED]
            lines += [f"also {one}" for one in listed]
            if rest := len(others) - len(listed):
                lines.append(f"and {rest} more after it, in `differences`")
        return lines
