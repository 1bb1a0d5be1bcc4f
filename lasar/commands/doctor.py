"""`lasar doctor`."""

from argparse import ArgumentParser, Namespace

SUMMARY = "describe this installation, and check each kernel on each device"


def add_arguments(parser: ArgumentParser) -> None:
    """It takes none."""


def run(options: Namespace) -> int:
    from lasar.doctor import examine

    return 0 if examine() else 1
