"""Entry point of `python -m toughen`."""

from toughen.cli import main

main()
