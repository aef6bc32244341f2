"""The one rule for targets: they lie in [0, 1], or equal `ignore_index`."""

# Under 250 bytes, or the GPU kernels of `torch._assert_async` raise whatever the condition is.
TARGET_RULE = (
    "expected targets in [0, 1] or equal to ignore_index. If -1 means unknown, pass "
    "ignore_index=-1; if it means absent (VOC, WIDER), use mlcls.labels.from_signed. If these are "
    "logits, swap the arguments: targets come second"
)


def check_ignore_index(ignore_index: int | None) -> None:
    """Refuse a marker for unknown labels that is also a valid label."""
    if ignore_index is not None and 0 <= ignore_index <= 1:
        raise ValueError(
            f"expected ignore_index outside [0, 1], got {ignore_index}; if 0 marks difficult "
            "labels (VOC, WIDER), convert with mlcls.labels.from_signed and pass ignore_index=-1"
        )
