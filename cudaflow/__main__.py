"""`python -m cudaflow info` and `python -m cudaflow demo`."""

import argparse
import sys

from .cli import demo, info
from .errors import CudaflowError


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m cudaflow")
    commands = parser.add_subparsers(required=True, metavar="{info,demo}")
    for name, module in ("info", info), ("demo", demo):
        commands.add_parser(name, help=module.__doc__).set_defaults(run=module.run)
    try:
        return int(parser.parse_args().run())
    except CudaflowError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
