"""Who may do what: which rollout a request names, and whether it may see the whole run."""

import hmac
import re
from dataclasses import dataclass

from aiohttp import web

from rftkit.runtime import wire_ids
from rftkit.runtime.errors import ApiError
from rftkit.runtime.rollouts.reports import check_id

JOB_HEADER = "X-Amzn-SageMaker-Job-Arn"
_TRAJECTORY_HEADER = "X-Amzn-SageMaker-Trajectory-Id"
_LOCAL_ORIGIN = re.compile(r"(https?://)?(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", re.I)


def is_local(request: web.Request) -> bool:
    """False for a web page that has a browser on this machine make the request."""
    headers = request.headers
    return all(_LOCAL_ORIGIN.fullmatch(headers.get(key, "localhost")) for key in ("Host", "Origin"))


@dataclass(frozen=True, slots=True)
class Access:
    """The runtime's access rules. `exposed` says that it can be reached from beyond loopback."""

    job_arn: str
    exposed: bool
    open: bool
    admin_token: str | None

    def wire_id(self, request: web.Request) -> str:
        """The first present of: the id in the base URL, AWS's header, the API key."""
        named = request.match_info.get("wire_id") or request.headers.get(_TRAJECTORY_HEADER)
        if named:
            check_id(named)
            return named
        for key in keys_of(request):
            if wire_ids.split(key)[1] or (self.open and wire_ids.key_may_be_id(key)):
                return key
        raise ApiError(
            "This call names no rollout. Put the rollout's id in the base URL "
            f"(/rollout/<id>/v1), in the {_TRAJECTORY_HEADER} header, or in the API key."
        )

    def check_job(self, job_arn: str | None) -> None:
        if not job_arn or job_arn == self.job_arn or self.open:
            return
        parts, region = job_arn.split(":"), self.job_arn.split(":")[3]
        if len(parts) > 5 and parts[3] != region:
            raise ApiError(f"Input arn {job_arn} does not match the current region {region}")
        raise ApiError(f"Could not find job with jobArn {job_arn}")

    def require_admin(self, request: web.Request) -> None:
        if self.admin_token:
            token = _bearer(request).encode(errors="replace")
            if not hmac.compare_digest(token, self.admin_token.encode()):
                raise ApiError("This needs the admin token, as `Authorization: Bearer`.", 403)
        elif self.exposed or not is_local(request):
            raise ApiError(
                "Beyond loopback this needs an admin token. Set RFT_ADMIN_TOKEN where the "
                "runtime starts, and send it as `Authorization: Bearer`.",
                403,
            )


def keys_of(request: web.Request) -> tuple[str, str]:
    """The API key, where OpenAI's clients put it and where Anthropic's do."""
    return _bearer(request), request.headers.get("X-Api-Key", "")


def _bearer(request: web.Request) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""
