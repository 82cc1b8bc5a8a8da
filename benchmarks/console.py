"""Command-line parsing and Markdown output for the benchmarks."""

import argparse
import sys

RECSIMU_COMMAND = [sys.executable, "-c", "from recsimu.app.cli import main; main()"]


def create_parser(description):
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def print_header(*columns):
    print()
    print_row(*columns)
    print("|---" * len(columns) + "|", flush=True)


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def format_number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.2f}"
