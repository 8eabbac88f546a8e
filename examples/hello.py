"""The smallest workflow.

Run it as a program, or from the command line:

    python examples/hello.py
    durable-actors run examples/hello.py hello Ada
"""

from durable_actors import Context, Engine, activity, workflow


@activity
def greet(name: str) -> str:
    return f"Hello, {name}!"


@workflow
async def hello(ctx: Context, name: str) -> str:
    return await greet(name)


if __name__ == "__main__":
    with Engine("state", [hello, greet]) as engine:
        print(engine.start(hello("Ada")).result())
