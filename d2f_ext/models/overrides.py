from typing import Any


class Overrides:
    """Attributes set on single instances, which can all be put back."""

    def __init__(self) -> None:
        self._replaced: list[tuple[Any, str, dict[str, Any]]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        own = vars(owner)
        self._replaced.append((owner, name, {name: own[name]} if name in own else {}))
        own[name] = value

    def restore(self) -> None:
        while self._replaced:
            owner, name, before = self._replaced.pop()
            vars(owner).pop(name, None)
            vars(owner).update(before)
