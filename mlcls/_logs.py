"""Keep messages of transformers that do not concern our users off their screens."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


@contextmanager
def unlogged(module: str, words: str) -> Iterator[None]:
    def is_wanted(record: logging.LogRecord) -> bool:
        return words not in record.getMessage()

    logger = logging.getLogger(f"transformers.{module}")
    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)


def no_token_warnings() -> AbstractContextManager[None]:
    """SigLIP's default text config draws a warning about two tokens that it never uses."""
    return unlogged("configuration_utils", "os_token_id must be")
