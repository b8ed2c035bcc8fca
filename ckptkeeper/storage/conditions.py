"""Conditional writes on S3-compatible services. Some enforce them, some answer 501, and some ignore them."""

import functools
import logging
from collections.abc import Callable
from typing import Any, Literal

from ckptkeeper.storage.service import Service

log = logging.getLogger("ckptkeeper")

_ABSENT = {"IfNoneMatch": "*"}
_WRONG_VERSION = {"IfMatch": f'"{"0" * 32}"'}


class Conditions:
    """What one kind of write does with conditions, in one bucket. Unless they are enforced, a read checks first."""

    def __init__(self, operation: str, at_amazon: bool) -> None:
        self._operation = operation
        self._are: Literal["untried", "unproven", "enforced", "refused"] = "enforced" if at_amazon else "untried"

    def write(self, service: Service, name: str, version: str | None, send: Callable[[dict[str, str]], Any]) -> Any:
        """Writes if the object is at `version`. Returns the answer, or False.

        `send` takes a condition as boto3's options. It returns False if that is false, and None for a 501.
        """
        if self._are != "enforced" and service.version(name) != version:
            return False
        stored = None if self._are == "refused" else send({"IfMatch": version} if version else _ABSENT)
        if stored is None:
            self._settle(service, "refused")
            return send({})
        if stored and self._are == "untried" and self._operation != "complete_multipart_upload":  # it cannot repeat
            self._are = "unproven"
            # The same write again, under conditions that are false. If they are ignored, it changes nothing.
            answers = [send(condition) for condition in (_ABSENT, _WRONG_VERSION)]
            self._settle(service, "enforced" if answers == [False, False] else "unproven")
        return stored

    def _settle(self, service: Service, state: Literal["unproven", "enforced", "refused"]) -> None:
        self._are = state
        if state != "enforced" and self._operation == "put_object":
            _warn_once(service.endpoint)


@functools.cache
def conditions_for(_endpoint: str, _bucket: str, operation: str, at_amazon: bool) -> Conditions:
    return Conditions(operation, at_amazon)


@functools.cache
def _warn_once(endpoint: str) -> None:
    log.warning(
        "%s does not enforce conditional writes, so each write is checked by a read just before it. A job that is "
        "frozen between the two could overwrite a file of its successor: end a job before you start it again.",
        endpoint,
    )
