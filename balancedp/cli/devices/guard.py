"""This module ends a command properly, although the hardware that it looks at may fail or hang."""

from collections.abc import Callable

from balancedp.cli.endings import INTERRUPTED, CommandError
from balancedp.hardware.deadline import exit_abruptly_if_stuck
from balancedp.hardware.fitness import first_line


def guarded(body: Callable[[], int]) -> int:
    code = 1
    try:
        code = body()
    except KeyboardInterrupt:
        code = INTERRUPTED
        raise
    except RuntimeError as error:
        raise CommandError(
            f"torch cannot list the devices: {first_line(error)}. Check the driver with nvidia-smi."
        ) from None
    finally:
        exit_abruptly_if_stuck(code)
    return code
