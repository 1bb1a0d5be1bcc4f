"""One module a subcommand, with its `SUMMARY`, `add_arguments(parser)` and `run(options)`.

Each imports what it needs inside `run`, so that `--help` is quick and works in any install.
"""
