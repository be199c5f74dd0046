"""Names the cause of a failure, from what the agent said and how its last model call went."""

from rftkit.errors import shortened
from rftkit.records import Cause, Failure
from rftkit.runtime.wire_ids import scrub
from rftkit.sdk.outages import reads_as_outage

NO_DETAILS = "The agent signaled that the trajectory failed."

_MAX_ERROR = 8000
_RAISED = (Cause.AGENT_ERROR, Cause.ENVIRONMENT_ERROR)
# After these the agent had no fair try, so whatever reward it reports says nothing of the model.
_VOIDS_REWARD = (Cause.UPSTREAM_ERROR, Cause.PROMPT_TOO_LONG, Cause.BAD_REQUEST)


def recorded_failure(reported: Failure | None, last_call: Failure | None) -> Failure | None:
    """The failure to store. `reported` is the agent's or its host's, and None if it finished."""
    voided = last_call if last_call and last_call.cause in _VOIDS_REWARD else None
    if reported is None:
        return voided
    error, cause = shortened(scrub(reported.error), _MAX_ERROR), reported.cause
    if cause is Cause.AGENT_ERROR and reads_as_outage(error):
        cause = Cause.ENVIRONMENT_ERROR  # from an SDK that does not classify exceptions
    if last_call and (cause is Cause.AGENT_ERROR or (voided and cause in _RAISED)):
        return Failure(last_call.cause, f"{last_call.error}\nThe agent reported: {error}")
    return Failure(cause, error)


def host_knows_better(reported: Failure, seen: Failure) -> bool:
    """Whether the exception that the agent's host saw says more than the agent's report did.

    AWS's SDK reports no error at all, and a report by hand may have only the outermost exception.
    """
    if reported.cause is not Cause.AGENT_ERROR:
        return False
    is_bare = reported.error == NO_DETAILS
    return seen.cause in _RAISED if is_bare else seen.cause is Cause.ENVIRONMENT_ERROR
