"""The backend that `torch.compile` finds through the entry point `jaxgraph`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxgraph.compiler.devices import find_device
from jaxgraph.compiler.options import Options
from jaxgraph.compiler.pytorch import notices
from jaxgraph.frontend.torch_import import require_extra


class Backend:
    def __call__(
        self,
        module: Any,
        examples: Sequence[Any],
        *,
        options: Mapping[str, Any] | None = None,
        mode: str | None = None,
    ) -> Callable[..., Any]:
        """`options` are those of `jaxgraph.compile`. The modes are Inductor's, and do nothing."""
        require_extra()
        from jaxgraph.compiler.pytorch.capture import compile_captured

        chosen = Options(**options or {})
        find_device(chosen.engine)  # an error now, and not a reason for each op to fall back
        return compile_captured(module, examples, chosen)

    def reset(self) -> None:
        """Called by `torch.compiler.reset`."""
        notices.forget()


torch_backend = Backend()
