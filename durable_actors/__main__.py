"""`python -m durable_actors` is the `durable-actors` command."""

from durable_actors.cli.main import main

if __name__ == "__main__":
    main()
