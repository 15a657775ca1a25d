"""An HTTP download of a file of known size, which retries and resumes after a transient failure."""

import time
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO

import requests

from poisonkit.progress import logger, track_progress

RETRY_DELAYS = (1, 4, 16)  # seconds
MAX_RETRY_AFTER = 60  # seconds
TIMEOUT = 30  # seconds without a byte
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class DownloadError(Exception):
    """The message completes a sentence that starts with the host."""

    def __init__(self, message: str, *, is_transient: bool = False, retry_after: int = 0) -> None:
        super().__init__(message)
        self.is_transient, self.retry_after = is_transient, retry_after


def download_file(url: str, path: Path, size: int, description: str) -> None:
    with track_progress(description, size) as advance, path.open("wb") as stream:
        for delay in RETRY_DELAYS:
            try:
                return _download_remainder(url, stream, size, advance)
            except DownloadError as error:
                if not error.is_transient:
                    raise
                wait_seconds = max(delay, error.retry_after)
                logger.info("%s: the server %s. Retrying in %d s.", description, error, wait_seconds)
                time.sleep(wait_seconds)
        return _download_remainder(url, stream, size, advance)


def _download_remainder(url: str, stream: BinaryIO, size: int, advance: Callable[[int], None]) -> None:
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={stream.tell()}-"} if stream.tell() else {})
    try:
        with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT) as response:
            _check_status(response)
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:  # the server sends the whole file
                advance(-stream.tell())
                stream.seek(0)
                stream.truncate()
            for chunk in response.iter_content(2**16):
                if stream.tell() + len(chunk) > size:
                    raise DownloadError("sent more than the file's size")
                advance(stream.write(chunk))
    except requests.exceptions.SSLError as error:
        raise DownloadError(f"failed the TLS handshake ({_get_root_cause(error)})") from error
    except requests.exceptions.ProxyError as error:
        raise DownloadError(f"could not be reached through the proxy ({_get_root_cause(error)})") from error
    except requests.exceptions.ChunkedEncodingError:
        pass  # the size below tells
    except requests.RequestException as error:
        is_transient = isinstance(error, requests.ConnectionError | requests.Timeout)
        raise DownloadError(f"could not be reached ({_get_root_cause(error)})", is_transient=is_transient) from error
    if stream.tell() < size:
        raise DownloadError("stopped early", is_transient=True)


def _check_status(response: requests.Response) -> None:
    if not response.ok:
        retry_after = response.headers.get("Retry-After", "")
        raise DownloadError(
            f"answered {response.status_code}",
            is_transient=response.status_code in TRANSIENT_STATUSES,
            retry_after=min(int(retry_after), MAX_RETRY_AFTER) if retry_after.isdecimal() else 0,
        )


def _get_root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return str(error).partition("\n")[0][:200]
