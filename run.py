"""The same program as the `runner` command, for use from a checkout."""

from runner.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
