"""What carries a stream's states; and the names that vision code imports, and only text needs."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import Tensor


@dataclass
class InferenceParams:
    """The caller adds each call's length to `seqlen_offset`. At 0 a new stream begins."""

    max_seqlen: int
    max_batch_size: int
    seqlen_offset: int = 0
    batch_size_offset: int = 0
    key_value_memory_dict: dict[Any, Any] = field(default_factory=dict)
    lengths_per_sample: Tensor | None = None

    def reset(self, max_seqlen: int, max_batch_size: int) -> None:
        self.max_seqlen, self.max_batch_size, self.seqlen_offset = max_seqlen, max_batch_size, 0
        if self.lengths_per_sample is not None:
            self.lengths_per_sample.zero_()


def for_text_only(name: str) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(
            f"mamba_ssm's {name} is for generating text, and scanfuse does not do that"
        )

    return refuse


class GenerationMixin:
    generate = for_text_only("generate")


class MambaLMHeadModel(GenerationMixin):
    __init__ = from_pretrained = for_text_only("MambaLMHeadModel")
