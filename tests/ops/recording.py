import torch
from torch.utils._python_dispatch import TorchDispatchMode


def registered_calls(function):
    """Each scanfuse op that `function` reaches, with its arguments."""
    found = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments, keywords=None):
            if op.namespace == "scanfuse":
                found.append((op, arguments))
            return op(*arguments, **keywords or {})

    with Recorder():
        function()
    return [(op, [a.detach() if torch.is_tensor(a) else a for a in rest]) for op, rest in found]
