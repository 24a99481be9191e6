"""The entry point that FastDeploy calls in each process when FD_PLUGINS names paddle_tune.

FastDeploy only logs a plugin that fails to import, but stops for one that fails when called. So
this module imports nothing until then.
"""


def register() -> None:
    """Reads the op-config file, installs our ops and methods, and says so on stderr."""
    try:
        from paddle_tune.fastdeploy.installing import start_in_server

        start_in_server()
    except Exception as error:
        raise RuntimeError(
            f"paddle_tune cannot start: {error}. To serve without it, take it out of FD_PLUGINS."
        ) from error
