"""What a finished study found. Imports neither torch nor Optuna."""

from typing import Any

from ...data.folders import Manifest
from ..evaluation.results import Estimate, Evaluation
from ..runs.run import STUDY_OUTCOME


class Outcome(Manifest):
    """An outcome records a study's winner and its scores. Its file marks the study as finished."""

    FILE = STUDY_OUTCOME
    DESCRIBES = "a finished study"

    chosen: dict[str, Any]
    """The winner's values in the search space."""
    best: float
    """Its validation score."""
    defaults: float | None
    """That of the base model with the default settings."""
    leads: dict[str, Estimate]
    """By stage, the best trial's lead over the defaults. Within its margin, the defaults have won."""
    trials: dict[str, int]
    """By how they ended."""
    refitted: bool
    """The study's run has also trained on the validation split."""
    seconds: float
    test: Evaluation | None
    meta: dict[str, float]

    def verdicts(self) -> list[str]:
        """Say for each stage whether the best trial's lead over the defaults was beyond chance."""
        return [
            f"The best {stage} trial leads the defaults by {lead}"
            + ("." if lead.is_positive else ", which may be chance, so the defaults are kept.")
            for stage, lead in self.leads.items()
        ]


class LeftToAnother(Exception):
    """Another task of the job array is finishing the study, so this one gives its node back."""
