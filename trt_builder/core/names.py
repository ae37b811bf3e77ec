"""The names of backends, precisions and dtypes, as people type them."""

_SHORT = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}


def canonical(typed: str) -> str:
    name = str(typed).strip().lower()
    return _SHORT.get(name, name)
