"""A benchmark script has this command line, and prints its findings this way."""

import argparse
from collections.abc import Collection, Iterable

Finding = tuple[str, bool | None]  # the text, and whether it meets its target, if it has one
Findings = Iterable[Finding]


def parser_for(docstring: str) -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(description=docstring, formatter_class=layout)


def parse_parts(docstring: str, parts: Collection[str], rounds: int) -> tuple[list[str], int]:
    """The parts that were asked for, and the number of rounds."""
    parser = parser_for(docstring)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--rounds", type=int, default=rounds, help=f"default {rounds}")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no part is called {min(unknown)!r}; choose from {', '.join(parts)}")
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, but is {options.rounds}")
    return options.parts or list(parts), options.rounds


def show(findings: Findings) -> bool:
    """Prints each as it comes, and returns whether a target was missed."""
    missed = False
    for text, met in findings:
        verdict = "" if met is None else ": met" if met else ": MISSED"
        print(f"  {text}{verdict}", flush=True)
        missed |= met is not None and not met
    return missed
