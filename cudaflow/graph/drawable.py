"""What can be shown as a picture."""

from __future__ import annotations

import os

from ..errors import CudaflowError


class Drawable:
    __slots__ = ()

    def to_svg(self, path: str | os.PathLike[str] | None = None) -> str:
        raise NotImplementedError

    def _repr_svg_(self) -> str | None:
        """A notebook shows the plain `repr` where this gives None."""
        try:
            return self.to_svg()
        except (CudaflowError, ImportError, ValueError):
            return None
