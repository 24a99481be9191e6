"""One module a command; `deepgemm_config.py` is `paddle-tune deepgemm-config`.

A module has a docstring, whose first line is its summary, `add_arguments(parser)`, and
`run(args)`, which returns the exit status. It is imported only when its command runs.
"""
