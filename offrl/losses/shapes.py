"""Shape checks, so that nothing broadcasts by accident."""

from torch import Tensor


def expect(name: str, tensor: Tensor, form: str, *shapes: tuple[int | None, ...]) -> None:
    """Raise unless ``tensor`` has one of ``shapes``, in which None is any size."""
    found = tensor.shape
    for shape in shapes:
        if len(shape) == len(found) and all(a is None or a == b for a, b in zip(shape, found, strict=True)):
            return
    sizes = " or ".join("[" + ", ".join("any" if n is None else str(n) for n in shape) + "]" for shape in shapes)
    raise ValueError(f"{name} must have shape {form}, here {sizes}; got {list(found)}")


def column(name: str, tensor: Tensor, rows: int) -> Tensor:
    """One value per row, given as ``[B]`` or ``[B, 1]``, as ``[B, 1]``."""
    expect(name, tensor, "[B] or [B, 1]", (rows,), (rows, 1))
    return tensor.reshape(rows, 1)
