"""Sorts what a wrapped model raises into treadle's errors, whichever SDK it comes from."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from treadle.interop.keys import hiding_keys, without_keys
from treadle.models.providers.service import OVERFLOW
from treadle.support.errors import (
    ContextOverflowError,
    ModelAuthError,
    ModelError,
    ModelUnavailableError,
    RateLimitError,
    TreadleError,
)

_UNREACHED = re.compile("Connect|Timeout|TransportError")


@contextmanager
def model_errors(model: object) -> Iterator[None]:
    """A provider's failure becomes a `ModelError`. A mistake in the program stays what it is."""
    with hiding_keys(model):
        try:
            yield
        except TreadleError:
            raise
        except Exception as error:
            if (sorted_as := _kind(error)) is None:
                raise
            said = without_keys(str(error), model)[:300]
            what = f"{type(model).__name__} failed with {type(error).__name__}: {said!r}."
            failure = sorted_as[0](f"{what} {sorted_as[1]}")
        else:
            return
    raise failure  # out here, so that the SDK's error, with its request, is not its context


def _kind(error: Exception) -> tuple[type[ModelError], str] | None:
    """The class of error to raise, and the advice to give."""
    status = _status(error)
    if status in (401, 403):
        return ModelAuthError, "Check its key."
    if status == 429:
        return RateLimitError, "Wait, or check your quota."
    if status == 413 or ((status or isinstance(error, ValueError)) and OVERFLOW.search(str(error))):
        return ContextOverflowError, "Send less, or set context_window to the model's real window."
    if status in (404, 408) or status >= 500:
        return ModelUnavailableError, "Check the model's name and address, or try again later."
    if status:
        return ModelError, "Check the request against the model's options."
    if any(_UNREACHED.search(cls.__name__) for cls in type(error).__mro__):
        return ModelUnavailableError, "Check that its server is running, and the network."
    return None


def _status(error: Exception) -> int:
    """The HTTP status of the failure, or 0."""
    response = getattr(error, "response", None)
    places = [getattr(error, name, None) for name in ("status_code", "status", "code")]
    places.append(getattr(response, "status_code", None))
    if isinstance(response, dict):  # boto3's
        places.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    return next((each for each in places if isinstance(each, int) and 400 <= each < 600), 0)
