"""What a source of transcripts holds: its forms, and a group for each model and system prompt."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from rftkit.console import commonest, one_line
from rftkit.evaluation.canary_summary import CanaryCounts
from rftkit.evaluation.cost import Prices
from rftkit.evaluation.feedback_summary import FeedbackCounts
from rftkit.records import Json, Transcript
from rftkit.sdk.capture.storage import FEEDBACK
from rftkit.sources import Source
from rftkit.transcripts.captured import CapturedCall, id_in, is_captured
from rftkit.transcripts.findings import Findings
from rftkit.transcripts.groups import group_of, system_prompt_of
from rftkit.transcripts.logs.scores import ask_for_score
from rftkit.transcripts.replies import Faults, describe_faults
from rftkit.transcripts.sources import CAPTURED, nothing_usable, read_source, transcripts_of

_MOST_GROUPS = 10_000
_MOST_SHOWN = 20
_PROMPT_KEPT = 200
_PROMPT_SHOWN = 60
_OTHERS = "others"
_ALIGNED = ["{:<{}}"] * 2 + ["{:>{}}"] * 5 + ["{:<{}}"]


@dataclass(slots=True)
class TranscriptGroup:
    """`system_prompt` is the start of its first transcript's. `replies` are those that are learned.

    Tokens are counted only where the source gives them.
    """

    group: str
    model: str
    system_prompt: str
    transcripts: int = 0
    replies: int = 0
    rated: int = 0
    mean_reward: float | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def add(self, transcript: Transcript) -> None:
        self.transcripts += 1
        self.replies += len(transcript.replies)
        self.prompt_tokens += transcript.usage.get("prompt_tokens", 0)
        self.completion_tokens += transcript.usage.get("completion_tokens", 0)
        if transcript.reward is not None:
            self.rated += 1
            mean = self.mean_reward or 0
            self.mean_reward = mean + (transcript.reward - mean) / self.rated

    def cells(self) -> list[str]:
        prompt = " ".join(self.system_prompt.split())
        if len(prompt) > _PROMPT_SHOWN:
            prompt = f"{prompt[:_PROMPT_SHOWN]}..."
        tokens = f"{self.prompt_tokens:,} / {self.completion_tokens:,}"
        return [
            self.group,
            one_line(self.model or "unknown"),
            *(f"{count:,}" for count in (self.transcripts, self.replies, self.rated)),
            "none" if self.mean_reward is None else f"{self.mean_reward:.3f}",
            tokens if self.prompt_tokens else "unknown",
            one_line(prompt or "(none)"),
        ]


class SourceSummary:
    """Reads a source once, and keeps only counts."""

    def __init__(
        self, source: str, warn: Callable[[str], None], reward_from: str | None, prices: Prices
    ) -> None:
        self._findings = Findings()
        self._faults = Faults()
        self._groups: dict[str, TranscriptGroup] = {}
        self._counts = FeedbackCounts()
        self._canary = CanaryCounts(prices)
        found = read_source(source, warn, Path(), self._faults, self._findings, (), reward_from)
        for transcript in transcripts_of(map(self._counted, found), warn, self._faults):
            self._group_for(transcript).add(transcript)
        has_only_calls = self._findings.forms.keys() <= {CAPTURED}
        self._feedback = self._counts.summary(_unknown_ids(source) if has_only_calls else [])
        if not (self._groups or self._feedback.models or self._feedback.unknown_ids):
            raise nothing_usable(source, self._faults, self._findings)

    def as_json(self) -> Json:
        findings = self._findings
        canary = self._canary.summary()
        return {
            "forms": findings.forms,
            "groups": list(map(asdict, self._largest_first())),
            "scores": findings.scores,
            "reward_from": findings.score if findings.scores else None,
            "passed_over": findings.passed,
            "skipped": list(map(asdict, findings.skipped.values())),
            "unread_fields": findings.unread,
            "unlearned_replies": self._faults,
            **asdict(self._feedback),
            "canary": asdict(canary) if canary else None,
        }

    def __str__(self) -> str:
        parts = []
        if self._feedback.models or self._feedback.unknown_ids:
            parts.append(str(self._feedback))
        if canary := self._canary.summary():
            parts.append(str(canary))
        prompts = {group.system_prompt for group in self._groups.values()}
        # The table of a canary says it all, if one agent made every call.
        if len(prompts) > 1 or self._findings.forms.keys() - {CAPTURED}:
            parts += [self._table(), "\n".join(filter(None, self._sentences()))]
        return "\n\n".join(parts)

    def _counted(self, found: Transcript | CapturedCall) -> Transcript | CapturedCall:
        if isinstance(found, CapturedCall):
            self._counts.add(found)
            self._canary.add(found)
        return found

    def _group_for(self, transcript: Transcript) -> TranscriptGroup:
        name = group_of(transcript)
        if name not in self._groups and len(self._groups) >= _MOST_GROUPS:
            return self._groups.setdefault(_OTHERS, TranscriptGroup(_OTHERS, "any", "(any)"))
        if name not in self._groups:
            prompt = system_prompt_of(transcript)[:_PROMPT_KEPT]
            self._groups[name] = TranscriptGroup(name, transcript.model, prompt)
        return self._groups[name]

    def _largest_first(self) -> list[TranscriptGroup]:
        return sorted(self._groups.values(), key=lambda group: -group.transcripts)

    def _table(self) -> str:
        groups = self._largest_first()
        headings = ["Group", "Model", "Transcripts", "Replies", "Rated", "Mean reward"]
        rows = [[*headings, "Tokens in / out", "System prompt"]]
        rows += [group.cells() for group in groups[:_MOST_SHOWN]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.format, _ALIGNED, row, widths)).rstrip() for row in rows]
        if rest := groups[_MOST_SHOWN:]:
            held = sum(group.transcripts for group in rest)
            lines.append(f"{len(rest):,} smaller groups hold {held:,}. --json lists them.")
        return "\n".join(lines)

    def _sentences(self) -> list[str]:
        findings = self._findings
        sentences = [f"Rows by form: {commonest(findings.forms, len(findings.forms))}."]
        sentences.append(findings.describe_passed())
        if skipped := sum(each.count for each in findings.skipped.values()):
            sentences.append(f"Skipped: {skipped:,}, for the reasons in the warnings.")
        sentences += [describe_faults(self._faults), one_line(_about_scores(findings))]
        if len(self._groups) > 1:
            sentences.append(
                "To use one group, name it as `group` in [warm_start] or [tasks], or as --group."
            )
        return sentences


def _unknown_ids(source: str) -> list[str]:
    """Those that have feedback, but no captured call."""
    names = list(Source(source, "transcript").names(is_captured))
    rated = {id_ for name in names if (id_ := id_in(name, FEEDBACK))}
    return sorted(rated.difference(map(id_in, names)))


def _about_scores(findings: Findings) -> str:
    if findings.score is None:
        return ask_for_score(findings.scores, "`reward_from` or --reward-from")
    if not findings.scores:
        return ""
    return f"Scores: {commonest(findings.scores)}. The reward is from: {findings.score}."
