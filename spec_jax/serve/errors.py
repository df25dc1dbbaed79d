"""Errors in the protocol's form."""

import logging
import traceback
from typing import Any

import pydantic

from spec_jax.errors import DecodingError

log = logging.getLogger(__name__)


class ApiError(Exception):
    """`param` is the request's field that it concerns."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of_validation(cls, error: pydantic.ValidationError) -> "ApiError":
        problem = error.errors()[0]
        if not problem["loc"]:
            return cls(400, "the body must be a JSON object")
        place = ".".join(map(str, problem["loc"]))
        return cls(400, f"{place}: {problem['msg']}", str(problem["loc"][0]))

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }


def queue_full() -> ApiError:
    message = "the queue is full; try again, or raise --max_queue"
    return ApiError(429, message, code="rate_limit_exceeded")


def log_failure(error: Exception) -> str:
    """Returns the cause that it logged. Only our own messages are sure not to quote a prompt."""
    cause = str(error) if isinstance(error, DecodingError) else type(error).__name__
    log.error("A request failed: %s\n%s", cause, "".join(traceback.format_tb(error.__traceback__)))
    return cause
