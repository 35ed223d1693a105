"""Forms of some definitions for ONNX: standard ops only, and one graph for every size."""

import functools
import importlib
from collections.abc import Callable

from scanfuse.dispatch.torch_private import is_onnx_export


def has_onnx_form[**P, R](definition: Callable[P, R]) -> Callable[P, R]:
    """An export calls the function of the same name, in this folder's file of the same name."""
    module = f"{__name__}.{definition.__module__.rpartition('.')[2]}"

    @functools.wraps(definition)
    def either(*arguments: P.args, **keywords: P.kwargs) -> R:
        if is_onnx_export():
            form = getattr(importlib.import_module(module), definition.__name__)
            return form(*arguments, **keywords)
        return definition(*arguments, **keywords)

    return either
