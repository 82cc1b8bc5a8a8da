"""The `recsimu` command. Each command imports torch and Ray only when it needs them."""

import logging
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version

from cyclopts import App, CycloptsError, Group, Parameter
from pydantic import ValidationError

from recsimu.app.cli import job_commands, policy_commands, simulator_commands
from recsimu.app.warning_output import print_warnings
from recsimu.errors import InputError
from recsimu.runtime.threads import configure_process_threads
from recsimu.terminal import print_status

EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130

COMMANDS_BY_GROUP = {
    "Pipeline": (job_commands.demo, job_commands.run),
    "Pipeline stages": (job_commands.tune, job_commands.pretrain, job_commands.evaluate),
    "Logs and simulators": (
        simulator_commands.inspect,
        simulator_commands.fit,
        simulator_commands.predict,
        simulator_commands.sample,
    ),
    "Policies": (policy_commands.recommend, policy_commands.export, policy_commands.add_items),
    "The paper": (job_commands.reproduce,),
}


def build_app() -> App:
    app = App(
        name="recsimu",
        help="Learn a user simulator from an impression log, then pretrain and compare recommendation policies in it.",
        help_format="plaintext",
        version=lambda: version("recsimu"),
        default_parameter=Parameter(negative_iterable=(), show_default=False),
    )
    for group_index, (title, commands) in enumerate(COMMANDS_BY_GROUP.items()):
        group = Group(title, sort_key=group_index)
        for command_index, command in enumerate(commands):
            app.command(command, group=group, sort_key=command_index)
    return app


def run_command(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit status."""
    try:
        command, bound_arguments, _ = build_app().parse_args(arguments, print_error=False, exit_on_error=False)
        with print_warnings():
            command(*bound_arguments.args, **bound_arguments.kwargs)
    except (InputError, CycloptsError) as error:
        print_status(f"Error: {_format_error(error)}")
        return EXIT_BAD_INPUT
    except OSError as error:
        file_suffix = f": {error.filename}" if error.filename else ""
        print_status(f"Error: {error.strerror or error}{file_suffix}.")
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        print_status("Interrupted.")
        return EXIT_INTERRUPTED
    return 0


def _format_error(error: Exception) -> str:
    cause = error.__cause__ or error.__context__
    if isinstance(error, CycloptsError) and isinstance(cause, ValidationError):
        error_detail = cause.errors()[0]
        flag_name = str(error_detail["loc"][0]).replace("_", "-")
        return f"--{flag_name}: {error_detail['msg'].lower()}."
    return str(error)


def main() -> None:
    configure_process_threads()
    # The default SIGTERM action would skip the `finally` blocks that delete temporary files and release S3 leases.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    # On a full disk, every record for ray.log would print a traceback.
    logging.raiseExceptions = False
    sys.exit(run_command(sys.argv[1:]))
