"""The server side of `Process.request`. An input line names a handler; the response is `ok RESULT` or `error TEXT`."""

import os
import sys
import traceback
from collections.abc import Callable, Mapping


def serve_requests(handlers: Mapping[str, Callable[[], object]]) -> None:
    # Redirects the libraries' output to the log, so that it does not mix with the responses.
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for line in sys.stdin:
        try:
            response = f"ok {handlers[line.strip()]()}"
        except Exception as error:
            traceback.print_exc()
            response = f"error {type(error).__name__}: {error}"
        print(" ".join(response.split()), file=responses)
