from typing import Any


class ApiError(Exception):
    """A request that is answered with an error in OpenAI's form. It is no turn, and the program may go on."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}
        }
