"""Collects the notices that reading a dataset logs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from poisonkit.progress import logger


@contextmanager
def capture_notices() -> Iterator[list[str]]:
    """Yield a list that receives the messages logged inside the block, which no handler then sees."""
    messages: list[str] = []

    def record_message(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return False

    level = logger.level
    logger.addFilter(record_message)
    logger.setLevel(logging.INFO)
    try:
        yield messages
    finally:
        logger.setLevel(level)
        logger.removeFilter(record_message)
