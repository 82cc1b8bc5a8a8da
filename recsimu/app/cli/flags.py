"""The flags that several commands have in common."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from recsimu.app.config import RunConfig, load_config
from recsimu.data.schema import ReadOptions

LogPath = Annotated[
    list[str], Parameter(help="The log: CSV, Parquet or JSON Lines files, directories, glob patterns or s3:// URIs.")
]
RunPath = Annotated[str, Parameter(help="The run directory: a local path or an s3:// URI.")]
TablePath = Annotated[str, Parameter(help="The output file: .csv, .csv.gz or .parquet.")]
LogFlags = Annotated[ReadOptions | None, Parameter(name="*", group=Group("Reading the log", sort_key=1))]
JsonFlag = Annotated[bool, Parameter(name="--json", negative="", help="Print JSON.")]
ConfigFile = Annotated[Path | None, Parameter(help="A TOML file of settings, such as a run's run.toml.")]
Seed = Annotated[int | None, Parameter(help="The random seed.")]
Device = Annotated[str | None, Parameter(help="auto, cpu, cuda or cuda:N.")]
Address = Annotated[str | None, Parameter(help="A Ray cluster to join: HOST:PORT or auto.")]
Budget = Annotated[str | None, Parameter(help="The wall-clock time limit, such as 90s, 10m or 2h.")]
Trials = Annotated[int | None, Parameter(help="Search trials: 16, or up to 32 under a budget. 1 skips the search.")]
AgentSteps = Annotated[int | None, Parameter(help="Steps for each agent: 200,000, or up to 400,000 under a budget.")]
AgentTrials = Annotated[int | None, Parameter(help="Settings to try for each agent: 1, which skips that search.")]
Episodes = Annotated[int | None, Parameter(help="Simulated episodes for each policy: 400.")]
Horizon = Annotated[int | None, Parameter(help="Steps in each simulated episode: 50.")]
CustomPolicies = Annotated[
    list[str] | None,
    Parameter(help="A further policy, as NAME=MODULE:OBJECT, or NAME=FILE with user, item and score. Repeatable."),
]
Control = Annotated[str | None, Parameter(help="The policy that gains are measured against, instead of the log.")]
Guardrails = Annotated[
    list[str] | None,
    Parameter(
        negative="", help="A limit on a class or an outcome, such as is_hate:max=+5% or is_like:min=-2%. Repeatable."
    ),
]
Allowed = Annotated[str | None, Parameter(help="A file of the only item ids that a policy may show, one per line.")]
RepeatAfter = Annotated[
    str | None, Parameter(help="An item among a user's last N events may not be shown: N, or never for any event.")
]
Caps = Annotated[
    list[str] | None,
    Parameter(
        negative="",
        help="A limit for each category of a column of --items: genre:2 in a slate, genre:3/10 in 10 events, or "
        "genre=horror:1/10 for one category. Repeatable.",
    ),
]
ExemptControl = Annotated[
    bool, Parameter(negative="", help="Show the items of --control, a --policy, even where they break the rules.")
]
TestFrom = Annotated[
    str | None, Parameter(help="Hold out all events from this time on, such as 2024-01-31 or 2024-01-31T18:30, in UTC.")
]
UserTable = Annotated[str | None, Parameter(help="A table of user features, with a row for each user.")]
Plugins = Annotated[
    list[str] | None,
    Parameter(name="--plugin", help="A module that registers a model, an agent or a feature block. Repeatable."),
]


@Parameter(name="*")
@dataclass(frozen=True)
class TrainingFlags:
    """The flags of every command that trains a simulator."""

    items: Annotated[str | None, Parameter(help="A table of item features.")] = None
    user_features: UserTable = None
    model: Annotated[str | None, Parameter(help="The name of a registered response model: gan.")] = None
    paper: Annotated[bool | None, Parameter(negative="", help="Use the paper's networks and settings.")] = None
    seed: Seed = None
    device: Device = None
    config: ConfigFile = None

    def resolve_config(
        self, read_options: ReadOptions | None = None, test_from: str | None = None, **job_flags: Any
    ) -> RunConfig:
        """Return the `--config` file's settings, overridden by these flags and by the arguments."""
        simulator_flags = {"model": self.model, "paper": self.paper, "seed": self.seed, "device": self.device}
        log_flags = read_options.model_dump(exclude_unset=True) if read_options else {}
        return load_config(
            self.config,
            self.items,
            self.user_features,
            test_from,
            simulator=simulator_flags,
            log=log_flags,
            job=job_flags,
        )


DEFAULT_TRAINING_FLAGS = TrainingFlags()
