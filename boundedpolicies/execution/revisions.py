"""Decides which revision of a task or a family a fingerprint belongs to."""

from collections.abc import Callable
from dataclasses import dataclass

from ..environments.fingerprint import Fingerprint, FingerprintResult, is_format_2
from ..errors import InputError


@dataclass
class RevisionHistory:
    """The fingerprints of one task or family. Results of different revisions have different keys.

    Attributes:
        revision: The revision whose results the study uses.
        entries: Pairs of a revision and a fingerprint, oldest first. A revision has several if
            the user has accepted changes.
    """

    revision: int
    entries: list[tuple[int, Fingerprint]]

    @property
    def fingerprints(self) -> list[Fingerprint]:
        return [fingerprint for _, fingerprint in self.entries]

    def update(
        self,
        subject: str,
        result: FingerprintResult,
        accept_changes: bool,
        count_cells: Callable[[], tuple[int, int]],
    ) -> str | None:
        """Select the revision of `result`, and record its fingerprint.

        Args:
            subject: The name of the task or the family, for messages.
            result: Its present fingerprint.
            accept_changes: Whether an unknown fingerprint joins the current revision.
            count_cells: Returns the current revision's numbers of finished and of failed cells.

        Returns:
            A notice for the user, if there is any.

        Raises:
            InputError: The subject has changed, and its results would be mixed with new ones.
        """
        index = self._find_entry(result)
        if index is not None:
            return self._select_entry(subject, index, result)
        notice = None
        if self.entries and not accept_changes:
            notice = self._start_revision(subject, result, *count_cells())
        self.entries.append((self.revision, result.fingerprint))
        return notice

    def _find_entry(self, result: FingerprintResult) -> int | None:
        """Return the index of the entry that matches, preferring the current revision."""
        matches = []
        for index, (revision, stored) in enumerate(self.entries):
            is_current = revision == self.revision
            if (is_current or result.can_check_digests(stored)) and not result.find_changes(stored):
                matches.append((is_current, index))
        return max(matches)[1] if matches else None

    def _select_entry(self, subject: str, index: int, result: FingerprintResult) -> str | None:
        revision, stored = self.entries[index]
        notice = None
        if revision != self.revision:
            notice = f"The {subject} is back at an earlier version, whose results are restored."
        elif not result.can_check_digests(stored):
            notice = (
                f"The code of the {subject} cannot be checked against this study's results, which "
                "0.2.0 stored under another version of Python. Its signature has not changed."
            )
        if is_format_2(stored):
            stored = {name: value for name, value in stored.items() if isinstance(value, list)}
        # A signature that could not be computed this time is kept for the next check.
        self.entries[index] = (revision, stored | result.fingerprint)
        self.revision = revision
        return notice

    def _start_revision(
        self, subject: str, result: FingerprintResult, finished_count: int, failed_count: int
    ) -> str | None:
        """A change is allowed if there are no results, or after a failure, which it may repair."""
        latest = [stored for revision, stored in self.entries if revision == self.revision][-1]
        changes = ", ".join(result.find_changes(latest))
        if finished_count and not failed_count:
            raise InputError(
                f"The {subject} has changed since this study's results for it, in: {changes}. "
                "Change it back, or start a new study with another --out. If the change "
                "cannot affect those results, pass --accept-changes."
            )
        self.revision = 1 + max(revision for revision, _ in self.entries)
        if not finished_count:
            return None
        return (
            f"The {subject} has changed, in: {changes}. So its {finished_count} finished runs are "
            "trained again, with those that failed. Reverting the change restores them."
        )
