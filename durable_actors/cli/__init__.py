"""The `durable-actors` command. `main` lists the commands; each has a file of its own."""
